"""Cells for absent hardware. Each compiles in a process of its own, as in a run."""

import os
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

from rematlab import InputError, Unsupported, read_summary
from rematlab.analysis import absent
from rematlab.analysis.roofline import Rates, resource_times
from rematlab.results.store import read_checked
from rematlab.spec.target import resolve_target
from rematlab.upstream.xla_compiler import needed_bytes
from tests.helpers import TINY, analysis, cell, python


def need(*targets):
    for target in map(resolve_target, targets):
        try:
            absent.require_compiler(target)
        except Unsupported as error:
            # CUDA 12 cannot be installed beside CUDA 13.
            is_optional = "cuda12" in str(error)
            needed = os.environ.get("REMATLAB_NEEDS_COMPILERS", "")
            assert is_optional or target.platform not in needed, error
            pytest.skip(str(error))


def compiled(folder, one):
    need(one.target)
    folder.mkdir(exist_ok=True)
    (folder / "cell.json").write_text(one.to_json())
    env = {key: value for key, value in os.environ.items() if key != "XLA_FLAGS"}
    python("-m", "rematlab.measure", "cell.json", "-o", "out", cwd=folder, env=env)
    return read_summary(folder / "out").iloc[0]


@pytest.mark.slow
def test_the_gpu_compiler_offloads_and_counts_collectives(tmp_path):
    plan = {"name": "a", "offload": "block_input"}
    where = {"target": "h100", "devices": 16, "batch_size": 16, "dtype": "bfloat16"}
    row = compiled(tmp_path, cell({"name": "vanilla", "layers": 2}, plan, seq_len=64, **where))
    assert (row["status"], row["platform"], row["comparable"]) == ("compiled", "gpu", True)
    assert row["host_bytes"] >= 2 * 64 * 256 * 2
    # A ring sends each gradient twice, in 16 or 32 bits.
    assert 1.9 < row["collective_bytes"] / row["params"] / 2 / (15 / 16) < 4.1
    assert "cuDNN" in row["substituted"]
    assert row["estimated_step_s"] > row["executed_flops"] / 16 / 989e12
    assert row[["host", "step_s"]].isna().all()


@pytest.mark.slow
def test_a_fused_update_offloads_from_its_microbatches(tmp_path):
    plan = {"name": "a", "offload": ["block_input", "qkv"], "microbatches": 2, "fused_update": True}
    model = {"name": "vanilla", "layers": 3}
    row = compiled(tmp_path, cell(model, plan, target="h100", batch_size=4, seq_len=16))
    assert row["status"] == "compiled" and row["host_bytes"] >= 3 * 4 * 16 * 256 * (1 + 3) * 4


def test_offloading_from_chunks_is_refused_in_words(tmp_path):
    plan = {"name": "a", "offload": "mlp_in", "mlp_chunks": 2}
    row = compiled(
        tmp_path, cell({"name": "vanilla", "layers": 2}, plan, target="h100", seq_len=16)
    )
    assert row["status"] == "unsupported" and "from a loop" in row["reason"]


def test_a_streamed_state_is_on_the_targets_host(tmp_path):
    row = compiled(tmp_path, cell({"name": "mlp", "layers": 16}, "streamed", target="h100"))
    assert row["host_bytes"] >= 4 * 16 * 3 * 256**2 > 2 * row["peak_bytes"]


def test_the_tpu_compilers_refusal_is_an_oom_row_with_its_bytes(tmp_path):
    model = {"name": "mlp", "width": 1024, "layers": 16}
    row = compiled(tmp_path, cell(model, "none", target="tpu-v5e", batch_size=2**17))
    assert row["status"] == "oom"
    assert row["peak_bytes"] > 16 * 3 * 2**17 * 1024 * 2 > 11 * 2**30
    assert not read_checked(tmp_path / "out", "timeline").num_rows


def test_a_missing_compiler_gives_the_install_command(monkeypatch):
    monkeypatch.setattr(absent.metadata, "distributions", lambda name: [])
    with pytest.raises(Unsupported, match=r"pip install 'rematlab\[tpu\]'.*rematlab estimate"):
        absent.require_compiler(resolve_target("tpu-v6e"))


def test_a_mac_is_told_that_compilers_need_linux(monkeypatch):
    monkeypatch.setattr(absent, "sys", SimpleNamespace(platform="darwin"))
    with pytest.raises(Unsupported, match=r"only on Linux.*rematlab estimate"):
        absent.require_compiler(resolve_target("h100"))


def test_a_v100_needs_cuda_12(monkeypatch):
    installed = {"jax-cuda13-plugin"}
    monkeypatch.setattr(absent.metadata, "distributions", lambda name: installed & {name})
    absent.require_compiler(resolve_target("t4"))
    with pytest.raises(Unsupported, match=r"CUDA 13 dropped.*rematlab\[cuda12\]"):
        absent.require_compiler(resolve_target("v100"))
    installed = {"jax-cuda12-plugin"}
    absent.require_compiler(resolve_target("v100"))


MATMUL_ON_CARDS = """
import sys, jax, rematlab
for name in sys.argv[1:]:
    (device,) = rematlab.target_devices(name)
    mesh = jax.sharding.Mesh([device], "device")
    x = jax.ShapeDtypeStruct((256, 256), "bfloat16", sharding=jax.NamedSharding(mesh, jax.P()))
    gradient = jax.jit(jax.grad(lambda w, x: jax.numpy.tanh(x @ w).sum()))
    text = gradient.lower(x, x).compile().as_text()
    print(device.device_kind, device.compute_capability, "cublas" in text and "(f32[256" in text)
"""


def test_the_compiler_takes_each_generation_and_widens_bfloat16_on_a_t4():
    names = ("t4", "rtx-3090", "l4", "rtx-5090")
    need(*names)
    assert python("-c", MATMUL_ON_CARDS, *names).stdout.splitlines() == [
        "Tesla T4 7.5 True",
        "NVIDIA GeForce RTX 3090 8.6 False",
        "NVIDIA L4 8.9 False",
        "NVIDIA GeForce RTX 5090 12.0 False",
    ]


@pytest.mark.parametrize(
    ("target", "devices", "topology"),
    [
        ("h100", 64, "1x8x8"),
        ("b200", 2, "1x1x2"),
        ("TPU-v5e", 32, "v5e:4x8"),
        ("tpu-v4", 128, "v4:4x4x8"),
    ],
)
def test_device_counts_become_topologies(target, devices, topology):
    assert resolve_target(target).topology(devices) == topology


def test_sizes_that_hardware_does_not_come_in_are_refused():
    for target in ("h100", "tpu-v5e"):
        with pytest.raises(Unsupported, match="devices: "):
            resolve_target(target).topology(12)


def test_a_users_target_changes_only_what_it_names():
    mine = resolve_target(
        {"name": "nvl", "base": "h100", "memory": "94GB", "host_bandwidth": "1GB/s"}
    )
    assert (mine.memory, mine.host_bandwidth, mine.tflops) == (94e9, 1e9, 989)
    with pytest.raises(InputError, match='Did you mean "memory"'):
        resolve_target({"name": "nvl", "base": "h100", "memry": 1})


def test_only_an_error_about_device_memory_gives_bytes():
    assert needed_bytes("Ran out of memory in memory space hbm. Used 34.10G of 15.75G") == round(
        34.1 * 2**30
    )
    assert needed_bytes("Ran out of memory in memory space vmem. Used 34.10M of 16M") is None


def test_the_roofline_takes_the_longer_of_flops_and_traffic_and_fuses_elementwise_work():
    def step(x, w):
        return jax.lax.scan(lambda x, _: (jnp.tanh(x @ w) + 1, None), x, length=5)[0]

    jaxpr = jax.make_jaxpr(step)(*jnp.ones((2, 100, 100))).jaxpr
    assert resource_times(jaxpr, Rates({4: 1}, 1e30, 1, 0)).step_s == pytest.approx(5 * 2 * 100**3)
    # Each trip also reads the scalar that it adds.
    traffic = 5 * ((3 + 2) * 4 * 100**2 + 4)
    assert resource_times(jaxpr, Rates({4: 1e30}, 1, 1, 0)).step_s == pytest.approx(traffic)


def test_the_timeline_rises_to_the_compilers_peak_and_falls():
    found = analysis(cell(TINY | {"layers": 24}, "none", seq_len=64))
    sizes = [point["live_bytes"] for point in found.timeline]
    assert max(sizes) == pytest.approx(found.row["peak_bytes"], rel=0.15)
    assert sizes[-1] < 0.3 * max(sizes)
    assert {"forward", "backward"} <= {point["phase"] for point in found.timeline}
