"""A split step's results have the plain step's types, and unusual types keep their values."""

import jax
import jax.numpy as jnp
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
