"""Grids under `compile: false`."""

import pandas as pd
import pytest

from rematlab import InputError, read_summary
from rematlab.flow.grid import Grid
from rematlab.flow.jobs import Jobs
from rematlab.flow.repair import prepare
from rematlab.results.runs import read_run
from rematlab.results.store import write_record
from rematlab.spec.config import Source, load_config
from tests.helpers import rematlab


def grid_of(**values):
    values = {"models": "mlp", "policies": "full", "target": "h100"} | values
    return Grid(load_config([Source("test", values)]))


@pytest.mark.parametrize("word", [False, "false", "False", "no", "off", 0])
def test_the_estimate_is_the_only_task_however_false_is_typed(word):
    assert list(grid_of(compile=word).missing.values()) == [["estimate"]]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"target": ["h100", "local"]}, "test: compile: false .* `target: h100`"),
        ({"compile": "Recommended"}, "test: compile: recommended needs `tokens`"),
        ({"compile": "maybe"}, 'test: compile: "maybe"'),
        ({"compile": [True, False]}, "cannot be an axis"),
    ],
)
def test_what_cannot_be_estimated_is_refused_before_any_job(values, message):
    with pytest.raises(InputError, match=message):
        grid_of(**{"compile": False} | values)


def test_switching_compile_keeps_both_kinds_of_records_and_never_mixes_them(tmp_path):
    def run(**values):
        """The tasks that a run lacks, and the summary once it has made them."""
        grid = grid_of(output=str(tmp_path), **values)
        prepare(grid)
        for name, (task,) in grid.missing.items():
            record = {"status": f"{task}d", "params": 1}
            write_record(tmp_path / "cells" / name / grid.records[task], [record])
        return list(grid.missing.values()), read_run(tmp_path)["summary"]["status"].to_pylist()

    assert run() == ([["compile"]], ["compiled"])
    # The compile stage's own bad luck is no business of a run that estimates.
    (folder,) = (tmp_path / "cells").iterdir()
    (folder / "interrupted").write_text("signal")
    assert run(compile=False, retry=True) == ([["estimate"]], ["estimated"])
    assert run() == ([], ["compiled"])
    assert run(compile=False) == ([], ["estimated"])


def test_many_cells_make_few_jobs(tmp_path, monkeypatch):
    monkeypatch.setattr("rematlab.runtime.host.cores", lambda: [0, 1])
    grid = grid_of(compile=False, batch_size=list(range(1, 61)), output=str(tmp_path))
    assert len(Jobs(grid).markers()) == 2


@pytest.mark.slow
def test_one_process_estimates_cells_that_fit_that_do_not_and_that_cannot_run(tmp_path):
    (tmp_path / "grid.yaml").write_text(
        "compile: no\nmodels: [{name: m, base: mlp, width: 8}]\npolicies: full\ntarget: tpu-v5e\n"
        "devices: [3, 1]\nmemory_limit: [100, 1GiB]\nxla_flags: --xla_tpu_not_known_here=1\n"
    )
    done = rematlab("run", "grid.yaml", "-o", "out", cwd=tmp_path)
    summary = read_summary(tmp_path / "out")
    assert list(summary["status"]) == ["unsupported", "unsupported", "oom", "estimated"]
    assert len(list(tmp_path.glob("out/cells/*/estimate.log"))) == 1
    assert summary[["peak_bytes", "temp_bytes", "compile_s", "step_s"]].isna().all(axis=None)
    row = pd.read_csv(tmp_path / "out/summary.csv").iloc[3]
    assert row["estimated_peak_bytes"] > 4 * row["params"] > 0
    assert "xla_flags" in row["warnings"]
    assert "memory and time are estimates" in done.stdout
    assert "m, full, 1 device, tpu-v5e: about" in done.stdout + done.stderr
