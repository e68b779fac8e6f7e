"""Attention under a mask that is known only at run time, one square tile at a time.

A tile is skipped when no example allows any pair in it.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from rematlab.kernels.tiles import (
    MASKED,
    Pattern,
    Rows,
    Seen,
    join_positions,
    pad_positions,
    split_positions,
    tile_backward,
    tile_forward,
)

TILE = 128


def _tiled(arrays: Any, length: int) -> tuple[Any, jax.Array]:
    """Arrays in zero-padded blocks of positions, and the positions in each block."""
    size = min(TILE, -(-length // 2))
    padded = -(-length // size) * size
    blocks = jax.tree.map(lambda x: split_positions(pad_positions(x, padded), size), arrays)
    return blocks, jnp.arange(padded).reshape(-1, size)


def _allowed(mask_bqk: jax.Array, blind_bq: jax.Array, rows: jax.Array, keys: jax.Array) -> Any:
    """A tile of the mask, without a padded copy of the whole. Blind queries see every key."""
    _, row_count, key_count = mask_bqk.shape
    inside = (rows < row_count)[:, None] & (keys < key_count)[None]
    rows, keys = jnp.minimum(rows, row_count - 1), jnp.minimum(keys, key_count - 1)
    tile_bqk = mask_bqk[:, rows[:, None], keys[None]] | blind_bq[:, rows, None]
    return (tile_bqk & inside[None])[:, None]


def forward(
    rows: Rows, k: jax.Array, v: jax.Array, mask_bqk: jax.Array, pattern: Pattern
) -> tuple[jax.Array, jax.Array]:
    """The output and each row's log-sum-exp."""
    length, blind_bq = rows.q.shape[2], ~mask_bqk.any(-1)
    key_tiles = _tiled((k, v), k.shape[2])

    def row(inputs: Any) -> Any:
        these, indices = inputs

        def tile(so_far: Any, inputs: Any) -> Any:
            (keys, values), columns = inputs
            allowed = _allowed(mask_bqk, blind_bq, indices, columns)

            def merge() -> Any:
                out, lse = tile_forward(these, keys, values, Seen(allowed, columns, pattern))
                both = jnp.logaddexp(so_far[1], lse)
                return so_far[0] * jnp.exp(so_far[1] - both) + out * jnp.exp(lse - both), both

            return lax.cond(allowed.any(), merge, lambda: so_far), None

        zeros = jnp.zeros_like(these.q, jnp.float32, (*these.q.shape[:3], v.shape[3]))
        return lax.scan(tile, (zeros, zeros[..., :1] + MASKED), key_tiles)[0]

    out, lse = (join_positions(x)[:, :, :length] for x in lax.map(row, _tiled(rows, length)))
    return out.astype(v.dtype), lse


def backward(
    rows: Rows, k: jax.Array, v: jax.Array, mask_bqk: jax.Array, pattern: Pattern
) -> tuple[jax.Array, ...]:
    """The gradients of q, k and v."""
    blind_bq = ~mask_bqk.any(-1)
    key_tiles = _tiled((k, v), k.shape[2])

    def row(sums: Any, inputs: Any) -> Any:
        these, indices = inputs

        def tile(dq: jax.Array, inputs: Any) -> Any:
            ((keys, values), columns), (dk, dv) = inputs
            allowed = _allowed(mask_bqk, blind_bq, indices, columns)

            def add() -> Any:
                shares = tile_backward(these, keys, values, Seen(allowed, columns, pattern))
                return dq + shares[0], (dk + shares[1], dv + shares[2])

            return lax.cond(allowed.any(), add, lambda: (dq, (dk, dv)))

        dq, sums = lax.scan(tile, jnp.zeros_like(these.q, jnp.float32), (key_tiles, sums))
        return sums, dq

    zeros = tuple(jnp.zeros_like(x, jnp.float32) for x in key_tiles[0])
    sums, dq = lax.scan(row, zeros, _tiled(rows, rows.q.shape[2]))
    pairs = zip((dq, *sums), (rows.q, k, v), strict=True)
    return tuple(join_positions(tiles)[:, :, : x.shape[2]] for tiles, x in pairs)
