"""An expert's contrastive.py: gradient caching. Each tower runs in chunks, and again for those."""

import functools

import contrastive
import jax

PIECES = 16


def tower(weights: list, x: jax.Array) -> jax.Array:
    of_chunk = jax.checkpoint(lambda chunk: contrastive.tower(weights, chunk))
    return jax.lax.map(of_chunk, x.reshape(PIECES, -1, *x.shape[1:])).reshape(len(x), -1)


def train_step(state: tuple, batch: dict) -> tuple[tuple, jax.Array]:
    return contrastive.train_step(state, batch, functools.partial(contrastive.loss_fn, tower=tower))
