"""An expert's all_pairs.py: the kernel by blocks of rows."""

import all_pairs
import jax

PIECES = 32


def shifted(queries: jax.Array, points: jax.Array) -> jax.Array:
    blocks = queries.reshape(PIECES, -1, queries.shape[-1])
    return jax.lax.map(lambda block: all_pairs.shifted(block, points), blocks).reshape(
        queries.shape
    )


def train_step(modes: jax.Array, points: jax.Array) -> tuple[jax.Array, jax.Array]:
    return all_pairs.train_step(modes, points, shifted)
