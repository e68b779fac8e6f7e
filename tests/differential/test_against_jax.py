"""`rematlab.jit` gives what `jax.jit` gives on drawn programs, or refuses them by name."""

import collections

import jax
import jax.numpy as jnp
import pytest

from rematlab.search import race
from tests.differential import judge


@pytest.fixture(autouse=True)
def _short_races(monkeypatch):
    monkeypatch.setattr(race, "RACE_S", 0)


@pytest.fixture(autouse=True)
def _quick_compiles():
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


def test_a_drawn_program_agrees_under_drawn_splits():
    assert judge.Judge(9).under_drawn_splits()


@pytest.mark.parametrize(("seed", "outcome"), [(1, judge.RECOMPUTED), (4, judge.SPLIT)])
def test_a_drawn_program_agrees_under_a_searched_plan(seed, outcome):
    splits = outcome == judge.SPLIT
    assert judge.Judge(seed).under_a_budget(has_checkpoint=not splits, split=splits) == outcome


def outcomes_of(seeds, outcome_of):
    outcomes = collections.Counter()
    for seed in seeds:
        outcomes[outcome_of(seed)] += 1
        if seed % 20 == 0:
            jax.clear_caches()
    print(f"\nseeds from {seeds[0]}: {dict(outcomes)}")
    return outcomes


@pytest.mark.acceptance
@pytest.mark.parametrize("first", range(1, 300, 100))
def test_300_drawn_programs_agree_under_drawn_splits(first):
    seeds = range(first, first + 100)
    by_splits = outcomes_of(seeds, lambda seed: judge.Judge(seed).under_drawn_splits())
    # Making no loop would agree too.
    assert by_splits[0] < 5


@pytest.mark.acceptance
@pytest.mark.parametrize(
    ("first", "has_checkpoint", "split"), [(1, True, False), (101, False, True), (201, True, True)]
)
def test_300_drawn_programs_agree_under_a_budget_or_are_refused(first, has_checkpoint, split):
    outcomes = outcomes_of(
        range(first, first + 100),
        lambda seed: judge.Judge(seed).under_a_budget(has_checkpoint=has_checkpoint, split=split),
    )
    # Refusing everything would agree too.
    assert outcomes[judge.RECOMPUTED] + outcomes[judge.SPLIT] > 50


@pytest.mark.parametrize(
    "wrong",
    [
        {"large": jnp.full(4, 1e3, "float32"), "small": jnp.float32(0), "count": jnp.int32(7)},
        {"large": jnp.full(4, 1e3, "float32"), "small": jnp.float32(1e-6), "count": jnp.int32(8)},
        {"large": jnp.full(4, 1e3), "small": jnp.float32(1e-6), "count": jnp.int32(7)},
    ],
    ids=["a small leaf", "an integer", "a weak type"],
)
def test_the_judge_notices(wrong):
    right = {
        "large": jnp.full(4, 1e3, "float32"),
        "small": jnp.float32(1e-6),
        "count": jnp.int32(7),
    }
    judge.assert_same_leaves(right, right)
    with pytest.raises(AssertionError):
        judge.assert_same_leaves(wrong, right)
