"""Two towers under a contrastive loss, in which every pair of a batch meets every other."""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

import rematlab

PATCHES, WIDTHS, BATCH = 32, (64, 512, 512, 512, 128), 4096
optimizer = optax.adam(1e-3)


def tower(weights: list, x: jax.Array) -> jax.Array:
    for matrix in weights[:-1]:
        x = jax.nn.gelu(x @ matrix)
    x = x.mean(1) @ weights[-1]
    return x / jnp.linalg.norm(x, axis=-1, keepdims=True)


def loss_fn(params: dict, batch: dict, tower: Callable = tower) -> jax.Array:
    images, texts = (tower(params[name], batch[name]) for name in ("images", "texts"))
    similarity = 10 * images @ texts.T
    return -sum(jnp.diag(jax.nn.log_softmax(similarity, axis)).mean() for axis in (0, 1)) / 2


def train_step(state: tuple, batch: dict, loss_fn: Callable = loss_fn) -> tuple[tuple, jax.Array]:
    params, moments = state
    loss, grads = jax.value_and_grad(loss_fn)(params, batch)
    updates, moments = optimizer.update(grads, moments)
    return (optax.apply_updates(params, updates), moments), loss


def make_args(key: jax.Array, batch_size: int) -> tuple[tuple, dict]:
    keys, params, batch = iter(jax.random.split(key, 2 * len(WIDTHS))), {}, {}
    for name in ("images", "texts"):
        shapes = itertools.pairwise(WIDTHS)
        params[name] = [jax.random.normal(next(keys), shape) / shape[0] ** 0.5 for shape in shapes]
        batch[name] = jax.random.normal(next(keys), (batch_size, PATCHES, WIDTHS[0]))
    return (params, optimizer.init(params)), batch


if __name__ == "__main__":
    step = rematlab.jit(train_step, budget="600MiB", donate_argnums=0)
    state, batch = make_args(jax.random.key(0), BATCH)
    for _ in range(3):
        state, loss = step(state, batch)
        print(f"loss {loss:.4f}")
