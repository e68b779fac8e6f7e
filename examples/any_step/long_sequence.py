"""A language model on one long sequence, with plain attention and whole logits."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

import rematlab

LAYERS, WIDTH, HEADS, VOCAB, BATCH = 4, 512, 8, 32_000, 8192
optimizer = optax.adam(1e-3)


def norm(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6)


def attention(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    scores = jnp.einsum("qhd,khd->hqk", q, k) / q.shape[-1] ** 0.5
    scores = jnp.where(jnp.tri(len(q), dtype=bool), scores, -jnp.inf)
    return jnp.einsum("hqk,khd->qhd", jax.nn.softmax(scores), v)


def block(x: jax.Array, weights: dict, attention: Callable = attention) -> jax.Array:
    q, k, v = ((norm(x) @ weights[name]).reshape(len(x), HEADS, -1) for name in "qkv")
    x += attention(q, k, v).reshape(x.shape) @ weights["out"]
    return x + jax.nn.gelu(norm(x) @ weights["up"]) @ weights["down"]


def loss_fn(params: dict, tokens: jax.Array) -> jax.Array:
    x = params["embedding"][tokens]
    for weights in params["blocks"]:
        x = block(x, weights)
    logits = norm(x) @ params["head"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.roll(tokens, -1)).mean()


def updated(state: tuple, grads: dict) -> tuple:
    params, moments = state
    updates, moments = optimizer.update(grads, moments)
    return optax.apply_updates(params, updates), moments


def train_step(state: tuple, tokens: jax.Array) -> tuple[tuple, jax.Array]:
    loss, grads = jax.value_and_grad(loss_fn)(state[0], tokens)
    return updated(state, grads), loss


def make_params(key: jax.Array) -> dict:
    keys = iter(jax.random.split(key, 6 * LAYERS + 2))

    def matrix(rows: int, columns: int) -> jax.Array:
        return 0.02 * jax.random.normal(next(keys), (rows, columns))

    blocks = [
        {name: matrix(WIDTH, WIDTH) for name in ("q", "k", "v", "out")}
        | {"up": matrix(WIDTH, 4 * WIDTH), "down": matrix(4 * WIDTH, WIDTH)}
        for _ in range(LAYERS)
    ]
    return {"embedding": matrix(VOCAB, WIDTH), "blocks": blocks, "head": matrix(WIDTH, VOCAB)}


def make_args(key: jax.Array, length: int) -> tuple[tuple, jax.Array]:
    params = make_params(key)
    return (params, optimizer.init(params)), jax.random.randint(key, (length,), 0, VOCAB)


if __name__ == "__main__":
    step = rematlab.jit(train_step, budget="2.1GiB", donate_argnums=0)
    state, tokens = make_args(jax.random.key(0), BATCH)
    for _ in range(3):
        state, loss = step(state, tokens)
        print(f"loss {loss:.4f}")
