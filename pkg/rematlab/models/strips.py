"""Attention under a causal mask or none, one strip of queries at a time.

A strip meets all its keys at once, so softmax needs no running correction. Strips are grouped in
bands; a causal band stops at its last key, which skips the masked blocks with static shapes. There
are few bands, so compile time is bounded and memory grows linearly with the length.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from rematlab.models.tiles import (
    Rows,
    join_positions,
    pad_positions,
    split_positions,
    tile_backward,
    tile_forward,
)

STRIP = 128
MAX_BANDS = 8


class Band(NamedTuple):
    """Queries `start:stop`, in strips of `rows`, which see the first `keys` keys."""

    start: int
    stop: int
    rows: int
    keys: int

    def strips(self, x: jax.Array) -> jax.Array:
        return split_positions(x[:, :, self.start : self.stop], self.rows)

    def allowed(self, first_query: Any, causal: bool) -> jax.Array | None:
        if not causal:
            return None
        return (first_query + jnp.arange(self.rows))[:, None] >= jnp.arange(self.keys)[None]

    @property
    def firsts(self) -> jax.Array:
        return jnp.arange(self.start, self.stop, self.rows)


def _bands(length: int, causal: bool) -> Iterator[Band]:
    rows = min(STRIP, -(-length // 2))
    whole = length // rows
    per_band = -(-whole // MAX_BANDS) if causal else whole
    for first in range(0, whole, per_band):
        stop = min(first + per_band, whole) * rows
        yield Band(first * rows, stop, rows, stop if causal else length)
    if length % rows:
        yield Band(whole * rows, length, length % rows, length)


def _scan(body: Any, carry: Any, strips: Any) -> Any:
    if len(jax.tree.leaves(strips)[0]) > 1:
        return lax.scan(body, carry, strips)
    carry, out = body(carry, jax.tree.map(lambda x: x[0], strips))
    return carry, jax.tree.map(lambda x: x[None], out)


def forward(q: jax.Array, k: jax.Array, v: jax.Array, causal: bool) -> tuple[jax.Array, jax.Array]:
    """The output and each row's log-sum-exp."""
    outs: list[jax.Array] = []
    lses = []
    for band in _bands(q.shape[2], causal):

        def strip(_: None, inputs: Any, band: Band = band) -> Any:
            first, queries = inputs
            keys, values = k[:, :, : band.keys], v[:, :, : band.keys]
            out, lse = tile_forward(queries, keys, values, band.allowed(first, causal))
            return None, (out.astype(q.dtype), lse)

        _, (out, lse) = _scan(strip, None, (band.firsts, band.strips(q)))
        outs.append(join_positions(out))
        lses.append(join_positions(lse))
    return jnp.concatenate(outs, 2), jnp.concatenate(lses, 2)


def backward(
    rows: Rows, k: jax.Array, v: jax.Array, causal: bool
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The gradients of q, k and v."""
    dqs: list[jax.Array] = []
    sums = (jnp.zeros_like(k[:, :, :0], jnp.float32),) * 2
    for band in _bands(k.shape[2], causal):

        def strip(sums: Any, inputs: Any, band: Band = band) -> Any:
            first, these = inputs
            keys, values = k[:, :, : band.keys], v[:, :, : band.keys]
            dq, dk, dv = tile_backward(these, keys, values, band.allowed(first, causal))
            return (sums[0] + dk, sums[1] + dv), dq

        sums, dq = _scan(
            strip,
            tuple(pad_positions(total, band.keys) for total in sums),
            (band.firsts, jax.tree.map(band.strips, rows)),
        )
        dqs.append(join_positions(dq))
    return jnp.concatenate(dqs, 2), sums[0], sums[1]
