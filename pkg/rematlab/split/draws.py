"""Computes a piece of an `iota`, or of random bits, from the positions of its elements."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry2x32_p

_Wide = tuple[jax.Array, jax.Array]
"""The high and the low half of 64-bit numbers, which JAX does not have by default."""


def along(vector: jax.Array, axis: int, rank: int) -> jax.Array:
    """A vector as an array that broadcasts along all other axes."""
    return lax.expand_dims(vector, [other for other in range(rank) if other != axis])


def _plus(first: _Wide, second: _Wide) -> _Wide:
    low = first[1] + second[1]
    return first[0] + second[0] + (low < first[1]).astype(jnp.uint32), low


def _times(x: jax.Array, factor: int) -> _Wide:
    """The product, from those of 16-bit digits, none of which overflows."""
    total = x * np.uint32(factor >> 32), jnp.zeros_like(x)
    for place, digit in enumerate((x & 0xFFFF, x >> 16)):
        for other in range(2):
            product, shift = digit * np.uint32(factor >> 16 * other & 0xFFFF), 16 * (place + other)
            high = product >> 32 - shift if shift else jnp.zeros_like(x)
            total = _plus(total, (high, product << shift if shift < 32 else jnp.zeros_like(x)))
    return total


def random_bits(
    keys: jax.Array, width: int, shape: Sequence[int], positions: Sequence[jax.Array]
) -> jax.Array:
    """Some elements of what Threefry keys draw. Each is a hash of its index in the whole draw.

    Args:
        width: The bits of one element.
        shape: Of the whole draw of one key.
        positions: For each axis of that, those that are wanted.
    """
    rank = keys.ndim + len(shape)
    data = jax.random.key_data(keys)
    data = lax.expand_dims(data, range(keys.ndim, rank)) if keys.ndim else data
    first, second = data[..., 0], data[..., 1]
    high = low = jnp.zeros_like(first)
    for axis, own in enumerate(positions):
        index = along(own.astype(jnp.uint32), keys.ndim + axis, rank)
        stride = math.prod(shape[axis + 1 :])
        if math.prod(shape) < 2**32:
            low += index * np.uint32(stride)
        else:
            high, low = _plus((high, low), _times(index, stride))
    high, low = jnp.broadcast_arrays(high, low)
    if keys.ndim:
        first, second, _ = jnp.broadcast_arrays(first, second, low)
    upper, lower = threefry2x32_p.bind(first, second, high, low)
    if width == 64:
        return upper.astype(jnp.uint64) << 32 | lower.astype(jnp.uint64)
    return (upper ^ lower).astype(f"uint{width}")
