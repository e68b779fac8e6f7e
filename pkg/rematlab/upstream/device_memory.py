"""What differs between versions of JAX in a device's memory and its host's.

Checked on JAX 0.10.2, 0.11.2, 0.12.1 and 0.12.2, without a GPU.
"""

import jax
import numpy as np


def card_bytes(gpu: jax.Device) -> int | None:
    """All of a GPU's memory, despite the attribute's name. None where JAX does not tell."""
    return getattr(gpu, "device_memory_bytes_limit", None)


def in_memory_of(sharding: jax.sharding.Sharding, array: jax.Array) -> jax.Array:
    """The array in the kind of memory that a sharding names. One that is there is not copied."""
    if array.sharding.memory_kind == sharding.memory_kind:
        return array
    # JAX 0.12's CPU backend cannot copy what a step left in pinned memory, but NumPy can read it.
    through_numpy = jax.default_backend() == "cpu" and array.is_fully_addressable
    return jax.device_put(np.array(array) if through_numpy else array, sharding)
