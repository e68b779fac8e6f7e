"""Differentially private training, which clips the gradient of each example."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

import rematlab

WIDTHS, BATCH = (784, 1024, 512, 10), 1024
MAX_NORM, NOISE = 1.0, 1.1
optimizer = optax.sgd(0.1)


def loss_fn(params: list, image: jax.Array, label: jax.Array) -> jax.Array:
    for matrix in params[:-1]:
        image = jax.nn.relu(image @ matrix)
    return optax.softmax_cross_entropy_with_integer_labels(image @ params[-1], label)


def clipped_sums(params: list, batch: dict) -> tuple[jax.Array, list]:
    each = jax.vmap(jax.value_and_grad(loss_fn), (None, 0, 0))
    losses, grads = each(params, batch["images"], batch["labels"])
    factors = jnp.minimum(1, MAX_NORM / jax.vmap(optax.tree.norm)(grads))
    return losses.sum(), [jnp.tensordot(factors, grad, 1) for grad in grads]


def train_step(
    state: tuple, batch: dict, clipped_sums: Callable = clipped_sums
) -> tuple[tuple, jax.Array]:
    params, moments, key = state
    key, own_key = jax.random.split(key)
    (loss, sums), count = clipped_sums(params, batch), len(batch["labels"])
    noise = optax.tree.random_like(own_key, sums)
    grads = jax.tree.map(lambda sum_, n: (sum_ + NOISE * MAX_NORM * n) / count, sums, noise)
    updates, moments = optimizer.update(grads, moments)
    return (optax.apply_updates(params, updates), moments, key), loss / count


def make_args(key: jax.Array, batch_size: int) -> tuple[tuple, dict]:
    layers = zip(jax.random.split(key, len(WIDTHS)), WIDTHS, WIDTHS[1:], strict=False)
    params = [jax.random.normal(k, (m, n)) / m**0.5 for k, m, n in layers]
    images = jax.random.uniform(key, (batch_size, WIDTHS[0]))
    batch = {"images": images, "labels": jax.random.randint(key, (batch_size,), 0, WIDTHS[-1])}
    return (params, optimizer.init(params), key), batch


if __name__ == "__main__":
    step = rematlab.jit(train_step, budget="500MiB", donate_argnums=0)
    state, batch = make_args(jax.random.key(0), BATCH)
    for _ in range(3):
        state, loss = step(state, batch)
        print(f"loss {loss:.4f}")
