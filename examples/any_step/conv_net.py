"""A convolutional net in Linen on a large batch, with dropout, and BatchNorm in every block."""

from collections.abc import Callable

import flax.linen as nn
import jax
import optax

import rematlab

WIDTHS, IMAGE, CLASSES, BATCH = (32, 64, 128), 64, 100, 2048
optimizer = optax.sgd(0.1, momentum=0.9)


class Net(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for width in WIDTHS:
            features = nn.Conv(width, (3, 3), use_bias=False)(x)
            x = nn.relu(nn.BatchNorm(use_running_average=False)(features))
            x = nn.avg_pool(nn.Dropout(0.1, deterministic=False)(x), (2, 2), (2, 2))
        return nn.Dense(CLASSES)(x.mean((1, 2)))


def loss_fn(params: dict, stats: dict, batch: dict, key: jax.Array) -> tuple[jax.Array, dict]:
    variables = {"params": params, "batch_stats": stats}
    logits, new = Net().apply(variables, batch["images"], rngs=key, mutable="batch_stats")
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]).mean()
    return loss, new["batch_stats"]


def train_step(state: tuple, batch: dict, loss_fn: Callable = loss_fn) -> tuple[tuple, jax.Array]:
    params, stats, moments, key = state
    key, own_key = jax.random.split(key)
    (loss, stats), grads = jax.value_and_grad(loss_fn, has_aux=True)(params, stats, batch, own_key)
    updates, moments = optimizer.update(grads, moments)
    return (optax.apply_updates(params, updates), stats, moments, key), loss


def make_args(key: jax.Array, batch_size: int) -> tuple[tuple, dict]:
    images = jax.random.uniform(key, (batch_size, IMAGE, IMAGE, 3))
    batch = {"images": images, "labels": jax.random.randint(key, (batch_size,), 0, CLASSES)}
    variables = Net().init(key, images[:1])
    params = variables["params"]
    return (params, variables["batch_stats"], optimizer.init(params), key), batch


if __name__ == "__main__":
    step = rematlab.jit(train_step, budget="1GiB", donate_argnums=0)
    state, batch = make_args(jax.random.key(0), BATCH)
    for _ in range(3):
        state, loss = step(state, batch)
        print(f"loss {loss:.4f}")
