import contextlib
import json
import shutil
from pathlib import Path
from unittest import mock

import pandas as pd
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure

from rematlab import InputError, Plan
from rematlab.results.collect import write_tables
from rematlab.results.ownership import LEDGER, Output
from rematlab.results.runs import read_run
from tests.folders import V1, contents, put, released

NAMES = st.sampled_from(["report.html", "summary.csv", "figures/pareto.png"])
ACTIONS = st.one_of(
    st.tuples(st.just("write"), st.lists(NAMES, min_size=1, unique=True), st.integers(0, 5)),
    st.tuples(st.sampled_from(["remove", "edit", "link", "delete"]), NAMES),
)


class Killed(BaseException):
    pass


def killed_at_rename(count):
    left, replace = iter(range(count)), Path.replace

    def replace_or_die(path, target):
        if next(left, None) is None:
            raise Killed
        return replace(path, target)

    return mock.patch.object(Path, "replace", replace_or_die)


@given(st.lists(ACTIONS, max_size=8))
def test_whoever_touched_a_file_last_owns_it_wherever_a_kill_falls(tmp_path_factory, actions):
    folder, theirs = tmp_path_factory.mktemp("out"), {}
    output = Output(folder)
    (folder / "figures").mkdir()
    for number, (action, name, *renames) in enumerate(actions):
        if action == "write" and set(name) & set(theirs):
            before = contents(folder)
            with pytest.raises(InputError, match="is in the way"):
                output.write(dict.fromkeys(name, "new"))
            assert contents(folder) == before
        elif action == "write":
            with killed_at_rename(*renames), contextlib.suppress(Killed):
                output.write(dict.fromkeys(name, f"ours {number}"))
                assert {(folder / one).read_text() for one in name} == {f"ours {number}"}
        elif action == "remove":
            output.write({}, remove=[name])
            assert (name in contents(folder)) == (name in theirs)
        else:
            (folder / name).unlink(missing_ok=True)
            theirs.pop(name, None)
            if action == "edit":
                theirs |= put(folder, name)
            elif action == "link":
                (folder / name).symlink_to("elsewhere")
                theirs[name] = "elsewhere"
        now = contents(folder)
        assert theirs.items() <= now.items()
        assert {name for name in now if output.owns(name)} == set(now) - set(theirs) - {LEDGER}


@pytest.mark.parametrize(("name", "by"), [("results", "run"), ("lm", "train"), ("tied", "train")])
def test_every_file_of_the_release_is_ours_until_it_is_edited(tmp_path, name, by):
    folder = released(name, tmp_path)
    skipped = ("cell.json", "timestamp")
    names = [n for n in contents(folder) if not (n.endswith(skipped) or "checkpoints" in n)]
    assert len(names) >= 5
    assert [n for n in names if not Output(folder, by).owns(n)] == []
    # The text of a compiled program has no end that could be known.
    for one in set(names) - {"hlo.txt"}:
        written = (folder / one).read_bytes()
        (folder / one).write_bytes(written + b"# my note\n")
        assert not Output(folder, by).owns(one), one
        (folder / one).write_bytes(written)


def test_a_users_file_of_the_same_kind_is_not_ours(tmp_path):
    folder = released("results", tmp_path)
    Figure().savefig(folder / "figures/pareto.png", dpi=120)
    shutil.copy(folder / "figures/fits.png", folder / "figures/fits_final.png")
    summary = pd.read_parquet(folder / "summary.parquet")
    summary[:1].to_csv(folder / "summary.csv", index=False)
    summary.to_parquet(folder / "steps.parquet")
    names = ("figures/pareto.png", "figures/fits_final.png", "summary.csv", "steps.parquet")
    assert not any(map(Output(folder).owns, names))
    for name in ("jaxpr.txt", "hlo.txt", "plan.yaml"):
        shutil.copy(V1 / "lm" / name, folder)
        assert not Output(folder, "train").owns(name)


def test_a_released_figure_stays_ours_when_its_page_is_deleted(tmp_path):
    folder = released("results", tmp_path)
    (folder / "report.html").unlink()
    Figure().savefig(folder / "figures/fits.png")
    assert [Output(folder).owns(f"figures/{n}.png") for n in ("pareto", "fits")] == [True, False]


def test_a_figure_in_another_format_is_the_releases_only_if_all_have_that_format(tmp_path):
    folder = released("results", tmp_path)
    output, others = Output(folder), [png.with_suffix(".svg") for png in folder.glob("*/*.png")]
    Figure().savefig(folder / "figures/pareto.svg")
    assert not output.owns("figures/pareto.svg")
    for path in others:
        Figure().savefig(path)
    assert output.owns("figures/pareto.svg")
    output.write({"figures/pareto.png": (folder / "figures/pareto.png").read_bytes()})
    assert not output.owns("figures/pareto.svg")


def test_the_plans_that_a_run_found_are_ours_and_other_json_is_not(tmp_path):
    found = {"0.10.2 cpu {}": {"version": 1, "name": "auto", "microbatches": 2}}
    for stored, is_ours in ((found, True), ({"lr": 0.1}, False), ({}, False), ([1], False)):
        (tmp_path / "auto.json").write_text(json.dumps(stored))
        assert Output(tmp_path, "train").owns("auto.json") == is_ours


def test_only_a_plan_that_the_planner_wrote_is_replaced_by_it(tmp_path):
    shutil.copy(next(V1.glob("results/cells/*auto*/plan.yaml")), tmp_path / "found.yaml")
    Plan(name="mine").write(tmp_path / "mine.yaml")
    Output(tmp_path, "train").write({"plan.yaml": Plan(name="auto").to_yaml()})
    owned = map(Output(tmp_path, "plan").owns, ("found.yaml", "mine.yaml", "plan.yaml"))
    assert list(owned) == [True, False, False]


def test_a_table_that_is_cut_short_is_replaced_and_one_that_is_edited_is_not(tmp_path):
    tables, path = read_run(released("results", tmp_path)), tmp_path / "summary.parquet"
    write_tables(tables, tmp_path)
    whole = path.read_bytes()
    for size in (0, 2, 200, len(whole) - 1):
        path.write_bytes(whole[:size])
        write_tables(tables, tmp_path)
        assert path.read_bytes() == whole
    pq.write_table(pq.read_table(path).slice(1), path)
    with pytest.raises(InputError, match=r"summary\.parquet: is in the way"):
        write_tables(tables, tmp_path)


def test_a_damaged_ledger_is_written_again_and_a_newer_one_is_refused(tmp_path):
    (tmp_path / LEDGER).write_text('{"version": 1, "fi')
    Output(tmp_path).write({"a": "text"})
    assert Output(tmp_path).owns("a")
    (tmp_path / LEDGER).write_text(json.dumps({"version": 2}))
    with pytest.raises(InputError, match="newer rematlab"):
        Output(tmp_path).write({"b": "text"})
