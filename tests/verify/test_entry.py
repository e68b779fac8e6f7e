"""The `target:` entry, and the measuring of its rates."""

import math

import pytest

from rematlab.analysis.roofline import rates_of
from rematlab.cells.environment import capacity_bytes
from rematlab.display import as_text
from rematlab.spec.chips import CHIPS
from rematlab.spec.config import Source, load_config
from rematlab.verify.checks import rates
from rematlab.verify.checks.entry import Measured, entry_for
from rematlab.verify.items import DEVICE, RATES
from rematlab.verify.suite import first_items
from rematlab.verify.tables import Findings
from rematlab.verify.text import summary_blocks
from tests.verify.stand_ins import CPU, device_of, workspace_with

MEASURED = Measured(123e12, 456e9, 7.8e9, 90e9)
DEVICES = {name: device_of(name, 4) for name in CHIPS} | {
    "unknown": device_of("l4")._replace(kind="NVIDIA RTX 4000 SFF (Ada): #1"),
    "cpu": CPU,
}


@pytest.mark.parametrize("name", DEVICES)
def test_the_printed_entry_is_a_target_that_achieves_the_rates(name, monkeypatch, tmp_path):
    for variable in ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(rates, "measured_on", lambda device: MEASURED)
    device = DEVICES[name]
    workspace = workspace_with(tmp_path, device)
    records = {DEVICE: workspace.read(DEVICE), RATES: rates.measure(workspace)}
    printed = as_text(summary_blocks(Findings(first_items(), records, device), tmp_path))
    (line,) = (line for line in printed.splitlines() if line.startswith("target:"))
    (tmp_path / "grid.yaml").write_text(f"models: mlp\npolicies: full\n{line}\n")

    (cell,) = load_config([Source.file(tmp_path / "grid.yaml")]).cells

    achieved = rates_of(cell.target, device.dtype)
    assert achieved.flops[4 if device.is_cpu else 2] == pytest.approx(123e12, rel=1e-3)
    assert achieved.memory_bandwidth == pytest.approx(456e9, rel=1e-3)
    assert achieved.host_bandwidth == pytest.approx(7.8e9, rel=1e-3)
    assert capacity_bytes(cell) == pytest.approx(device.capacity_bytes, rel=2e-3)
    if name in CHIPS:
        assert cell.target.base == name


def test_an_unknown_card_is_based_on_its_own_generation_before_a_closer_rate():
    device = device_of("t4")._replace(kind="NVIDIA GeForce RTX 2080 Ti")
    assert entry_for(device, Measured(250e12, 1300e9))["base"] == "t4"


def test_bandwidths_count_the_bytes_that_move(monkeypatch):
    def one_second(run, least_s):
        run()
        return 1

    monkeypatch.setattr(rates, "_seconds", one_second)
    size = 2**20
    assert rates.host_bandwidth(size) == 2 * size
    assert rates.memory_bandwidth(size) == 2 * size * rates.QUEUED
    # Each of the four devices has a quarter already.
    assert math.isclose(rates.link_bandwidth(size), 3 / 4 * size * rates.QUEUED)


@pytest.mark.parametrize("name", [name for name in CHIPS if CHIPS[name].platform == "gpu"])
def test_memory_is_timed_on_an_array_far_beyond_the_l2_cache(name, monkeypatch):
    for other in ("matmul_flops", "host_bandwidth"):
        monkeypatch.setattr(rates, other, lambda *_: 1)
    monkeypatch.setattr(rates, "memory_bandwidth", lambda size_bytes: size_bytes)
    # The STREAM benchmark asks for four times the cache.
    assert rates.measured_on(device_of(name)).memory_bandwidth > 4 * CHIPS[name].design.l2_bytes
