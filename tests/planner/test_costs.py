"""The cost model's time on the network, against the formula for a ring."""

from types import SimpleNamespace

from rematlab import Plan
from rematlab.analysis import rates as measured
from rematlab.cells.workload_step import WorkloadStep
from rematlab.planner.costs import CostModel
from tests.cells.test_targets import need
from tests.helpers import cell

MLP = {"name": "mlp", "width": 64, "layers": 2, "dropout": 0}
# Three matrices a layer, and the head's matrix and bias, in float32.
WEIGHT_BYTES = 4 * (2 * 3 * 64**2 + 64**2 + 64)


def network_s(one):
    program = WorkloadStep(one)
    with program.tracing():
        return CostModel(program, measure=False).settings(Plan()).base.network_s


def test_hsdp_sums_each_shard_across_hosts():
    need("h100")
    target = {"name": "a", "base": "h100", "link_bandwidth": "1000TB", "network_bandwidth": "1GB"}
    one = cell(MLP, target=target, sharding="hsdp", devices=32, batch_size=32)
    # An all-reduce among 4 hosts sends three quarters of a device's eighth, twice.
    at_full_rate_s = 2 * (3 / 4) * (WEIGHT_BYTES / 8) / 1e9
    assert at_full_rate_s <= network_s(one) < 1.5 * at_full_rate_s


def test_an_unknown_gpu_exchanges_over_its_bus_and_not_at_its_memorys_rate(monkeypatch):
    card = SimpleNamespace(platform="gpu", device_kind="NVIDIA X1")
    with monkeypatch.context() as on_card:
        on_card.setattr(measured.jax, "local_devices", lambda: [card])
        on_card.setattr(measured, "typical_seconds", lambda runs, seconds: [1e-5] * len(runs))
        rates = measured.local_rates.__wrapped__()
    assert rates.memory_bandwidth > 1e12
    monkeypatch.setattr(measured, "local_rates", lambda dtype: rates)
    # Two devices each send half the gradient twice. PCIe 4.0 carries at most 32 GB/s.
    assert network_s(cell(MLP, devices=2)) > WEIGHT_BYTES / 32e9
