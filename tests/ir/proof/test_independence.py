"""What the proof accepts gives the same loss and gradient, run whole or in parts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rematlab.ir.proof.independence import Unproven, facts_of
from tests.ir.proof.drawn_functions import APART, HEADS, MIXING, WIDTH, draw

SHAPE = (4, 6, WIDTH)
QUICK_SEEDS = 4


def is_proven(function, axis):
    sizes = SHAPE[axis] // 2, SHAPE[axis]
    shapes = (jax.ShapeDtypeStruct((*SHAPE[:axis], n, *SHAPE[axis + 1 :]), "f") for n in sizes)
    try:
        loss, weight = facts_of(*map(jax.make_jaxpr(function), shapes), sizes)
    except Unproven:
        return False
    return loss.power == weight.power


def split_agrees(function, axis):
    """By plain JAX, on the whole and on two interleaved parts, for several inputs."""
    inputs = np.random.default_rng(0).normal(size=(5, *SHAPE)).astype("float32")
    halves = [np.arange(first, SHAPE[axis], 2) for first in (0, 1)]

    def mean_loss(x, parts):
        totals = [function(jnp.take(x, part, axis)) for part in parts]
        return sum(loss for loss, _ in totals) / sum(weight for _, weight in totals)

    whole, split = (
        jax.jit(jax.value_and_grad(lambda x, parts=parts: mean_loss(x, parts)))
        for parts in ([np.arange(SHAPE[axis])], halves)
    )
    pairs = (pair for x in inputs for pair in zip(whole(x), split(x), strict=True))
    return all(np.allclose(*pair, rtol=1e-4, atol=1e-5) for pair in pairs)


def under_a_sum(function):
    return lambda x: HEADS[0](function(x) * jnp.cos(x))


@pytest.mark.parametrize("name", APART)
def test_ordinary_operations_are_proven(name):
    assert is_proven(under_a_sum(APART[name]), 0) and is_proven(under_a_sum(APART[name]), 1)


@pytest.mark.parametrize("name", MIXING)
def test_an_operation_that_mixes_is_not_proven(name):
    assert not all(is_proven(under_a_sum(MIXING[name]), axis) for axis in (0, 1))


@pytest.mark.acceptance
@pytest.mark.parametrize("name", APART | MIXING)
def test_each_operation_is_proven_just_where_running_it_shows_no_difference(name):
    function = under_a_sum((APART | MIXING)[name])
    for axis in (0, 1):
        assert is_proven(function, axis) == split_agrees(function, axis), axis


@pytest.mark.parametrize(
    "seed",
    [s if s < QUICK_SEEDS else pytest.param(s, marks=pytest.mark.acceptance) for s in range(100)],
)
def test_a_drawn_function_that_is_proven_splits_exactly(seed):
    names, function = draw(seed)
    for axis in (0, 1):
        assert not is_proven(function, axis) or split_agrees(function, axis), (names, axis)
