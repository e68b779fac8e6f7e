import json

import numpy as np
import pytest
from scipy import stats

from rematlab import InputError, Plan
from rematlab.cli.compare import compare_folders
from rematlab.results import schema
from rematlab.results.compare import compare
from rematlab.results.store import write_rows
from tests.helpers import cell, frame, made_up_row, raced, rematlab, timed


def row(peak_mib=100, medians=(1, 1.01, 1.02), policy="full", **more):
    return made_up_row(cell(policy=policy), peak_mib, list(medians), **more)


def changes(before, after, metric="all", tolerance=0.03):
    found = compare(frame([before]), frame([after]), metric, tolerance)
    return {c["column"]: c["regression"] for one in found["changed"] for c in one["changes"]}


@pytest.mark.parametrize(
    ("after", "options", "expected"),
    [
        (row(102), {}, {}),
        (row(110), {}, {"peak_bytes": True}),
        (row(110), {"tolerance": 0.2}, {}),
        (row(90), {}, {"peak_bytes": False}),
        (row(110, (2, 2.01, 2.02)), {"metric": "time"}, {"step_s": True}),
        (row(medians=(0.6, 1.5, 3)), {}, {"step_s": False}),
        (row(medians=(2,)), {}, {"step_s": False}),
        (row() | timed([1.2, 1.21, 1.22], start=900), {}, {"step_s": True}),
        (row() | timed([1.2, 1.21, 1.22], start=900), {"tolerance": 0.25}, {}),
        (row() | timed([0.8, 0.81, 0.82], start=900), {}, {"step_s": False}),
        (row(medians=(), status="oom"), {"metric": "time"}, {"status": True}),
    ],
)
def test_only_real_changes_count(after, options, expected):
    assert changes(row(), after, **options) == expected


def test_a_regression_of_time_is_welchs_test_beyond_the_tolerance_and_nothing_more():
    rng = np.random.default_rng(0)
    for _ in range(25):
        a, b = rng.normal(0, 0.01, 3), rng.normal(rng.uniform(-0.03, 0.06), 0.01, 4)
        found = changes(row() | timed(np.exp(a)), row() | timed(np.exp(b), 900), "time", 0.01)
        gap, differ = b.mean() - a.mean(), stats.ttest_ind(a, b, equal_var=False).pvalue < 0.05
        assert found == ({"step_s": differ and gap > 0} if abs(gap) > np.log(1.01) else {})


@pytest.mark.parametrize(
    ("slowdown", "ratio", "expected"),
    [
        (1.2, raced(1.1), {"step_s": (False, False)}),
        (1.2, raced(1.32), {"step_s": (True, True), "relative_time": (True, True)}),
        (1.2, raced(1.32, 0.3), {"step_s": (False, False), "relative_time": (False, False)}),
        (1.2, raced(1.32, baseline="other"), {"step_s": (False, False)}),
        (1, raced(1.32), {"relative_time": (True, False)}),
    ],
)
def test_on_a_drifting_machine_the_ratio_to_the_baseline_decides(slowdown, ratio, expected):
    drifting = np.array([0.8, 1, 1.3])
    before, after = row(medians=drifting, **raced(1.1)), row(medians=slowdown * drifting, **ratio)
    (changed,) = compare(frame([before]), frame([after]), "time", 0.03)["changed"]
    assert {c["column"]: (c["resolved"], c["regression"]) for c in changed["changes"]} == expected


def test_the_command_shows_a_change_that_it_cannot_resolve_and_passes(tmp_path, capsys):
    for name, one in (("a", row()), ("b", row(medians=(0.6, 1.5, 3)))):
        write_rows(tmp_path / name / "summary.parquet", [one], schema.SUMMARY)
    assert not compare_folders(tmp_path / "a", tmp_path / "b", "all", "1%", as_json=False)
    assert "1.01 s → 1.39 s (+37.9%)   unresolved" in capsys.readouterr().out


def test_a_cell_of_the_first_release_is_paired_with_none_that_splits_sequences():
    old, lacks = frame([row(context_parallel=None)]), ["context_parallel"]
    assert compare(old, frame([row(110)]), "all", 0.03, lacks)["changed"]
    with pytest.raises(InputError, match="no cell in common"):
        compare(old, frame([row(context_parallel=2)]), "all", 0.03, lacks)


def test_an_auto_cell_says_that_its_plan_changed():
    before, after = (json.dumps(Plan(name="auto", save=name).to_dict()) for name in ("a", "b"))
    found = changes(row(policy="auto", plan=before), row(120, policy="auto", plan=after))
    assert found == {"plan": False, "peak_bytes": False}


def test_nothing_to_compare_is_an_error():
    with pytest.raises(InputError, match="no cell in common"):
        changes(row(), row(policy="none"))
    with pytest.raises(InputError, match="no cell has a time"):
        changes(row(medians=()), row(medians=()), "time")


def test_the_command_exits_1_and_says_what_differed(tmp_path):
    for name, one in (("a", row()), ("b", row(150, versions="jax 1"))):
        write_rows(tmp_path / name / "summary.parquet", [one], schema.SUMMARY)
    done = rematlab("compare", "a", "b", "--tolerance", "10%", cwd=tmp_path, check=False)
    assert done.returncode == 1
    assert "100 MiB → 150 MiB (+50.0%)" in done.stdout and "jax 0 → 1" in done.stdout
    assert not json.loads(rematlab("compare", "b", "a", "--json", cwd=tmp_path).stdout)[
        "regression"
    ]


def test_cells_that_differ_in_a_setting_that_their_model_ignores_are_paired_in_order():
    ignoring = {"ignored": "dtype, kernels", "dtype": None, "kernels": None}
    before = frame([row(100, **ignoring), row(100, **ignoring)])
    # A cell that was never compiled does not know what its model ignores.
    failed = row(medians=(), status="timeout", kernels="reference", params=None, device_kind=None)
    found = compare(before, frame([row(100, **ignoring), failed]), "all", 0.03)
    assert (found["compared"], found["only_before"], found["only_after"]) == (2, 0, 0)
    assert [c["after"] for one in found["changed"] for c in one["changes"]] == ["timeout"]


@pytest.mark.parametrize("other", [{"device_kind": "NVIDIA H200"}, {"run": "b"}])
def test_a_merged_summary_is_refused(other):
    with pytest.raises(InputError, match="Compare single runs"):
        compare(frame([row(), row(**other)]), frame([row()]), "all", 0.03)
