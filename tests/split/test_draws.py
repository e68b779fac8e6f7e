"""Pieces of random draws are those of the whole draw, bit for bit."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.extend.random import threefry2x32_p

from rematlab.split import draws
from tests.split.checks import checked, largest_size, split

SHAPE = (7, 11, 5)


@pytest.mark.parametrize("width", [8, 16, 32, 64])
@pytest.mark.parametrize("axis", [0, 1])
def test_each_width_of_bits(width, axis):
    def function(key):
        return (jax.random.bits(key, SHAPE, f"uint{width}") >> 1).max(2)

    with jax.enable_x64(width == 64):
        args = (jax.random.key(5),)
        jitted = checked(function, args, split("random_bits", SHAPE, axis, 3))
        assert largest_size(jitted, args) < np.prod(SHAPE) / 2


@pytest.mark.parametrize("axis", [0, 1])
def test_a_key_for_each_example(axis):
    def function(key):
        return jax.vmap(lambda key: jax.random.normal(key, SHAPE[1:]))(jax.random.split(key, 7)) > 0

    checked(function, (jax.random.key(1),), split("random_bits", SHAPE, axis, 3))


@pytest.mark.parametrize(("impl", "partitionable"), [("rbg", True), ("threefry2x32", False)])
def test_other_generators_draw_whole(impl, partitionable):
    def function(key):
        return (jax.random.uniform(key, SHAPE) * jnp.arange(5.0) > 1).sum(2)

    with jax.threefry_partitionable(partitionable):
        checked(function, (jax.random.key(2, impl=impl),), split("gt", SHAPE, 0, 3))


@settings(max_examples=8)
@given(st.integers(0, 2**17 - 1), st.integers(0, 2**19 - 1), st.integers(0, 70_000))
def test_a_draw_of_over_four_billion_elements_hashes_the_whole_index(first, second, third):
    key, shape = jax.random.key(9), (2**17, 2**19, 70_001)
    found = draws.random_bits(key, 32, shape, [jnp.array([at]) for at in (first, second, third)])
    halves = divmod(int(np.ravel_multi_index((first, second, third), shape)), 2**32)
    upper, lower = threefry2x32_p.bind(*jax.random.key_data(key), *map(np.uint32, halves))
    assert found.item() == (upper ^ lower).item()
