"""An expert's clipping.py: the clipped gradients are summed over microbatches."""

import clipping
import jax
import jax.numpy as jnp
import optax

PIECES = 16


def clipped_sums(params: list, batch: dict) -> tuple[jax.Array, list]:
    def add(totals: tuple, microbatch: dict) -> tuple[tuple, None]:
        return optax.tree.add(totals, clipping.clipped_sums(params, microbatch)), None

    microbatches = jax.tree.map(lambda x: x.reshape(PIECES, -1, *x.shape[1:]), batch)
    return jax.lax.scan(add, (jnp.zeros(()), optax.tree.zeros_like(params)), microbatches)[0]


def train_step(state: tuple, batch: dict) -> tuple[tuple, jax.Array]:
    return clipping.train_step(state, batch, clipped_sums)
