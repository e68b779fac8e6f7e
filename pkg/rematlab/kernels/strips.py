"""Attention under a causal mask or none, one strip of queries at a time.

A strip meets all its keys at once, so softmax needs no running correction. Strips are grouped in
bands; a causal band stops at its last key, which skips the masked blocks with static shapes. There
are few bands, so compile time is bounded and memory grows linearly with the length.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from rematlab.kernels.tiles import (
    Pattern,
    Rows,
    Seen,
    join_positions,
    pad_positions,
    split_positions,
    tile_backward,
    tile_forward,
)

STRIP = 128
MAX_BANDS = 8


class Band(NamedTuple):
    """Queries `start:stop`, in strips of `rows`, which see the keys `first_key:stop_key`."""

    start: int
    stop: int
    rows: int
    first_key: int
    stop_key: int

    def strips(self, tree: Any) -> Any:
        """Each strip's first position, and its part of the tree."""
        parts = jax.tree.map(
            lambda x: split_positions(x[:, :, self.start : self.stop], self.rows), tree
        )
        return jnp.arange(self.start, self.stop, self.rows), parts

    def of_keys(self, *arrays: jax.Array) -> list[jax.Array]:
        return [x[:, :, self.first_key : self.stop_key] for x in arrays]

    def seen(self, first_query: Any, pattern: Pattern) -> Seen:
        keys = jnp.arange(self.first_key, self.stop_key)
        if not pattern.causal:
            return Seen(None, keys, pattern)
        queries = (first_query + jnp.arange(self.rows))[:, None]
        allowed = queries >= keys[None]
        if pattern.window:
            allowed &= queries < keys[None] + pattern.window
        return Seen(allowed, keys, pattern)


def _bands(length: int, keys: int, pattern: Pattern) -> Iterator[Band]:
    def band(start: int, stop: int, rows: int) -> Band:
        first_key = max(start + 1 - pattern.window, 0) if pattern.window else 0
        return Band(start, stop, rows, first_key, stop if pattern.causal else keys)

    rows = min(STRIP, -(-length // 2))
    whole = length // rows
    per_band = -(-whole // MAX_BANDS) if pattern.causal else whole
    for first in range(0, whole, per_band):
        yield band(first * rows, min(first + per_band, whole) * rows, rows)
    if length % rows:
        yield band(whole * rows, length, length % rows)


def _scan(body: Any, carry: Any, strips: Any) -> Any:
    if len(jax.tree.leaves(strips)[0]) > 1:
        return lax.scan(body, carry, strips)
    carry, out = body(carry, jax.tree.map(lambda x: x[0], strips))
    return carry, jax.tree.map(lambda x: x[None], out)


def forward(
    rows: Rows, k: jax.Array, v: jax.Array, pattern: Pattern
) -> tuple[jax.Array, jax.Array]:
    """The output and each row's log-sum-exp."""
    return _forward(rows, k, v, pattern, tuple(_bands(rows.q.shape[2], k.shape[2], pattern)))


def backward(rows: Rows, k: jax.Array, v: jax.Array, pattern: Pattern) -> tuple[jax.Array, ...]:
    """The gradients of q, k and v."""
    return _backward(rows, k, v, pattern, tuple(_bands(rows.q.shape[2], k.shape[2], pattern)))


# The planner traces a block dozens of times, and `jit` remembers a trace.
@functools.partial(jax.jit, static_argnums=(3, 4), inline=True)
def _forward(
    rows: Rows, k: jax.Array, v: jax.Array, pattern: Pattern, bands: tuple[Band, ...]
) -> tuple[jax.Array, jax.Array]:
    outs: list[jax.Array] = []
    lses = []
    for band in bands:

        def strip(_: None, inputs: Any, band: Band = band) -> Any:
            first, these = inputs
            keys, values = band.of_keys(k, v)
            out, lse = tile_forward(these, keys, values, band.seen(first, pattern))
            return None, (out.astype(v.dtype), lse)

        _, (out, lse) = _scan(strip, None, band.strips(rows))
        outs.append(join_positions(out))
        lses.append(join_positions(lse))
    return jnp.concatenate(outs, 2), jnp.concatenate(lses, 2)


@functools.partial(jax.jit, static_argnums=(3, 4), inline=True)
def _backward(
    rows: Rows, k: jax.Array, v: jax.Array, pattern: Pattern, bands: tuple[Band, ...]
) -> tuple[jax.Array, ...]:
    dqs: list[jax.Array] = []
    sums = [jnp.zeros_like(x[:, :, :0], jnp.float32) for x in (k, v)]
    for band in bands:

        def strip(sums: Any, inputs: Any, band: Band = band) -> Any:
            first, these = inputs
            keys, values = band.of_keys(k, v)
            dq, dk, dv = tile_backward(these, keys, values, band.seen(first, pattern))
            return [sums[0] + dk, sums[1] + dv], dq

        passed = [total[:, :, : band.first_key] for total in sums]
        sums = band.of_keys(*(pad_positions(total, band.stop_key) for total in sums))
        sums, dq = _scan(strip, sums, band.strips(rows))
        if band.first_key:
            sums = [jnp.concatenate(pair, 2) for pair in zip(passed, sums, strict=True)]
        dqs.append(join_positions(dq))
    return jnp.concatenate(dqs, 2), *sums
