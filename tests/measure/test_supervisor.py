import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rematlab import InputError, read_summary
from rematlab.cells.environment import environment_row
from rematlab.flow.fingerprint import fingerprint
from rematlab.measure import shared_workers as together
from rematlab.measure import supervisor
from rematlab.measure.stage_table import COMPILE, Task
from rematlab.results.store import read_rows, write_record
from rematlab.runtime.launch import launch
from rematlab.runtime.locks import claimed_gpus
from tests.helpers import ROOT, cell, python, rematlab

COMPILING = Task(COMPILE, "compile.parquet")


def fate(tmp_path, code, timeout_s=60, last_try=True):
    command = [sys.executable, "-c", f"import os, time, pathlib; {code}"]

    def run(log, outcomes):
        return launch(
            [*command, outcomes], dict(os.environ), cell(), tmp_path, log=log, timeout_s=timeout_s
        )

    job = supervisor.Job(tmp_path, timeout_s, last_try=last_try)
    if failure := supervisor._failure(run, tmp_path / "x.parquet", job):
        failure.write(tmp_path / "x.parquet")
        return read_rows(tmp_path / "x.parquet")[0]
    return None


def compile_in(folder, job):
    return list(together.supervise(COMPILING, [folder], job))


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
    once += "p.exists() or (p.touch(), os.kill(os.getpid(), 9)); p.with_name('x.parquet').touch()"
    assert fate(tmp_path, once) is None


def test_a_bug_fails_the_job(tmp_path):
    with pytest.raises(supervisor.WorkerFailed, match="ZeroDivisionError"):
        fate(tmp_path, "1 / 0")


def test_what_a_worker_reports_decides_whatever_its_log_says(tmp_path):
    report = "import sys; from rematlab.measure.outcome import *; report(Path(sys.argv[1]), Outcome"
    with pytest.raises(InputError, match=r"^no such layer$"):
        fate(tmp_path, f"print('noise'); {report}('bad_model', 'no such layer')); os._exit(1)")
    with pytest.raises(supervisor.WorkerFailed, match="ours"):
        fate(tmp_path, f"{report}('bug', 'ours')); os.kill(os.getpid(), 9)")


def test_a_flag_that_xla_refuses_gives_a_row(tmp_path):
    (tmp_path / "cell.json").write_text(cell("mlp", xla_flags="--xla_no_such_flag=1").to_json())
    compile_in(tmp_path, supervisor.Job(tmp_path / "cache", 120))
    (row,) = read_rows(tmp_path / "compile.parquet")
    assert row["status"] == "unsupported"
    assert "xla_no_such_flag" in row["reason"]


@pytest.mark.slow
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
    assert "_train_step" not in (tmp_path / "out/cells/cell/time-1.log").read_text()


def test_a_kill_before_a_clusters_last_try_is_left_for_the_scheduler(tmp_path):
    with pytest.raises(supervisor.WorkerFailed):
        fate(tmp_path, "os.kill(os.getpid(), 9)", last_try=False)
    assert not (tmp_path / "interrupted").exists()


def test_of_two_jobs_for_one_record_only_one_works(tmp_path, monkeypatch):
    (tmp_path / "cell.json").write_text(cell("mlp").to_json())
    runs = []

    def slow_worker(*_):
        runs.append(time.sleep(0.3))
        return supervisor.Failure("timeout", "late")

    monkeypatch.setattr(supervisor, "run_worker", slow_worker)
    job = supervisor.Job(tmp_path, 1, on_cluster=True)
    with ThreadPoolExecutor(2) as pool:
        lines = pool.map(compile_in, [tmp_path] * 2, [job] * 2)
    assert (len(runs), sorted(map(bool, lines))) == (1, [False, True])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cell.json", "compile.parquet"]


def test_a_failing_cell_fails_its_job_after_the_others_had_their_turn(tmp_path):
    for name, text in (("a", "devices: many"), ("b", cell("mlp").to_json())):
        write_record(tmp_path / name / "compile.parquet", [{"status": "oom", "reason": "large"}])
        (tmp_path / name / "cell.json").write_text(text)
    args = [
        "--cache=.",
        "--timeout=1",
        "--reads=compile.parquet",
        "--writes=check.parquet",
        "a",
        "b",
    ]
    done = python(ROOT / "workflow/scripts/check.py", *args, cwd=tmp_path, check=False)
    assert done.returncode == 1 and "a/cell.json" in done.stderr
    assert read_rows(tmp_path / "b/check.parquet") == [{"status": "oom", "reason": "large"}]


def test_jobs_get_disjoint_gpus_of_the_inherited_ones(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,GPU-ab,2")
    monkeypatch.setattr("rematlab.runtime.host.has_nvidia_gpu", lambda: True)
    with claimed_gpus(2) as first, claimed_gpus(1) as second:
        assert (first, second) == (["5", "GPU-ab"], ["2"])
    with claimed_gpus(8) as every:
        assert len(every) == 3


def test_each_rank_gets_its_own_gpus_and_one_death_ends_all(tmp_path):
    code = (
        "import os, pathlib, time; rank = os.environ['REMATLAB_RANK']; "
        "pathlib.Path(rank).write_text(os.environ['CUDA_VISIBLE_DEVICES'])\n"
        "while rank == '0' or not os.path.exists('0'): time.sleep(0.1)\n"
        "time.sleep(0.5); os.kill(os.getpid(), 9)"
    )
    command = [sys.executable, "-c", f"import os; os.chdir({str(tmp_path)!r})\n{code}"]
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": "4,5,6,7"}
    two = cell(devices=4, devices_per_host=2)
    assert launch(command, variables, two, tmp_path, timeout_s=60) == -9
    assert [(tmp_path / rank).read_text() for rank in "01"] == ["4,5", "6,7"]


def test_a_traceback_that_mentions_xlas_flags_is_no_refused_flag(tmp_path):
    with pytest.raises(supervisor.WorkerFailed, match="KeyError"):
        fate(tmp_path, "flags = {}['a flag in XLA_FLAGS']")


@pytest.mark.parametrize("name", ["XLA_PYTHON_CLIENT_MEM_FRACTION", "LIBTPU_INIT_ARGS"])
def test_a_variable_that_steers_the_device_is_recorded_and_measures_again(monkeypatch, name):
    before = fingerprint("compile")
    monkeypatch.setenv(name, "0.5")
    assert f"{name}=0.5" in environment_row(cell())["flags"]
    assert fingerprint("compile") != before


def test_more_virtual_devices_than_xla_has_are_refused():
    done = rematlab(
        "inspect", "mlp", "--devices=4096", "--batch-size=4096", check=False, timeout=120
    )
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "Ask for 1 to 2048" in done.stderr
