"""The search's decisions, on recorded peaks and on made-up ones. Nothing here is compiled."""

import random

import pytest

from rematlab import Plan, Unsupported
from rematlab.analysis.compiler import Compiled
from rematlab.search.candidates import Candidate, Source, Trial
from rematlab.search.loop import MAX_COMPILES, Search
from tests.planner.cases import quiet
from tests.search.spaces import HELD_OUT, SPACES, recorded

# The others take over ten seconds to trace.
QUICK = ("shallow_mlp", "deep_mlp", "wide_mlp")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in QUICK else pytest.mark.slow)
        for name in SPACES | HELD_OUT
    ],
)
def test_no_plan_that_fits_is_rated_clearly_faster(name):
    outcome = recorded(name).outcome()
    assert outcome.worst_shortfall < 0.03 and outcome.mean_compiles <= 6


class Line(Source):
    """Plans that trade memory for time evenly, whose guessed bytes are wrong by one factor."""

    target, capacity_bytes, host_budget_bytes = None, 2**40, 0

    def __init__(self, factor=1, refused=(), groups=1):
        self._factor, self._refused = factor, refused
        self.listed = [
            Candidate(
                step_s=2 - index / 100,
                counted_bytes=1000 + 10 * index,
                guessed_bytes=500,
                timing_group=1 + index % groups,
                make_plan=lambda index=index: Plan(name=f"plan {index}"),
            )
            for index in range(100)
        ]

    def peak_bytes(self, one):
        return round(one.counted_bytes + self._factor * one.guessed_bytes)

    def candidates(self, budget_bytes, history):
        return self.listed

    def trace(self, candidate):
        if self.listed.index(candidate) in self._refused:
            raise Unsupported("no rule for this")

    def compile(self, candidate):
        compiled = Compiled(self.peak_bytes(candidate), 0, executable=object())
        return Trial(candidate, self.trace(candidate), compiled, 0)

    def nothing_fits(self, budget_bytes, history):
        return LookupError(history.smallest.peak_bytes)


@pytest.mark.parametrize("seed", range(20))
def test_a_guess_that_is_far_off_is_corrected_in_a_few_compiles(seed):
    rng = random.Random(seed)
    source = Line(factor=4 ** rng.uniform(-1, 1))
    best = rng.choice(source.listed)
    search = Search(source, quiet)
    found = search.run(source.peak_bytes(best))[0]
    assert best.step_s <= found.candidate.step_s < 1.03 * best.step_s
    assert search.history.compiles <= 8


def test_an_ample_budget_takes_one_compile():
    search = Search(source := Line(), quiet)
    assert [trial.candidate for trial in search.run(10**6)] == source.listed[-1:]


def test_a_hopeless_budget_takes_one_compile_and_names_the_smallest_plan():
    search = Search(Line(), quiet)
    with pytest.raises(LookupError, match="1500"):
        search.run_or_raise(100)
    assert search.history.compiles == 1


def test_the_last_compile_goes_to_the_smallest_plan_if_nothing_fits_yet():
    source = Line(factor=3)
    assert Search(source, quiet, max_compiles=2).run(2600)[0].candidate == source.listed[0]


def test_a_plan_that_cannot_run_does_not_end_the_search():
    search = Search(source := Line(refused={99}), quiet)
    assert search.run(10**6)[0].candidate == source.listed[98]


def test_if_no_plan_can_run_the_first_reason_is_raised():
    search = Search(Line(refused=range(100)), quiet)
    with pytest.raises(Unsupported, match="no rule"):
        search.run(10**6)
    assert len(search.history.refused) == MAX_COMPILES


def test_a_race_has_the_best_of_each_timing_group():
    search = Search(source := Line(groups=3), quiet)
    search.run(10**6)
    search.widen(10**6)
    assert [trial.candidate for trial in search.finalists(10**6)] == source.listed[:-4:-1]
