"""The data and the loss that these examples share. Editing this file reruns all their cells."""

from collections.abc import Callable

import jax
import optax

# Bytes and the end token need 257 ids. A multiple of 64 splits evenly over devices.
VOCAB, WIDTH, LAYERS = 320, 64, 4
Batch = dict[str, jax.Array]


def sampler(seq_len: int) -> Callable[[jax.Array, int], Batch]:
    def sample_batch(key: jax.Array, batch_size: int) -> Batch:
        ids = jax.random.randint(key, (batch_size, seq_len + 1), 0, VOCAB)
        return {"tokens": ids[:, :-1], "targets": ids[:, 1:]}

    return sample_batch


def loss(logits: jax.Array, batch: Batch) -> tuple[jax.Array, int]:
    """The sum of the losses, and what to divide it by."""
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])
    return losses.sum(), losses.size
