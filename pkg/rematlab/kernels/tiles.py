"""Attention between some queries and some keys: the arithmetic that every blockwise loop shares.

Arrays are `[batch, heads, positions, head_dim]`; queries come already scaled. Statistics and sums
are float32 in any dtype. `lse` is the log of each row's sum of exponentials.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from rematlab.kernels.dropout import keep_scale

# Finite, so that a row with no allowed key in this tile gives no NaN.
MASKED = -1e30


class Pattern(NamedTuple):
    """What is known of attention before it runs.

    Attributes:
        rate: The dropout on its weights.
        cap: The `soft_cap` on its scores.
    """

    causal: bool = False
    window: int | None = None
    rate: float = 0
    cap: float | None = None


def soft_cap(x: jax.Array, cap: float | None) -> jax.Array:
    """Nearly `x` where that is small, and never beyond the cap, if there is one."""
    return cap * jnp.tanh(x / cap) if cap else x


class Rows(NamedTuple):
    """What is known of each query. `d_out`, `lse` and `delta` are for the backward pass.

    `bits` seeds the dropout, if any, and `delta` is `sum(out * d_out)`. With `key_counts`, a query
    sees only so many of the first keys.
    """

    q: jax.Array
    bits: Any
    d_out: Any = None
    lse: Any = None
    delta: Any = None
    key_counts: jax.Array | None = None


class Seen(NamedTuple):
    """Which pairs of a tile are allowed, if not all, and the positions of its keys."""

    allowed: jax.Array | None
    keys: jax.Array
    pattern: Pattern

    def masked(self, scores: jax.Array, rows: Rows) -> jax.Array:
        if rows.key_counts is not None:
            scores = jnp.where(self.keys < rows.key_counts, scores, MASKED)
        return scores if self.allowed is None else jnp.where(self.allowed, scores, MASKED)

    def dropped(self, weights: jax.Array, rows: Rows) -> jax.Array:
        rate = self.pattern.rate
        return weights * keep_scale(rows.bits, self.keys, rate) if rate else weights


def _product(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.einsum(subscripts, a, b, preferred_element_type=jnp.float32)


def tile_forward(rows: Rows, k: jax.Array, v: jax.Array, seen: Seen) -> tuple[jax.Array, jax.Array]:
    """The output and `lse` over these keys alone."""
    scores = seen.masked(soft_cap(_product("bhqd,bhkd->bhqk", rows.q, k), seen.pattern.cap), rows)
    top = scores.max(-1, keepdims=True)
    weights = jnp.exp(scores - top)
    total = weights.sum(-1, keepdims=True)
    out = _product("bhqk,bhkd->bhqd", seen.dropped(weights, rows).astype(v.dtype), v)
    return out / total, top + jnp.log(total)


def tile_backward(
    rows: Rows, k: jax.Array, v: jax.Array, seen: Seen
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """This tile's share of the gradients of q, k and v."""
    scores = soft_cap(_product("bhqd,bhkd->bhqk", rows.q, k), seen.pattern.cap)
    weights = jnp.exp(seen.masked(scores - rows.lse, rows))
    d_weights = seen.dropped(_product("bhqd,bhkd->bhqk", rows.d_out, v), rows)
    d_scores = weights * (d_weights - rows.delta)
    if cap := seen.pattern.cap:
        d_scores *= 1 - jnp.square(scores / cap)
    d_scores = d_scores.astype(v.dtype)
    weights = seen.dropped(weights, rows).astype(v.dtype)
    return (
        _product("bhqk,bhkd->bhqd", d_scores, k),
        _product("bhqk,bhqd->bhkd", d_scores, rows.q),
        _product("bhqk,bhqd->bhkd", weights, rows.d_out),
    )


def split_positions(x: jax.Array, size: int) -> jax.Array:
    """Blocks of `size` positions, on a new leading axis."""
    return jnp.moveaxis(x.reshape(*x.shape[:2], -1, size, *x.shape[3:]), 2, 0)


def join_positions(blocks: jax.Array) -> jax.Array:
    """The inverse of `split_positions`."""
    x = jnp.moveaxis(blocks, 0, 2)
    return x.reshape(*x.shape[:2], -1, x.shape[-1])


def pad_positions(x: jax.Array, length: int) -> jax.Array:
    """Zeros after the last position, up to `length`."""
    return jnp.pad(x, [(0, length - n if i == 2 else 0) for i, n in enumerate(x.shape)])
