"""Attention between some queries and some keys: the arithmetic that every blockwise loop shares.

Arrays are `[batch, heads, positions, head_dim]`; queries come already scaled. Statistics and sums
are float32 in any dtype. `lse` is the log of each row's sum of exponentials.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

# Finite, so that a row with no allowed key in this tile gives no NaN.
MASKED = -1e30


class Rows(NamedTuple):
    """What the backward pass knows about each query. `delta` is `sum(out * d_out)`."""

    q: jax.Array
    d_out: jax.Array
    lse: jax.Array
    delta: jax.Array


def _product(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.einsum(subscripts, a, b, preferred_element_type=jnp.float32)


def tile_forward(
    q: jax.Array, k: jax.Array, v: jax.Array, allowed: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """The output and `lse` over these keys alone."""
    scores = _product("bhqd,bhkd->bhqk", q, k)
    if allowed is not None:
        scores = jnp.where(allowed, scores, MASKED)
    top = scores.max(-1, keepdims=True)
    weights = jnp.exp(scores - top)
    total = weights.sum(-1, keepdims=True)
    return _product("bhqk,bhkd->bhqd", weights.astype(v.dtype), v) / total, top + jnp.log(total)


def tile_backward(
    rows: Rows, k: jax.Array, v: jax.Array, allowed: jax.Array | None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """This tile's share of the gradients of q, k and v."""
    scores = _product("bhqd,bhkd->bhqk", rows.q, k) - rows.lse
    weights = jnp.exp(scores if allowed is None else jnp.where(allowed, scores, MASKED))
    d_scores = weights * (_product("bhqd,bhkd->bhqk", rows.d_out, v) - rows.delta)
    weights, d_scores = weights.astype(v.dtype), d_scores.astype(v.dtype)
    return (
        _product("bhqk,bhkd->bhqd", d_scores, k),
        _product("bhqk,bhqd->bhkd", d_scores, rows.q),
        _product("bhqk,bhqd->bhkd", weights, rows.d_out),
    )


def split_positions(x: jax.Array, size: int, axis: int = 2) -> jax.Array:
    """Blocks of `size` positions, on a new leading axis."""
    return jnp.moveaxis(x.reshape(*x.shape[:axis], -1, size, *x.shape[axis + 1 :]), axis, 0)


def join_positions(blocks: jax.Array) -> jax.Array:
    """The inverse of `split_positions`."""
    x = jnp.moveaxis(blocks, 0, 2)
    return x.reshape(*x.shape[:2], -1, x.shape[-1])


def pad_positions(x: jax.Array, length: int, axis: int = 2) -> jax.Array:
    """Zeros after the last position, up to `length`."""
    return jnp.pad(x, [(0, length - n if i == axis else 0) for i, n in enumerate(x.shape)])
