"""A step of mean shift, with a kernel between all pairs of points. It has no gradient."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

import rematlab

DIMENSIONS, BATCH = 64, 32_768


def shifted(queries: jax.Array, points: jax.Array) -> jax.Array:
    distances = (queries**2).sum(1)[:, None] + (points**2).sum(1) - 2 * queries @ points.T
    kernel = jnp.exp(-distances / DIMENSIONS)
    return kernel @ points / kernel.sum(1, keepdims=True)


def train_step(
    modes: jax.Array, points: jax.Array, shifted: Callable = shifted
) -> tuple[jax.Array, jax.Array]:
    new = shifted(modes, points)
    return new, jnp.abs(new - modes).mean()


def make_args(key: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    points = jax.random.normal(key, (count, DIMENSIONS))
    return points.copy(), points


if __name__ == "__main__":
    step = rematlab.jit(train_step, budget="300MiB", donate_argnums=0)
    modes, points = make_args(jax.random.key(0), BATCH)
    for _ in range(3):
        modes, moved = step(modes, points)
        print(f"moved {moved:.4f}")
