"""An expert's graph_net.py: the edges in chunks, each under a checkpoint."""

import functools

import graph_net
import jax
import jax.numpy as jnp

PIECES = 16


def received(weights: dict, x: jax.Array, senders: jax.Array, receivers: jax.Array) -> jax.Array:
    @jax.checkpoint
    def add(total: jax.Array, edges: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        return total + graph_net.received(weights, x, *edges), None

    chunks = senders.reshape(PIECES, -1), receivers.reshape(PIECES, -1)
    return jax.lax.scan(add, jnp.zeros_like(x), chunks)[0]


def train_step(state: tuple, graph: dict) -> tuple[tuple, jax.Array]:
    return graph_net.train_step(
        state, graph, functools.partial(graph_net.loss_fn, received=received)
    )
