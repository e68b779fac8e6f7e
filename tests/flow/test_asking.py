"""A finished run among a user's files: questions change nothing, and jobs only what is ours."""

import json
import shutil

import pandas as pd
import pytest
from snakemake.cli import get_argument_parser

from rematlab import InputError, read_summary
from rematlab.flow.jobs import Jobs
from rematlab.flow.repair import prepare
from rematlab.results.store import write_record
from tests.flow.test_jobs import finish, grid_in, steps
from tests.folders import BYSTANDERS, contents, put, released
from tests.helpers import ROOT, python, rematlab

GRID = {"models": [{"name": "m", "base": "mlp", "width": 8, "layers": 1}], "policies": "full"}
# These are in the same groups of Snakemake's parser, but are no questions.
NOT_QUESTIONS = {
    *("--report-after-run", "--report-stylesheet", "--report-metadata", "--reporter"),
    *("--skip-script-cleanup", "--keep-incomplete", "--drop-metadata", "--delete-all-output"),
    # Snakemake ignores it, and runs the jobs.
    "--export-cwl",
}
ELSEWHERE = {"--dry-run", "--touch", "--dag", "--print-compilation", "--list-conda-envs"}
VALUES = {
    "--report": ["snakemake.html"],
    "--archive": ["workflow.tar"],
    "--list-changes": ["code"],
    "--cleanup-metadata": ["results/report.html"],
}


def questions():
    for group in get_argument_parser()._action_groups:
        for action in group._group_actions:
            flags = set(action.option_strings)
            if flags & ELSEWHERE or (
                group.title in ("UTILITIES", "REPORTS") and not flags & NOT_QUESTIONS
            ):
                yield action.option_strings[0]


def snakemake(checkout, *args, check=True):
    return python("-m", "snakemake", *args, "--cores", 1, cwd=checkout, check=check)


def checkout_in(folder):
    for name in ("workflow", "profiles"):
        shutil.copytree(ROOT / name, folder / name)
    shutil.copy(ROOT / "Snakefile", folder)
    (folder / "config.yaml").write_text(json.dumps(GRID | {"measure": False}))
    return folder


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A checkout whose results folder the release made, a user added to, and a run then used."""
    checkout = checkout_in(tmp_path_factory.mktemp("checkout"))
    theirs = put(released("results", checkout), *BYSTANDERS)
    snakemake(checkout)
    return checkout, theirs


@pytest.fixture
def checkout(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "checkout")


def test_a_run_takes_over_a_released_folder_and_leaves_the_users_files(finished):
    out, theirs = finished[0] / "results", finished[1]
    assert theirs.items() <= contents(out).items()
    assert list(read_summary(out)["model"]) == ["m"]
    assert [len(read_summary(old)) for old in out.glob("archive/*Z-*")] == [3]
    assert not (out / "figures/predicted_memory.png").exists()


def ask(checkout, *args):
    def state():
        stored = (checkout / "results/.rematlab" / name for name in ("stamps", "manifest.json"))
        return contents(checkout / "results"), contents(next(stored)), next(stored).read_bytes()

    before = state()
    done = snakemake(checkout, *args, check=False)
    assert state() == before
    assert done.returncode != 2 and "pkg/rematlab" not in done.stderr, done.stderr
    return done


@pytest.mark.parametrize("flag", ["--filegraph", "--touch"])
def test_a_forced_question_changes_nothing(checkout, flag):
    assert ask(checkout, flag, "-F").returncode == 0


@pytest.mark.acceptance
@pytest.mark.parametrize("forced", [[], ["-F"]], ids=["plain", "forced"])
@pytest.mark.parametrize("flag", sorted(questions()))
def test_no_question_changes_anything(checkout, flag, forced):
    ask(checkout, flag, *VALUES.get(flag, []), *forced)


@pytest.mark.acceptance
def test_tables_that_a_failed_job_left_are_made_again(checkout):
    snakefile = checkout / "workflow/rules/report.smk"
    working, args = snakefile.read_text(), ["--config", "devices=[1,3]"]
    snakefile.write_text(
        working.replace("-P {input.script:q} {params.folder", "-Pm missing {params.folder")
    )
    assert snakemake(checkout, *args, check=False).returncode == 1
    snakefile.write_text(working)
    snakemake(checkout, *args)
    assert list(read_summary(checkout / "results")["devices"]) == [1, 3]
    assert "3 devices" in (checkout / "results/report.html").read_text()


def test_a_number_with_a_comma_is_refused_on_the_command_line_too(checkout):
    done = snakemake(checkout, "--config", "batch_size=[1,536]", check=False)
    assert done.returncode == 2 and "1,536 is ambiguous" in done.stderr


def test_forcing_another_workflows_rule_sets_no_record_aside(checkout):
    (checkout / "Snakefile").write_text(
        "module remat:\n    snakefile: 'workflow/Snakefile'\n"
        f"    config: {GRID | {'measure': False}}\n"
        "use rule * from remat as remat_*\n"
        "rule mine:\n    output: touch('mine')\n"
    )
    ask(checkout, "mine", "-F")
    assert (checkout / "mine").exists()


def refused(checkout, name, *args):
    put(checkout / "results", name)
    before = contents(checkout / "results")
    done = snakemake(checkout, *args, check=False)
    assert done.returncode == 2, done.stderr
    assert f"{name}: is in the way" in done.stderr
    assert contents(checkout / "results") == before


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("report.html", ["-F", "--no-hooks"]),
        ("summary.csv", ["--delete-all-output"]),
        *(
            pytest.param(name, args, marks=pytest.mark.acceptance)
            for name, args in [
                ("summary.csv", ["-F"]),
                ("steps.parquet", []),
                ("figures/pareto.png", ["-F"]),
                ("figures/pareto.png", ["figures"]),
                ("report.html", ["figures"]),
            ]
        ),
    ],
)
def test_a_file_in_the_way_is_refused_before_any_job(checkout, name, args):
    refused(checkout, name, *args)


@pytest.mark.acceptance
def test_run_refuses_a_users_files_in_a_new_folder_and_writes_among_others(tmp_path):
    (tmp_path / "g.yaml").write_text(json.dumps(GRID | {"measure": False}))
    theirs = put(tmp_path / "own", *BYSTANDERS)
    for name in ("report.html", "summary.csv", "summary.parquet"):
        mine = put(tmp_path / "own", name)
        done = rematlab("run", "g.yaml", "-o", "own", cwd=tmp_path, check=False)
        assert (done.returncode, contents(tmp_path / "own")) == (2, theirs | mine)
        (tmp_path / "own" / name).unlink()
    rematlab("run", "g.yaml", "-o", "own", cwd=tmp_path)
    assert theirs.items() <= contents(tmp_path / "own").items()


@pytest.mark.acceptance
def test_the_convergence_target_spares_a_users_files_and_follows_its_config(checkout):
    training = {"model": GRID["models"][0], "data": "synthetic", "steps": 2}
    (checkout / "train.yaml").write_text(json.dumps(training))
    args, out = ["convergence", "--config", "convergence=train.yaml"], checkout / "results"
    for name in ("convergence.parquet", "figures/convergence.png"):
        refused(checkout, name, *args)
        (out / name).unlink()
    theirs = put(out, "convergence/notes.txt", "figures/convergence_old.png")
    snakemake(checkout, *args)
    assert theirs.items() <= contents(out).items()
    assert (out / "figures/convergence.png").read_bytes().startswith(b"\x89PNG")
    (checkout / "train.yaml").write_text(json.dumps(training | {"steps": 3}))
    snakemake(checkout, *args)
    assert pd.read_parquet(out / "convergence.parquet")["step"].max() == 3


@pytest.mark.acceptance
def test_what_is_lost_or_cut_is_made_again_and_deleting_outputs_spares_the_user(finished, checkout):
    out = checkout / "results"
    whole = (out / "summary.parquet").read_bytes()
    (out / "summary.parquet").write_bytes(whole[:100])
    assert "tables" in ask(checkout, "--dry-run").stdout
    snakemake(checkout)
    assert (out / "summary.parquet").read_bytes() == whole
    snakemake(checkout, "--delete-all-output")
    assert not (out / "report.html").exists()
    assert finished[1].items() <= contents(out).items()
    for args in ([], ["results/figures"]):
        shutil.rmtree(out / "figures")
        snakemake(checkout, *args)
        assert (out / "figures/pareto.png").exists()
    shutil.rmtree(out / ".rematlab")
    snakemake(checkout, "-F")
    assert len(list(out.glob("archive/cells/*/compile.parquet-*"))) == 1
    assert "Nothing to be done" in snakemake(checkout).stderr


def test_a_cell_that_is_tried_again_keeps_the_users_files(tmp_path):
    finish(grid_in(tmp_path, policies="full", rounds=1))
    (folder,) = (tmp_path / "cells").iterdir()
    theirs = put(folder, "notes.txt", "mine.parquet", "time-mine.parquet")
    (folder / "interrupted").write_text("signal")
    grid = grid_in(tmp_path, policies="full", rounds=1, retry=True)
    assert steps(Jobs(grid).markers()) == ["compile", "check", "time-1"]
    prepare(grid)
    assert contents(folder) == theirs | {"cell.json": (folder / "cell.json").read_bytes()}
    assert len(list(tmp_path.glob("archive/cells/*/*"))) == 4


@pytest.mark.parametrize("name", ["cell.json", "compile.parquet", "jaxpr.txt"])
def test_a_users_file_in_a_cells_folder_is_neither_replaced_nor_moved(tmp_path, name):
    folder = tmp_path / "cells" / list(grid_in(tmp_path).cells)[-1]
    write_record(folder / "residuals.parquet", [{"status": "ok"}])
    put(folder, name)
    before = contents(tmp_path)
    with pytest.raises(InputError, match=f"{name}: is in the way"):
        prepare(grid_in(tmp_path))
    assert contents(tmp_path) == before


def test_the_markers_of_a_killed_run_do_not_pass_for_finished_jobs(tmp_path):
    left = Jobs(grid_in(tmp_path)).markers()
    put(tmp_path, *left)
    assert not set(left) & set(Jobs(grid_in(tmp_path)).markers())
