import os
import sys

import pytest

from rematlab import read_summary
from rematlab.measure import supervisor
from rematlab.results.store import read_rows
from tests.helpers import cell, python


def fate(tmp_path, code, timeout_s=60):
    command = [sys.executable, "-c", f"import os, time, pathlib; {code}"]
    return supervisor._failure(command, dict(os.environ), tmp_path / "x.parquet", timeout_s)


@pytest.mark.parametrize(
    ("code", "timeout_s", "status"),
    [
        ("os.kill(os.getpid(), 9)", 60, "oom"),
        ("os.kill(os.getpid(), 15)", 60, "unsupported"),
        ("time.sleep(60)", 0.2, "timeout"),
    ],
)
def test_a_child_that_dies_or_hangs_gives_a_row(tmp_path, code, timeout_s, status):
    assert fate(tmp_path, code, timeout_s)["status"] == status
    assert (tmp_path / "interrupted").exists()


def test_one_stray_kill_is_not_a_result(tmp_path):
    once = f"p = pathlib.Path({str(tmp_path / 'once')!r}); "
    once += "p.exists() or (p.touch(), os.kill(os.getpid(), 9))"
    assert fate(tmp_path, once) is None


def test_a_bug_fails_the_job(tmp_path):
    with pytest.raises(supervisor.WorkerFailed, match="ZeroDivisionError"):
        fate(tmp_path, "1 / 0")


def test_a_flag_that_xla_refuses_gives_a_row(tmp_path):
    (tmp_path / "cell.json").write_text(cell("mlp", xla_flags="--xla_no_such_flag=1").to_json())
    supervisor.supervise("compile", tmp_path / "compile.parquet", tmp_path / "cache", 120)
    (row,) = read_rows(tmp_path / "compile.parquet")
    assert row["status"] == "unsupported"
    assert "xla_no_such_flag" in row["reason"]


def test_a_cell_runs_from_its_file_compiles_once_and_takes_the_predicted_memory(tmp_path):
    (tmp_path / "cell.json").write_text(cell("mlp", "none", batch_size=8192).to_json())
    logged = os.environ | {"JAX_LOG_COMPILES": "1"}
    python(
        "-m", "rematlab.measure", "cell.json", "-o", "out", "--rounds", 1, cwd=tmp_path, env=logged
    )
    row = read_summary(tmp_path / "out").iloc[0]
    assert row["status"] == "ok"
    assert row["measured_peak_bytes"] == pytest.approx(row["peak_bytes"], rel=0.1)
    hit = "cache hit for 'jit__train_step'"
    assert hit not in (tmp_path / "out/cells/cell/compile.log").read_text()
    assert hit in (tmp_path / "out/cells/cell/time-1.log").read_text()
