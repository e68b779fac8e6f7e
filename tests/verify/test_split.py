"""The suite's check of a split."""

import pytest

from rematlab.split import draws
from rematlab.split.program import Program
from rematlab.verify.checks import split
from rematlab.verify.sizes import Device
from tests.verify.stand_ins import workspace_with


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(split, "share_compiled", lambda workspace: None)
    workspace = workspace_with(tmp_path, Device("cpu", "cpu", 1, 0, 2**33, 2**33))
    return lambda: split.in_pieces(workspace)


def test_a_right_split_passes(run):
    record = run()
    assert record["status"] == "passed" and "the same dropout masks" in record["detail"]


def test_other_dropout_masks_fail(run, monkeypatch):
    bits = draws.random_bits
    monkeypatch.setattr(draws, "random_bits", lambda *args: bits(*args)[:, ::-1])
    record = run()
    assert record["status"] == "failed" and "other dropout masks" in record["detail"]


def test_a_split_that_frees_nothing_fails(run, monkeypatch):
    monkeypatch.setattr(Program, "with_split", lambda program, split: program)
    record = run()
    assert record["status"] == "failed" and record["error"] <= record["tolerance"]
