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


@pytest.mark.parametrize("seed", [1, 3, 7])
def test_a_drawn_program_agrees_under_a_plan_that_recomputes(seed):
    assert judge.judge(seed) == judge.RECOMPUTED


@pytest.mark.acceptance
@pytest.mark.parametrize("first", range(0, 300, 100))
def test_300_drawn_programs_agree_or_are_refused_by_name(first):
    outcomes = collections.Counter()
    for seed in range(first, first + 100):
        outcomes[judge.judge(seed)] += 1
        jax.clear_caches()
    print(f"\nseeds from {first}: {dict(outcomes)}")
    # Refusing everything would agree too.
    assert outcomes[judge.RECOMPUTED] > 50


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
