"""An expert's laplacian.py: the points in chunks, each under a checkpoint."""

import jax
import jax.numpy as jnp
import laplacian

PIECES = 16


def loss_fn(params: list, points: jax.Array) -> jax.Array:
    of_chunk = jax.checkpoint(jax.vmap(lambda point: laplacian.residual(params, point)))
    residuals = jax.lax.map(of_chunk, points.reshape(PIECES, -1, points.shape[-1]))
    return jnp.log(jnp.mean(residuals**2))


def train_step(state: tuple, points: jax.Array) -> tuple[tuple, jax.Array]:
    return laplacian.train_step(state, points, loss_fn)
