"""The cells of an accelerator's suite, and how their figures are judged."""

import pytest

from rematlab.display import as_text
from rematlab.spec.chips import CHIPS
from rematlab.verify.checks import cells, peaks, predictions
from rematlab.verify.checks.entry import target_of
from rematlab.verify.items import judged
from rematlab.verify.sizes import cells_for
from rematlab.verify.suite import first_items, later_items
from rematlab.verify.tables import Findings
from rematlab.verify.text import summary_blocks
from tests.verify.stand_ins import device_of, workspace_with

GIB = 2**30


@pytest.mark.parametrize("name", CHIPS)
def test_every_chip_has_a_dozen_cells_that_can_be_predicted(name):
    own = cells_for(device_of(name))
    assert len(own) == 12
    for cell in own.values():
        absent = predictions.on_target(cell, target_of(name))
        assert absent.target.topology(absent.devices)
        assert absent.batch_size == absent.devices * cell.batch_size


def test_the_largest_cell_is_estimated_on_a_tpu_that_comes_only_in_fours(tmp_path):
    device = device_of("tpu-v5p")
    record = predictions.estimate(workspace_with(tmp_path, device), "long/none")
    assert (record["target"], record["target_devices"]) == ("tpu-v5p", 4)
    assert 0.3 < record["estimated_peak_bytes"] / device.capacity_bytes < 0.8


def test_a_topic_brings_the_cells_that_it_compares_and_no_others():
    items = later_items(device_of("h100"), ["offload"])
    assert [item.name for item in items if not item.is_prediction] == [
        *("offload/values", "cells/host/minimal_offloaded", "cells/host/minimal", "offload/memory")
    ]


@pytest.mark.parametrize(
    ("moved", "on_host", "kept", "status"),
    [
        ((6, 6), 2, (8, 8), "passed"),
        ((None, 6), 2, (8, 8), "passed"),
        ((7.9, 7.9), 2, (8, 8), "failed"),
        ((6, 6), 0, (8, 8), "failed"),
        ((8, 8), 2, (None, 8), "failed"),
    ],
)
def test_offloading_passes_only_if_memory_was_seen_to_fall(moved, on_host, kept, status, tmp_path):
    workspace = workspace_with(tmp_path, device_of("h100"))
    for name, sizes in (("moved", moved), ("kept", kept)):
        peak = peaks.Peak(*(size and int(size * GIB) for size in sizes))
        record = judged(True, "", host_bytes=on_host * GIB, **peak._asdict())
        workspace.write(f"cells/{name}", record)
    assert cells.memory_falls(workspace, "moved", "kept")["status"] == status


def test_a_peak_that_an_earlier_one_hides_is_only_a_bound(monkeypatch):
    class Card:
        platform = "gpu"

        def memory_stats(self):
            return {"peak_bytes_in_use": 5 * GIB}

    cell = cells_for(device_of("t4"))["short/full"]
    monkeypatch.setattr("jax.local_devices", lambda: [Card()])
    assert peaks.peak_of(cell, peaks.Runnable(lambda: None, tuple)) == (None, 5 * GIB)


def test_predictions_stand_beside_measurements_and_a_miss_is_marked(tmp_path):
    device = device_of("h100")
    items = [*first_items(), *later_items(device, ["streamed"])]
    figures = {
        "cells": {"measured_peak_bytes": 10 * GIB, "step_s": 1.0, "peak_bytes": 10 * GIB},
        "compile": {"target_peak_bytes": int(10.9 * GIB)},
        "estimate": {"estimated_peak_bytes": 8 * GIB, "estimated_step_s": 1.15, "target": "h100"},
    }
    records = {
        item.name: judged(True, "", **figures.get(item.name.partition("/")[0], {}))
        for item in items
    }
    findings = Findings(items, records, device)

    assert [row["off"] for row in findings.cell_rows()] == 2 * ["estimated_peak_bytes"]
    printed = " ".join(as_text(summary_blocks(findings, tmp_path)).split())
    assert "host/streamed 10.0 GiB 10.0 GiB +0% 10.9 GiB +9% 8.00 GiB -20% !" in printed
    assert "host/streamed 1.00 s 1.15 s +15% -" in printed
    assert "2 of 8 predictions" in printed
