"""An expert's long_scanned.py: long_sequence_by_hand.py, with a checkpoint on each layer."""

import jax
from long_sequence import block, updated
from long_sequence_by_hand import attention, chunked_loss


def loss_fn(params: dict, tokens: jax.Array) -> jax.Array:
    layer = jax.checkpoint(lambda x, w: (block(x, w, attention), None), prevent_cse=False)
    x, _ = jax.lax.scan(layer, params["embedding"][tokens], params["blocks"])
    return chunked_loss(params["head"], x, tokens)


def train_step(state: tuple, tokens: jax.Array) -> tuple[tuple, jax.Array]:
    loss, grads = jax.value_and_grad(loss_fn)(state[0], tokens)
    return updated(state, grads), loss
