"""A split step's results have the plain step's types, and unusual types keep their values."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from tests.split.checks import checked, in_pieces, normal, split

B, D, H = 11, 4, 10
UP = normal(D, H) / 2


def test_weakly_typed_results_stay_weak():
    def function(scale):
        h = jnp.sin(jnp.full((B, H), scale))
        return h[:, 0], lax.reduce_max(h, (0,)), lax.reduce_sum(h, (0,))

    checked(function, (0.5,), split("sin", (B, H), 0, 3))


def test_a_loop_can_give_random_keys():
    def function(keys):
        new = jax.vmap(lambda key: jax.random.split(key, H))(keys)
        return new[:, 0]

    keys = jax.random.split(jax.random.key(0, impl="rbg"), B)
    (found,) = in_pieces(function, (keys,), split("random_split", (B, H), 0, 3))(keys)
    assert found.dtype == keys.dtype and (found == function(keys)).all()


def test_a_sum_is_rounded_to_8_bits_only_when_it_is_whole():
    def function(x):
        h, narrow = jnp.tanh(x @ UP), jnp.float8_e4m3fn
        first, second = ((h.T @ one).astype(narrow).astype(x.dtype) for one in (x, x**2))
        return first + second, (h.astype(narrow).T @ x.astype(narrow)).astype(x.dtype)

    checked(function, (normal(B, D),), split("tanh", (B, H), 0, 3))


def _by_matmul(h, signs):
    return signs @ h


def _by_sum(h, signs):
    return 2 * (h * signs[:, None]).sum(0) + (h * signs[:, None]).sum(0)


def _by_convolution(h, signs):
    return lax.conv(h.T[:, :, None], signs[None, :, None], (1,), "VALID")[:, 0, 0]


def _by_scatter(h, signs):
    return jax.ops.segment_sum(h * signs[:, None], jnp.zeros(len(h), int), 1)[0]


def _in_a_scan(h, signs):
    zeros = jnp.zeros(H, h.dtype)
    return lax.scan(lambda total, _: (total + signs @ h, None), zeros, length=2)[0]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("summed", [_by_matmul, _by_sum, _by_convolution, _by_scatter, _in_a_scan])
def test_pieces_that_cancel_are_not_rounded_to_16_bits(summed, dtype):
    """Each half sums to more than float16 holds, and to a thousand times the whole."""
    rows = 1024
    x = 200 + normal(rows, H, dtype=dtype)
    signs = jnp.repeat(jnp.array([1, -1], dtype), rows // 2)

    def function(x, signs):
        return summed(jnp.abs(x), signs)

    (found,) = in_pieces(function, (x, signs), split("abs", (rows, H), 0, 2))(x, signs)
    expected = function(x.astype("float32"), signs.astype("float32"))
    assert found.dtype == dtype
    assert jnp.abs(found - expected).max() < 0.01 * jnp.abs(expected).max()
