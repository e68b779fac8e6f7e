"""The model of long_sequence.py with its layers in a scan, which needs the second line too."""

import jax
import jax.numpy as jnp
import optax
from long_sequence import VOCAB, block, make_params, norm, optimizer, updated

import rematlab

BATCH = 8192


def loss_fn(params: dict, tokens: jax.Array) -> jax.Array:
    x = params["embedding"][tokens]
    x, _ = jax.lax.scan(lambda x, weights: (block(x, weights), None), x, params["blocks"])
    logits = norm(x) @ params["head"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.roll(tokens, -1)).mean()


def train_step(state: tuple, tokens: jax.Array) -> tuple[tuple, jax.Array]:
    loss, grads = jax.value_and_grad(rematlab.checkpoint(loss_fn))(state[0], tokens)
    return updated(state, grads), loss


def make_args(key: jax.Array, length: int) -> tuple[tuple, jax.Array]:
    params = make_params(key)
    params["blocks"] = jax.tree.map(lambda *layers: jnp.stack(layers), *params["blocks"])
    return (params, optimizer.init(params)), jax.random.randint(key, (length,), 0, VOCAB)


if __name__ == "__main__":
    step = rematlab.jit(train_step, budget="2GiB", donate_argnums=0)
    state, tokens = make_args(jax.random.key(0), BATCH)
    for _ in range(3):
        state, loss = step(state, tokens)
        print(f"loss {loss:.4f}")
