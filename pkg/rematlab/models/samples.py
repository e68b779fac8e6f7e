"""Random batches for a transformer, in the shapes of its task."""

from typing import Any

import jax
import jax.numpy as jnp

from rematlab.spec.model import ModelSpec
from rematlab.workload import Tree

# The sample for `mask: given` packs this many documents into each sequence.
DOCUMENTS = 4
MASKED_SHARE = 0.15


def sample_batch(spec: ModelSpec, seq_len: int, dtype: Any, key: jax.Array, size: int) -> Tree:
    """Inputs, `targets`, and the `weights` of their losses."""
    keys, shape = jax.random.split(key, 4), (size, seq_len)
    batch = {"weights": jnp.ones(shape, jnp.float32)}
    if spec.task == "regression":
        batch["inputs"] = jax.random.normal(keys[0], (*shape, spec.width), dtype)
        batch["targets"] = jax.random.normal(keys[1], (*shape, spec.width), dtype)
    elif spec.task == "classification":
        assert spec.image_size and spec.classes
        pixels = (size, spec.image_size, spec.image_size, spec.channels)
        batch["images"] = jax.random.normal(keys[0], pixels, dtype)
        batch["targets"] = jax.random.randint(keys[1], (size,), 0, spec.classes)
        batch["weights"] = jnp.ones(size, jnp.float32)
    else:
        assert spec.vocab
        batch["tokens"], batch["targets"] = jax.random.randint(keys[0], (2, *shape), 0, spec.vocab)
    if spec.has_encoder:
        batch["source"] = jax.random.randint(
            keys[1], shape, 0, spec.source_vocab or spec.vocab or 1
        )
        batch["source_mask"] = jnp.ones(shape, bool)
    if spec.task == "masked_lm":
        masked_bs = jax.random.bernoulli(keys[3], MASKED_SHARE, shape).at[:, 0].set(True)
        batch["weights"] = masked_bs.astype(jnp.float32)
    if spec.mask == "given":
        ids_bs = jnp.sort(jax.random.randint(keys[2], shape, 0, DOCUMENTS))
        same_bqk = ids_bs[:, :, None] == ids_bs[:, None]
        batch["mask"] = same_bqk if spec.task == "masked_lm" else jnp.tril(same_bqk)
    return batch
