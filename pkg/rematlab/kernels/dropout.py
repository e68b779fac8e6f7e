"""Dropout whose mask depends only on (seed, step, layer, site, example, position).

The mask is an integer hash of those coordinates. It needs no memory, and it is the same under any
recomputation, microbatch, chunk or sharding, which masks drawn from a key for the batch are not.
"""

import math
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rematlab.spec.model import SHARED_AXES
from rematlab.workload import Context

ATTENTION_SITE = 3
Rate = float | jax.Array


def _scramble(bits: jax.Array) -> jax.Array:
    """A bijection of 32-bit words in which every input bit reaches every output bit."""
    # The multipliers are those of MurmurHash3's finaliser.
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def _absorb(state: Any, word: Any) -> jax.Array:
    return _scramble((state ^ jnp.asarray(word).astype(jnp.uint32)) + np.uint32(0x9E3779B9))


def _row_bits(batch: int, positions: int, ctx: Context, site: int) -> jax.Array:
    state: Any = np.uint32(0)
    for word in (ctx.seed, ctx.step, ctx.layer, site):
        state = _absorb(state, word)
    examples_b = jnp.arange(batch) if ctx.examples is None else ctx.examples
    return _absorb(_absorb(state, examples_b)[:, None], ctx.offset + jnp.arange(positions)[None])


def _kept(row_bits: jax.Array, columns: jax.Array, rate: Rate) -> jax.Array:
    spread = columns.astype(jnp.uint32) * np.uint32(0x9E3779B1)
    bits = _scramble(row_bits ^ jax.lax.broadcast_to_rank(spread, row_bits.ndim))
    if isinstance(rate, jax.Array):
        return bits >= (rate.astype(jnp.float32) * 2.0**32).astype(jnp.uint32)
    return bits >= np.uint32(min(round(rate * 2**32), 2**32 - 1))


def keep_mask(
    shape: tuple[int, ...], rate: Rate, ctx: Context, site: int, shared: Collection[str] = ()
) -> jax.Array:
    """True where an element of `[batch, features]` or `[batch, positions, ...]` is kept."""
    positions, features = (shape[1], shape[2:]) if len(shape) > 2 else (1, shape[1:])
    sizes = dict(zip(SHARED_AXES, (shape[0], positions, math.prod(features)), strict=True))
    batch, length, width = (1 if axis in shared else size for axis, size in sizes.items())
    ctx = ctx._replace(
        examples=None if "batch" in shared else ctx.examples,
        offset=0 if "length" in shared else ctx.offset,
    )
    kept = _kept(_row_bits(batch, length, ctx, site)[:, :, None], jnp.arange(width), rate)
    return jnp.broadcast_to(kept, tuple(sizes.values())).reshape(shape)


def attention_bits(
    query_shape: tuple[int, ...], ctx: Context, site: int = ATTENTION_SITE
) -> jax.Array:
    """`[batch, heads, queries, 1]` words, from which `keep_scale` makes any part of the mask."""
    batch, positions, heads, _ = query_shape
    rows_bs = _row_bits(batch, positions, ctx, site)
    return _absorb(rows_bs[:, None], jnp.arange(heads)[None, :, None])[..., None]


def keep_scale(bits: jax.Array, keys: jax.Array, rate: float) -> jax.Array:
    """What dropout multiplies the attention weights of these keys by."""
    return jnp.where(_kept(bits, keys, rate), jnp.float32(1 / (1 - rate)), 0)


def dropout(
    x: jax.Array, rate: Rate, ctx: Context, site: int = 0, shared: Collection[str] = ()
) -> jax.Array:
    """Zero a share `rate` of `x`, and scale the rest up to keep the mean.

    Args:
        x: `[batch, features]` or `[batch, positions, ...]`.
        rate: From 0 up to, but not including, 1. It may be a traced scalar, such as a function of
            `ctx.step`, and then changes without compiling again. Such a one is not checked.
        ctx: The context that the block was given.
        site: A number that differs between the dropouts of one block.
        shared: Axes along which the mask is the same: `batch`, `length`, `features`.
    """
    is_traced = isinstance(rate, jax.core.Tracer)
    if not (is_traced or 0 <= rate < 1):
        raise ValueError(f"rate: {rate} must be at least 0 and below 1")
    if not set(shared) <= set(SHARED_AXES):
        raise ValueError(f"shared: {shared} must be among {SHARED_AXES}")
    if not is_traced and rate == 0:
        return x
    scaled = (x * (1 / (1 - rate))).astype(jnp.result_type(x, 1.0))
    return jnp.where(keep_mask(x.shape, rate, ctx, site, shared), scaled, 0)
