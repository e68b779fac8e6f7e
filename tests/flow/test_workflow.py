"""The real workflow, on the smallest grids."""

import os
import shutil
import subprocess
import sys
import time

import pandas as pd
import pytest

from rematlab import read_summary
from rematlab.results import schema
from rematlab.results.store import write_rows
from tests.flow.faults import records
from tests.helpers import ROOT, made_up_grid, python, rematlab

MLP = "models: [{name: m, base: mlp, width: 8}]\n"


@pytest.fixture
def checkout(tmp_path):
    """The files that `snakemake` needs, in a folder with a space in its name."""
    folder = tmp_path / "my checkout"
    for name in ("workflow", "profiles"):
        shutil.copytree(ROOT / name, folder / name)
    shutil.copy(ROOT / "Snakefile", folder)
    return folder


def snakemake(folder, *args, **options):
    return python("-m", "snakemake", *args, "--cores", 2, cwd=folder, **options)


@pytest.mark.slow
def test_a_killed_run_carries_on_and_a_second_run_is_kept_out(tmp_path):
    (tmp_path / "my plan.yaml").write_text('name: "it\'s $(x) {y}"\nschedule: sqrt\n')
    (tmp_path / "a b.yaml").write_text(MLP + "policies: [none, my plan.yaml]\nrounds: 2\n")
    out = tmp_path / "out {put}"
    args = ["run", tmp_path / "a b.yaml", "-o", out]
    with subprocess.Popen(
        [sys.executable, "-m", "rematlab", *args], stderr=subprocess.DEVNULL
    ) as first:
        while not any(out.glob("cells/*/compile.parquet")):
            assert first.poll() is None
            time.sleep(0.1)
        second = rematlab(*args, check=False)
        assert second.returncode == 2
        assert "another run is using it" in second.stderr
        while not any(out.glob("cells/*/time-*.parquet")):
            assert first.poll() is None
            time.sleep(0.1)
        first.kill()  # Its jobs live on.
    finished = records(out)
    assert "The run is unfinished" in rematlab("report", out).stdout
    assert "Still to come: round" in (out / "report.html").read_text()
    # The crash has also cut a record short, and damaged the compilation cache.
    cut = min(path for path in finished if path.name.startswith("check"))
    cut.write_bytes(finished.pop(cut)[:200])
    for path in out.glob(".rematlab/cache/*-cache"):
        path.write_bytes(path.read_bytes()[:200])

    done = rematlab(*args)
    assert f"Report: {out / 'report.html'}" in done.stdout
    assert finished.items() < records(out).items()
    summary = read_summary(out)
    assert list(summary["policy"]) == ["none", "it's $(x) {y}"]
    assert list(summary["status"]) == ["ok", "ok"]
    assert len(list(out.glob("cells/*/jaxpr.txt"))) == 2

    # A round is one race of both policies, and no two overlap.
    steps = pd.read_parquet(out / "steps.parquet")
    runs = steps.groupby(["timed_at", "round"])["step_s"].sum().reset_index()
    assert list(runs["round"]) == [1, 2]
    assert list(steps.groupby("round")["policy"].nunique()) == [2, 2]
    assert list(summary["baseline"]) == ["none", "none"]
    assert (runs["timed_at"].diff()[1:].to_numpy() > runs["step_s"][:-1].to_numpy()).all()
    assert "Nothing to be done" in rematlab(*args).stderr


@pytest.mark.slow
def test_cells_come_and_go_without_rerunning_the_others(checkout):
    (checkout / "config.yaml").write_text(
        MLP + "policies: full\nmeasure: false\noutput: my results"
    )
    out = checkout / "my results"
    snakemake(checkout)
    first = records(out)
    snakemake(checkout, "--config", "devices=[1,3]", "measure=false")
    assert list(read_summary(out)["status"]) == ["compiled", "unsupported"]
    assert first.items() < records(out).items()
    second = records(out)
    snakemake(checkout)
    assert list(read_summary(out)["devices"]) == [1]
    assert records(out) == second
    assert sorted(len(read_summary(folder)) for folder in out.glob("archive/*Z-*")) == [1, 2]
    snakemake(checkout, "--report", "report.html")
    assert "pareto" in (checkout / "report.html").read_text()


@pytest.mark.slow
def test_a_wrong_row_fails_the_run_after_the_report_and_oom_is_not_run(checkout, tmp_path):
    (checkout / "config.yaml").write_text(
        MLP + "policies: full\nrounds: 1\nmemory_limit: [100, 1GiB]\ncells_per_job: 2"
    )
    # A copy of the package that forgets to sum gradients across devices.
    package = shutil.copytree(ROOT / "pkg/rematlab", tmp_path / "pkg/rematlab")
    with (package / "train/update.py").open("a") as file:
        file.write("Update._sum = lambda self, tree: tree\n")
    args = ["--config", "devices=2", "sharding=shard_map"]
    done = snakemake(
        checkout, *args, check=False, env=os.environ | {"PYTHONPATH": str(package.parent)}
    )
    assert done.returncode == 1
    assert "is wrong" in done.stdout
    summary = read_summary(checkout / "results")
    assert list(summary["status"]) == ["oom", "wrong"]
    assert summary["step_s"].isna().all()
    assert summary["measured_peak_bytes"].isna().tolist() == [True, False]
    assert "Wrong gradients" in (checkout / "results/report.html").read_text()


@pytest.mark.slow
def test_a_bad_config_stops_everything_but_figures(checkout):
    (checkout / "config.yaml").write_text("devices: 1\ndevices: 2\n")
    done = snakemake(checkout, check=False)
    assert done.returncode == 2
    assert 'config.yaml: line 2: duplicate key "devices"' in done.stderr
    assert not (checkout / "results").exists()

    (checkout / "config.yaml").write_text("models: no_such_model\n")
    write_rows(checkout / "results/summary.parquet", made_up_grid(models="vit_s"), schema.SUMMARY)
    snakemake(checkout, "figures")
    assert "vit_s" in (checkout / "results/report.html").read_text()
    assert not (checkout / "results/cells").exists()


@pytest.mark.slow
def test_the_workflow_can_be_imported_as_a_module(tmp_path):
    (tmp_path / "Snakefile").write_text(
        f"module remat:\n    snakefile: {str(ROOT / 'workflow/Snakefile')!r}\n"
        "    config: {'models': 'mlp', 'policies': 'auto', 'batch_size': 1, 'measure': False}\n"
        "use rule * from remat as remat_*\n"
    )
    snakemake(tmp_path, "results/summary.parquet")
    (row,) = read_summary(tmp_path / "results").to_dict("records")
    assert (row["policy"], row["status"]) == ("auto", "compiled")
    assert "unresolved" not in row["plan"]
