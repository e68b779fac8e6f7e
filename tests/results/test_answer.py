import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from rematlab.results.answer import answers, pareto_front
from rematlab.results.stats import interval, is_faster
from tests.helpers import cell, frame, made_up_row, timed


def row(name, peak_mib, medians, **more):
    return made_up_row(cell(policy={"name": name}), peak_mib, medians, **more)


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
    assert answer.winner is None
    assert answers(frame(rows[:2]))[0].winner == "medium"


def test_one_round_names_no_winner():
    assert answers(frame([row("a", 10, [2.0]), row("b", 20, [1.0])]))[0].winner is None


@pytest.mark.parametrize("flaw", [{"status": "wrong"}, {"status": "oom"}, {"comparable": False}])
def test_a_flawed_row_is_neither_advised_nor_on_the_front(flaw):
    summary = frame([row("good", 20, [2, 2.01]), row("flawed", 10, [1, 1.01], **flaw)])
    assert [rung.row["policy"] for rung in answers(summary)[0].rungs] == ["good"]
    assert list(pareto_front(summary)["policy"]) == ["good"]


def test_different_hardware_is_never_compared():
    rows = [row("a", 10, [2, 2.01]), row("b", 20, [1, 1.01], device_kind="other")]
    assert [answer.winner for answer in answers(frame(rows))] == [None, None]


@given(
    st.lists(st.tuples(st.integers(1, 6), st.integers(1, 6)), min_size=1, max_size=7, unique=True)
)
def test_the_front_is_exactly_the_undominated_points(points):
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
    assert answer.verdict == "Tied within the estimate's error: b, c."
    assert all("(estimated)" in rung.cost for rung in answer.rungs)
