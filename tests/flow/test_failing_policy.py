"""On a cluster, a policy that raises fails the run, and holds no other policy back."""

import sys
from pathlib import Path

import pytest

from rematlab.flow.repair import prepare
from rematlab.measure import job, supervisor
from rematlab.measure.stage_table import STAGES
from rematlab.results.store import write_record
from tests.flow.test_jobs import grid_in
from tests.helpers import ROOT, python


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a job of a grid of three policies, of which `full` raises in the stage `raising`."""
    grid = grid_in(tmp_path, 3, policies=["none", "full", "sqrt"], rounds=1)
    prepare(grid)
    folders = [tmp_path / "cells" / name for name in grid.cells]

    def run_job(step, raising, *flags):
        started = []

        def worker(stage, entries, _):
            started.append([entry.cell.plan.name for entry in entries])
            if stage.name == raising and "full" in started[-1]:
                raise supervisor.WorkerFailed("a bug")
            for entry in entries:
                row = {"status": "compiled", "peak_bytes": 1, "grad_error": 0.0}
                write_record(entry.record, [{"step_s": 1.0} if stage.is_a_race else row])

        task = grid.tasks[step]
        records = ["--reads", *task.reads, "--writes", task.record]
        options = ["--cache", str(tmp_path), "--timeout=1", *flags]
        monkeypatch.setattr(supervisor, "run_worker", worker)
        monkeypatch.setattr(sys, "argv", ["job", *records, *options, "--", *map(str, folders)])
        with pytest.raises(SystemExit) as ended:
            job.main(STAGES[task.stage.name])
        return int(ended.value.code), started

    return run_job


@pytest.mark.parametrize("raising", ["compile", "check"])
def test_the_others_are_raced_after_the_last_try(run, raising):
    for step in ("compile", "check"):
        assert run(step, raising, "--cluster")[0] == 0
    assert run("time-1", raising, "--cluster") == (0, [["none", "sqrt"]])


@pytest.mark.parametrize("flags", [(), ("--cluster", "--last-try=0")])
def test_the_job_fails_on_a_workstation_and_while_it_can_be_tried_again(run, flags):
    assert run("compile", "compile", *flags)[0] == 1


def test_the_run_fails_in_the_end_and_names_the_cells_logs(tmp_path):
    grid = grid_in(tmp_path, 3, policies="full")
    prepare(grid)
    done = python(ROOT / "workflow/scripts/tables.py", tmp_path, check=False)
    assert done.returncode == 1
    assert f"logs in {Path(grid.path('cells', *grid.cells))}" in done.stderr
    assert not (tmp_path / "summary.parquet").exists()
