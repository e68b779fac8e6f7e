"""An expert's conv_net.py: one pass over the chunks for each block's statistics, then the loss.

Plain microbatches would normalize each by its own statistics. This keeps those of the whole batch,
but it draws other dropout masks.
"""

from collections.abc import Callable

import conv_net
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

PIECES = 16


def features_of(params: dict, x: jax.Array, block: int) -> jax.Array:
    convolution = nn.Conv(conv_net.WIDTHS[block], (3, 3), use_bias=False)
    return convolution.apply({"params": params[f"Conv_{block}"]}, x)


def blocks(params: dict, x: jax.Array, moments: list, key: jax.Array) -> jax.Array:
    """Runs as many blocks as there are statistics for."""
    for block, (mean, variance) in enumerate(moments):
        norm = params[f"BatchNorm_{block}"]
        x = (features_of(params, x, block) - mean) * jax.lax.rsqrt(variance + 1e-5)
        x = nn.relu(x * norm["scale"] + norm["bias"])
        is_kept = jax.random.bernoulli(jax.random.fold_in(key, block), 0.9, x.shape)
        x = nn.avg_pool(jnp.where(is_kept, x / 0.9, 0), (2, 2), (2, 2))
    return x


def loss_fn(params: dict, stats: dict, batch: dict, key: jax.Array) -> tuple[jax.Array, dict]:
    chunks = jax.tree.map(lambda x: x.reshape(PIECES, -1, *x.shape[1:]), batch)
    chunks["key"] = jax.random.split(key, PIECES)
    moments: list = []

    def mean_over_chunks(function: Callable) -> jax.Array:
        return jax.lax.map(jax.checkpoint(function), chunks).mean(0)

    def powers(chunk: dict) -> jax.Array:
        x = features_of(
            params, blocks(params, chunk["images"], moments, chunk["key"]), len(moments)
        )
        return jnp.stack([x.mean((0, 1, 2)), (x**2).mean((0, 1, 2))])

    def loss(chunk: dict) -> jax.Array:
        x = blocks(params, chunk["images"], moments, chunk["key"]).mean((1, 2))
        logits = x @ params["Dense_0"]["kernel"] + params["Dense_0"]["bias"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, chunk["labels"]).mean()

    for _ in conv_net.WIDTHS:
        mean, square = mean_over_chunks(lambda chunk: powers(chunk))
        moments.append((mean, square - mean**2))
    seen = {f"BatchNorm_{n}": {"mean": one[0], "var": one[1]} for n, one in enumerate(moments)}
    return mean_over_chunks(loss), optax.incremental_update(seen, stats, 0.01)


def train_step(state: tuple, batch: dict) -> tuple[tuple, jax.Array]:
    return conv_net.train_step(state, batch, loss_fn)
