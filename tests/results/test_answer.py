import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from rematlab.results.answer import answers, extra_time, step_time
from rematlab.results.cost import duration_text
from rematlab.results.ranking import pareto_front
from rematlab.results.stats import interval, is_faster
from tests.helpers import cell, frame, made_up_row, raced, timed


def row(name, peak_mib, medians, **more):
    return made_up_row(cell(policy={"name": name}), peak_mib, medians, **more)


def winner(answer):
    return None if answer.tied else answer.policy


def test_the_interval_is_a_t_interval_on_logs():
    logs = np.log([1.0, 1.1, 1.3])
    expected = np.exp([logs.mean(), *stats.t.interval(0.95, 2, logs.mean(), stats.sem(logs))])
    assert interval([1.0, 1.1, 1.3]) == pytest.approx(expected)
    assert interval([2.0]) == (2.0, None, None)


def test_faster_means_welchs_test_and_a_gap_of_three_percent():
    rng = np.random.default_rng(0)
    for _ in range(300):
        a, b = rng.normal(0, 0.04, rng.integers(2, 6)), rng.normal(0.08, 0.02, rng.integers(2, 6))
        significant = stats.ttest_ind(a, b, equal_var=False).pvalue < 0.05
        expected = significant and b.mean() - a.mean() >= np.log(1.03)
        assert is_faster(timed(np.exp(a)), timed(np.exp(b))) == expected


def test_equal_plans_are_rarely_called_different():
    rng = np.random.default_rng(0)
    pairs = [[timed(rng.lognormal(0, 0.05, 3)) for _ in "ab"] for _ in range(1000)]
    assert sum(is_faster(a, b) or is_faster(b, a) for a, b in pairs) <= 50


def test_cells_timed_in_separate_runs_need_a_wider_gap():
    assert is_faster(timed([1, 1.01]), timed([1.2, 1.21]))
    assert not is_faster(timed([1, 1.01]), timed([1.2, 1.21], start=500))
    assert is_faster(timed([1, 1.01]), timed([2, 2.01], start=500))


def test_more_memory_is_advised_only_for_a_clear_gain():
    rows = [
        row("small", 10, [2.0, 2.02, 2.04]),
        row("medium", 20, [1.0, 1.05, 1.1]),
        row("large", 90, [0.98, 1.03, 1.08]),
    ]
    (answer,) = answers(frame(rows))
    assert [rung.row["policy"] for rung in answer.rungs] == ["small", "medium"]
    assert winner(answer) is None
    assert winner(answers(frame(rows[:2]))[0]) == "medium"


def test_one_round_names_no_winner():
    assert winner(answers(frame([row("a", 10, [2.0]), row("b", 20, [1.0])]))[0]) is None


@pytest.mark.parametrize("flaw", [{"status": "wrong"}, {"status": "oom"}, {"comparable": False}])
def test_a_flawed_row_is_neither_advised_nor_on_the_front(flaw):
    summary = frame([row("good", 20, [2, 2.01]), row("flawed", 10, [1, 1.01], **flaw)])
    assert [rung.row["policy"] for rung in answers(summary)[0].rungs] == ["good"]
    assert list(pareto_front(summary)["policy"]) == ["good"]


def test_different_hardware_is_never_compared():
    rows = [row("a", 10, [2, 2.01]), row("b", 20, [1, 1.01], device_kind="other")]
    assert [answer.policy for answer in answers(frame(rows))] == ["a", "b"]


@given(
    st.lists(st.tuples(st.integers(1, 6), st.integers(1, 6)), min_size=1, max_size=7, unique=True)
)
def test_without_noise_the_front_is_exactly_the_undominated_points(points):
    summary = frame([row(str(i), m, [t, t]) for i, (m, t) in enumerate(points)])
    beaten = {p for p in points for q in points if q != p and q[0] <= p[0] and q[1] <= p[1]}
    assert {points[i] for i in pareto_front(summary).index} == set(points) - beaten


def test_estimates_within_their_error_are_a_tie_and_say_what_they_are():
    rows = [
        row(n, mib, [], estimated_step_s=s)
        for n, mib, s in (("a", 1, 2), ("b", 2, 1.1), ("c", 3, 1))
    ]
    (answer,) = answers(frame(rows))
    assert [rung.row["policy"] for rung in answer.rungs] == ["a", "b"]
    assert answer.verdict == "The policy b ties in time with c."
    assert all(rung.cost.startswith("about ") for rung in answer.rungs)


DRIFTING = [1.0, 1.5, 2.0]


def test_the_answer_rests_on_the_ratios_however_the_times_drift():
    rows = [
        row("none", 90, DRIFTING, **raced(1, 0)),
        row("full", 50, DRIFTING, **raced(1.12)),
        row("worse", 60, DRIFTING, **raced(1.3)),
    ]
    (answer,) = answers(frame(rows))
    assert [rung.row["policy"] for rung in answer.rungs] == ["full", "none"]
    assert (winner(answer), answer.verdict) == ("none", "")
    assert answer.rungs[0].cost == "+12% (+10% to +14%) time over none; +33% FLOPs"
    assert list(pareto_front(frame(rows))["policy"]) == ["full", "none"]


def test_a_tie_goes_to_the_fewest_flops_and_not_to_the_least_memory():
    rows = [row("none", 90, DRIFTING, **raced(1, 0)), row("full", 88, DRIFTING, **raced(0.95, 0.2))]
    (answer,) = answers(frame(rows))
    assert [rung.row["policy"] for rung in answer.rungs] == ["full", "none"]
    assert answer.verdict == ("The policy none ties in time with full.")


def test_a_wide_interval_does_not_bring_back_a_plan_that_another_clearly_beats():
    rows = [
        row("none", 90, DRIFTING, **raced(1, 0)),
        row("full", 50, DRIFTING, **raced(0.86, 0.03)),
        row("sqrt", 40, DRIFTING, **raced(0.85, 0.2), executed_flops=5e9),
    ]
    (answer,) = answers(frame(rows))
    assert (answer.policy, answer.tied) == ("full", ["sqrt"])


def test_below_the_fastest_a_larger_plan_that_was_measured_slower_is_left_out():
    rows = [
        row("none", 90, DRIFTING, **raced(1, 0)),
        row("dots", 80, DRIFTING, **raced(1.07, 0.05), executed_flops=3.1e9),
        row("split", 60, DRIFTING, **raced(1.16, 0.08), executed_flops=3e9),
        row("half", 50, DRIFTING, **raced(1.08, 0.04)),
    ]
    (answer,) = answers(frame(rows))
    assert [rung.row["policy"] for rung in answer.rungs] == ["half", "dots", "none"]


def test_a_tie_of_equal_flops_does_not_go_to_a_time_that_looks_much_worse():
    (answer,) = answers(frame([row("slow", 10, [5.0]), row("quick", 11, [1.0])]))
    assert answer.rungs[-1].row["policy"] == "quick"
    assert "timed only once" in answer.verdict


def test_rows_that_were_not_all_raced_are_compared_by_their_times():
    rows = [row("none", 90, [2, 2.01], **raced(1, 0)), row("late", 50, [1, 1.01])]
    assert winner(answers(frame(rows))[0]) == "late"


def test_an_interval_that_says_nothing_is_called_unknown():
    wide = {"step_s": 0.0024, "step_s_low": 0.00003, "step_s_high": 0.193}
    assert step_time(wide) == "2.40 ms (interval unknown)"
    assert step_time(timed([0.1, 0.1])) == "100 ms (100 ms to 100 ms)"
    assert extra_time(raced(1.5, 3)) == "+50% (interval unknown)"
    hours = {"train_hours": 2.4, "train_hours_low": 0.03, "train_hours_high": 193}
    assert duration_text(hours) == "2.4 hours (range unknown)"


EVIDENCE = [
    lambda time, error: timed(DRIFTING) | raced(time, error),
    lambda time, error: timed([time, time * (1 + error)]),
    lambda time, error: timed([time]),
    lambda time, error: {"estimated_step_s": time},
    lambda time, error: {},
]


@settings(max_examples=40)
@given(
    st.sampled_from(EVIDENCE),
    st.lists(
        st.tuples(st.integers(1, 9), st.floats(0.8, 2), st.floats(0, 0.2), st.integers(3, 5)),
        min_size=1,
        max_size=6,
    ),
)
def test_the_table_and_the_front_name_the_same_policies(evidence, points):
    summary = frame(
        [
            row(str(i), mib, [], executed_flops=flops * 1e9, **evidence(time, error))
            for i, (mib, time, error, flops) in enumerate(points)
        ]
    )
    front = pareto_front(summary)
    assert list(front["policy"]) == [rung.row["policy"] for rung in answers(summary)[0].rungs]
    assert front["peak_bytes"].diff().dropna().gt(0).all()
    assert front["peak_bytes"].iloc[0] == summary["peak_bytes"].min()


@given(
    st.lists(
        st.tuples(st.integers(1, 9), st.floats(0.8, 2), st.floats(0, 0.2)), min_size=2, max_size=6
    )
)
def test_at_any_memory_no_policy_that_fits_is_much_faster_than_the_advised_one(points):
    rows = [row(str(i), m, DRIFTING, **raced(t, e)) for i, (m, t, e) in enumerate(points)]
    rungs = [rung.row for rung in answers(frame(rows))[0].rungs]
    for one in rows:
        advised = [rung for rung in rungs if rung["peak_bytes"] <= one["peak_bytes"]][-1]
        fastest = min(
            (other for other in rows if other["peak_bytes"] <= one["peak_bytes"]),
            key=lambda other: other["relative_time"],
        )
        assert advised["relative_time_low"] <= 1.03 * fastest["relative_time_high"]
