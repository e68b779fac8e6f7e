"""Finding the hardware, on made-up machines: their files, their nvidia-smi and their routes."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest
from jaxlib.xla_client import generate_pjrt_gpu_plugin_options

import rematlab
from rematlab import InputError, Unsupported, ranks
from rematlab.cells import environment
from rematlab.measure.stages import compile as compile_stage
from rematlab.runtime import accelerators, host, network, process
from tests.helpers import ROOT, cell

PINNED = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"
FRACTIONS = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
H100 = {"name": "NVIDIA H100", "memory.total": 81559, "driver_version": "580.65.06"}
V100 = H100 | {"name": "Tesla V100", "memory.total": 16384, "compute_cap": "7.0"}
H100 |= {"compute_cap": "9.0"}
# Like the real one, it fails on a field that its driver does not know.
SMI = """#!{python} -S
import sys
fields = sys.argv[1].removeprefix("--query-gpu=").split(",")
for card in {cards}:
    print(", ".join(str(card[field]) for field in fields))
"""


class Machine:
    def __init__(self, root):
        self.root = root

    def put(self, name, text=""):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)

    def driver(self, *cards):
        self.put("bin/nvidia-smi", SMI.format(python=os.path.realpath(sys.executable), cards=cards))
        (self.root / "bin/nvidia-smi").chmod(0o755)

    def google_device(self, kind, device):
        for name, code in (("vendor", "0x1ae0"), ("class", kind), ("device", device)):
            self.put(f"sys/bus/pci/devices/{device}/{name}", f"{code}\n")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    # JAX must have started on the CPU before the variables change.
    environment.jax.devices()
    hidden = ("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES", PINNED, *FRACTIONS)
    variables = {key: value for key, value in os.environ.items() if key not in hidden}
    monkeypatch.setattr(os, "environ", variables | {"PATH": str(tmp_path / "bin")})
    monkeypatch.setattr(accelerators, "ROOT", tmp_path)
    monkeypatch.setattr(host, "versions", lambda: "jax-cuda13-plugin 1")
    return Machine(tmp_path)


@pytest.mark.parametrize(
    ("cards", "extra"),
    [
        ([H100], "cuda"),
        ([H100 | {"compute_cap": "7.5"}], "cuda"),
        ([H100 | {"compute_cap": "12.0"}], "cuda"),
        ([H100, V100], "cuda12"),
        ([H100 | {"driver_version": "575.57.08"}], "cuda12"),
        ([{"driver_version": "470.256.02"}], "cuda12"),
        ([{}], ""),
    ],
)
def test_the_cuda_build_suits_the_driver_and_the_oldest_card(machine, cards, extra):
    machine.driver(*cards)
    assert accelerators.extra() == extra


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_make_installs_that_build(tmp_path):
    Machine(tmp_path).driver(V100)
    variables = os.environ | {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}
    command = ["make", "-n", f"PYTHON={sys.executable}", f"VENV={tmp_path}/venv"]
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert "--editable '.[cuda12]'" in done.stdout, done.stderr


@pytest.mark.parametrize("tpu", [("0xff0000", "0x0063"), ("0x088000", "0x0027")])
def test_a_tpu_gets_its_build_and_a_run_on_its_cpu_a_warning(machine, tpu):
    machine.google_device("0x020000", "0x0042")
    assert (accelerators.extra(), environment.environment_warnings(cell())) == ("", [])
    machine.google_device(*tpu)
    assert accelerators.extra() == "tpu"
    (warning,) = environment.environment_warnings(cell())
    assert "TPU and ran on the CPU; install rematlab[tpu]" in warning
    os.environ["JAX_PLATFORMS"] = "cpu"
    assert environment.environment_warnings(cell()) == []


@pytest.mark.parametrize("platforms", ["cuda", "cuda,cpu", "tpu", "rocm"])
def test_the_users_platforms_stand_though_we_find_no_device(machine, platforms):
    assert process.variables_for(cell())["JAX_PLATFORMS"] == "cpu"
    os.environ["JAX_PLATFORMS"] = platforms
    assert "JAX_PLATFORMS" not in process.variables_for(cell())
    assert host.has_nvidia_gpu() == ("cuda" in platforms)


def test_accelerators_are_counted_as_jax_will_see_them(machine):
    assert host.accelerator_count() is None
    machine.google_device("0xff0000", "0x0063")
    assert host.accelerator_count() == 1
    for index in range(4):
        machine.put(f"dev/nvidia{index}")
    assert host.accelerator_count() == 4
    os.environ["CUDA_VISIBLE_DEVICES"] = "2"
    assert host.accelerator_count() == 1
    os.environ["JAX_PLATFORMS"] = "cpu"
    assert host.accelerator_count() is None


def test_a_gpu_is_found_in_docker_on_wsl(machine):
    machine.put("dev/dxg")
    assert not host.has_nvidia_gpu()
    machine.driver(H100)
    assert host.has_nvidia_gpu()


@pytest.mark.parametrize("users", [{}, *({name: "0.5"} for name in FRACTIONS)])
def test_jax_reads_the_cells_fraction_whichever_name_the_user_set(machine, users):
    os.environ |= users
    os.environ |= process.variables_for(cell(memory_fraction=0.9))
    assert generate_pjrt_gpu_plugin_options()["memory_fraction"] == 0.9


@pytest.mark.parametrize(
    ("users", "limit"),
    [({}, "2048"), ({PINNED: "100"}, "100"), ({"XLA_PJRT_GPU_HOST_MEMORY_PREALLOCATE": "1"}, None)],
)
def test_a_gpu_may_pin_the_hosts_memory_unless_the_user_says(machine, monkeypatch, users, limit):
    monkeypatch.setattr(host, "memory_bytes", lambda: 2**41)
    machine.put("dev/nvidia0")
    os.environ |= users
    process.set_up(None)
    assert os.environ.get(PINNED) == limit
    # Hosts of unlike sizes must not make results stale.
    assert PINNED not in host.flags()


@pytest.mark.parametrize("has_started", [False, True])
@pytest.mark.parametrize("name", ["jit", "plan", "fit"])
def test_a_call_raises_that_limit_only_while_xla_will_still_read_it(
    machine, monkeypatch, name, has_started
):
    machine.put("dev/nvidia0")
    monkeypatch.setattr("jax._src.xla_bridge.backends_are_initialized", lambda: has_started)
    function = getattr(rematlab, name)
    assert PINNED not in os.environ
    bad_input = {"jit": {"step": abs, "budget": "?"}, "plan": {"model": "?"}}
    with pytest.raises(InputError):
        function(**bad_input.get(name, {"config": {}, "output": machine.root}))
    assert (PINNED in os.environ) != has_started


def test_a_gpu_without_statistics_has_its_own_memory_and_not_the_hosts(machine, monkeypatch):
    gpu = SimpleNamespace(platform="gpu", device_kind="NVIDIA H100", memory_stats=lambda: None)
    monkeypatch.setattr(environment.jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(environment.jax, "local_devices", lambda: [gpu])
    with pytest.raises(InputError, match="Unset XLA_PYTHON_CLIENT_ALLOCATOR"):
        environment.device_capacity.__wrapped__(None, 1)
    machine.driver(V100, H100)
    assert environment.device_capacity.__wrapped__(None, 1) == 0.75 * 81559 * 2**20


def test_a_cell_on_cards_of_unlike_kinds_is_refused(monkeypatch):
    cards = [SimpleNamespace(device_kind=card["name"]) for card in (H100, H100, V100)]
    monkeypatch.setattr(compile_stage.jax, "devices", lambda: cards)
    compile_stage._refuse_unlike_devices(cell(devices=2))
    with pytest.raises(Unsupported, match="unlike kinds: NVIDIA H100, Tesla V100"):
        compile_stage._refuse_unlike_devices(cell(devices=3))


@pytest.fixture
def node(tmp_path, monkeypatch):
    """Its cluster's network is 10.1.0.0/16, and all else goes by eth0. No socket is opened."""
    own = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "eth0": "192.0.2.7", "ib0": "10.1.0.5"}
    found = {k: [SimpleNamespace(family=socket.AF_INET, address=v)] for k, v in own.items()}
    (tmp_path / "route").write_text(
        "Iface Destination Gateway Flags RefCnt Use Metric Mask MTU Window IRTT\n"
        "ib0 00000000 0100010A 0003 0 0 200 00000000 0 0 0\n"
        "eth0 00000000 010200C0 0003 0 0 100 00000000 0 0 0\n"
        "docker0 000011AC 00000000 0001 0 0 0 0000FFFF 0 0 0\n"
        "ib0 0000010A 00000000 0001 0 0 150 0000FFFF 0 0 0\n"
    )
    bound = []

    def server(address):
        bound.append(address[0])
        return contextlib.nullcontext(SimpleNamespace(getsockname=lambda: (address[0], 1234)))

    monkeypatch.setattr(network, "ROUTES", tmp_path / "route")
    monkeypatch.setattr(network.psutil, "net_if_addrs", lambda: found)
    monkeypatch.setattr(socket, "create_server", server)
    return bound


@pytest.mark.parametrize(
    ("srun_at", "own"),
    [
        ("10.1.9.9", "10.1.0.5"),
        ("172.18.0.9", "192.0.2.7"),
        *[(a, a) for a in ("10.1.0.5", "127.0.0.1")],
    ],
)
def test_rank_0_listens_on_its_own_node_wherever_srun_runs(
    node, tmp_path, monkeypatch, srun_at, own
):
    monkeypatch.setenv("SLURM_LAUNCH_NODE_IPADDR", srun_at)
    assert ranks._address(tmp_path / "meeting", 0) == f"{own}:1234"
    assert node == [own]
