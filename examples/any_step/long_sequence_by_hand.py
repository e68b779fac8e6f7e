"""An expert's long_sequence.py: attention by blocks of queries, and the loss in chunks."""

import jax
import jax.numpy as jnp
import optax
from long_sequence import block, norm, updated

PIECES = 16


def attention(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    @jax.checkpoint
    def some_queries(piece: tuple[jax.Array, jax.Array]) -> jax.Array:
        queries, positions = piece
        scores = jnp.einsum("qhd,khd->hqk", queries, k) / q.shape[-1] ** 0.5
        scores = jnp.where(positions[:, None] >= jnp.arange(len(k)), scores, -jnp.inf)
        return jnp.einsum("hqk,khd->qhd", jax.nn.softmax(scores), v)

    pieces = q.reshape(PIECES, -1, *q.shape[1:]), jnp.arange(len(q)).reshape(PIECES, -1)
    return jax.lax.map(some_queries, pieces).reshape(q.shape)


def chunked_loss(head: jax.Array, x: jax.Array, tokens: jax.Array) -> jax.Array:
    @jax.checkpoint
    def of_chunk(chunk: tuple[jax.Array, jax.Array]) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(chunk[0] @ head, chunk[1]).mean()

    chunks = norm(x).reshape(PIECES, -1, x.shape[-1]), jnp.roll(tokens, -1).reshape(PIECES, -1)
    return jax.lax.map(of_chunk, chunks).mean()


def loss_fn(params: dict, tokens: jax.Array) -> jax.Array:
    x = params["embedding"][tokens]
    for weights in params["blocks"]:
        x = block(x, weights, attention)
    return chunked_loss(params["head"], x, tokens)


def train_step(state: tuple, tokens: jax.Array) -> tuple[tuple, jax.Array]:
    loss, grads = jax.value_and_grad(loss_fn)(state[0], tokens)
    return updated(state, grads), loss
