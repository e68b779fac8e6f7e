"""A physics-informed net for Poisson's equation, under a loss that is no plain sum."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

import rematlab

WIDTHS, BATCH = (3, 128, 128, 128, 128, 1), 131_072
optimizer = optax.adam(1e-3)


def solution(params: list, point: jax.Array) -> jax.Array:
    x = point
    for matrix, bias in params[:-1]:
        x = jnp.tanh(x @ matrix + bias)
    return (x @ params[-1][0])[0] * jnp.prod(point * (1 - point))


def residual(params: list, point: jax.Array) -> jax.Array:
    laplacian = jnp.trace(jax.hessian(solution, 1)(params, point))
    return laplacian + jnp.prod(jnp.sin(jnp.pi * point))


def loss_fn(params: list, points: jax.Array) -> jax.Array:
    residuals = jax.vmap(residual, (None, 0))(params, points)
    return jnp.log(jnp.mean(residuals**2))


def train_step(
    state: tuple, points: jax.Array, loss_fn: Callable = loss_fn
) -> tuple[tuple, jax.Array]:
    params, moments = state
    loss, grads = jax.value_and_grad(loss_fn)(params, points)
    updates, moments = optimizer.update(grads, moments)
    return (optax.apply_updates(params, updates), moments), loss


def make_args(key: jax.Array, count: int) -> tuple[tuple, jax.Array]:
    layers = zip(jax.random.split(key, len(WIDTHS)), WIDTHS, WIDTHS[1:], strict=False)
    params = [(jax.random.normal(k, (m, n)) / m**0.5, jnp.zeros(n)) for k, m, n in layers]
    return (params, optimizer.init(params)), jax.random.uniform(key, (count, WIDTHS[0]))


if __name__ == "__main__":
    step = rematlab.jit(train_step, budget="500MiB", donate_argnums=0)
    state, points = make_args(jax.random.key(0), BATCH)
    for _ in range(3):
        state, loss = step(state, points)
        print(f"loss {loss:.4f}")
