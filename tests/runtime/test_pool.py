"""A GPU's capacity and budget, on cards whose pool is sized as XLA sizes it."""

import os
import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import Mesh, NamedSharding
from jaxlib.xla_client import generate_pjrt_gpu_plugin_options

from rematlab.cells import environment, steps
from rematlab.cells.environment import budget_of
from rematlab.cells.workload_step import WorkloadStep
from rematlab.spec.units import parse_bytes
from rematlab.verify.checks.entry import Measured, entry_for
from tests.cells.test_targets import need
from tests.helpers import cell
from tests.verify.stand_ins import device_of

# From XLA's description of an H100.
H100_BYTES = 84_942_979_072


def pool_limit(grows):
    """A pool that grows reports its cap, which is the whole card. A given fraction is a cap."""
    options = generate_pjrt_gpu_plugin_options()
    if grows and options.get("preallocate", True) and "memory_fraction" not in options:
        return H100_BYTES
    return int(H100_BYTES * options.get("memory_fraction", 0.75))


@pytest.fixture(params=[False, True], ids=["JAX 0.11", "JAX 0.12"])
def grows(request, monkeypatch):
    card = SimpleNamespace(
        platform="gpu",
        device_kind="NVIDIA H100 80GB HBM3",
        device_memory_bytes_limit=H100_BYTES,
        memory_stats=lambda: {"bytes_limit": pool_limit(request.param)},
    )
    jax.devices()
    for name in [name for name in os.environ if re.match("XLA_(PYTHON_)?CLIENT_", name)]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "local_devices", lambda: [card])
    environment.device_capacity.cache_clear()
    yield request.param
    environment.device_capacity.cache_clear()


@pytest.mark.parametrize(
    ("variables", "fraction"),
    [
        ({}, None),
        ({"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}, None),
        ({"XLA_CLIENT_MEM_FRACTION": "0.9"}, 0.9),
        ({"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.5"}, 0.5),
    ],
)
def test_a_card_its_target_and_verify_agree(grows, monkeypatch, variables, fraction):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    expected = pytest.approx(0.95 * (fraction or 0.75) * H100_BYTES)
    assert budget_of(cell()) == expected
    assert budget_of(cell(target="h100", memory_fraction=fraction)) == expected
    device = device_of("h100")._replace(capacity_bytes=environment.capacity_bytes(cell()))
    memory = parse_bytes(entry_for(device, Measured(7e14, 3e12))["memory"])
    assert memory == pytest.approx(H100_BYTES, rel=1e-3)


def test_a_higher_limit_is_met_only_by_a_pool_that_grows(grows):
    capacity = environment.capacity_bytes(cell(memory_limit="70GiB"))
    assert capacity == (70 * 2**30 if grows else int(0.75 * H100_BYTES))


@pytest.mark.parametrize(
    ("fraction", "devices_for"),
    [(0.5, steps._devices), (0.95, lambda one: WorkloadStep(one).train_step._mesh.devices.flat)],
    ids=["a user's step", "our own"],
)
def test_the_compiler_for_an_absent_gpu_has_the_limit_of_the_real_pool(
    capfd, fraction, devices_for
):
    """On a card XLA's limit is the pool's. It names its limit when the arguments exceed it."""
    need("h100")
    (device,) = devices_for(cell(target="h100", memory_fraction=fraction))
    whole = NamedSharding(Mesh([device], ("device",)), jax.P())
    x = jax.ShapeDtypeStruct((2**15, 2**20), "float32", sharding=whole)
    jax.jit(jnp.negative).lower(x).compile()
    limit = re.search(r"exceeds the base limit \((\d+)\)", capfd.readouterr().err)
    assert int(limit[1]) == pytest.approx(fraction * H100_BYTES)
