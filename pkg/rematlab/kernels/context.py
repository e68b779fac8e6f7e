"""Attention on sequences that are split among devices, after Jacobs et al., "Ulysses", 2023.

An all-to-all gives each device all positions of a few heads, and another takes the results back.
So every device has the same causal work, and any kernel, mask and window runs as it does on one.
Arrays are `[batch, positions, heads, head_dim]`.
"""

import math
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp

from rematlab.axes import devices_along
from rematlab.kernels.per_device import Shares
from rematlab.spec.errors import Unsupported
from rematlab.spec.layout import CONTEXT
from rematlab.workload import Tree

Attend = Callable[[jax.Array, jax.Array, jax.Array, jax.Array | None, jax.Array | None], jax.Array]
"""Takes queries, keys, values, the bits that seed the dropout, and each head's sink."""


def context_devices() -> int:
    """Among how many devices each sequence is split."""
    return devices_along(CONTEXT, "length")


def split_by_position(batch: Tree) -> Tree:
    """A batch whose `[batch, positions, ...]` leaves are split as the stream is, but its mask."""
    if context_devices() == 1:
        return batch

    def split(x: jax.Array) -> jax.Array:
        return nn.with_logical_constraint(x, ("batch", "length")) if x.ndim > 1 else x

    return {key: x if key in ("mask", "images") else split(x) for key, x in batch.items()}


def check_positions(length: int) -> None:
    """Refuse a sequence that does not divide among its devices."""
    if length % context_devices():
        raise Unsupported(
            f"context_parallel: {context_devices()} does not divide the {length} positions. "
            "Use a divisor of them"
        )


def _resized(x: jax.Array, axis: int, groups: int, size: int) -> jax.Array:
    """So many heads in each tensor-parallel device's group: cut short, or padded with zeros."""
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    widths = [(0, 0, 0)] * (x.ndim + 1)
    widths[axis + 1] = (0, size - x.shape[axis] // groups, 0)
    if widths[axis + 1] == (0, 0, 0):
        return x
    padded = jax.lax.pad(x.reshape(*before, groups, -1, *after), jnp.zeros((), x.dtype), widths)
    return padded.reshape(*before, -1, *after)


def on_whole_sequences(
    attend: Attend,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    bits: jax.Array | None,
    sinks_h: jax.Array | None,
) -> jax.Array:
    """`attend`, with each sequence whole on a device. Heads that do not divide are padded."""
    devices, shares = context_devices(), Shares.of(q)
    if devices == 1:
        return attend(q, k, v, bits, sinks_h)
    groups = math.prod(shares.mesh.shape[axis] for axis in shares.heads)
    own = q.shape[2] // groups
    padded = own + -own % devices
    by_position = jax.P(shares.batch or None, CONTEXT, shares.heads or None)
    by_head = jax.P(shares.batch or None, None, (*shares.heads, CONTEXT))

    def to_heads(x: jax.Array, heads: int) -> jax.Array:
        x = x if heads == x.shape[2] else jnp.repeat(x, heads // x.shape[2], axis=2)
        x = x if own == padded else _resized(x, 2, groups, padded)
        return shares.mapped(lambda x: _swapped(x, 2, 1), by_position, by_head)(x)

    key_heads = math.lcm(k.shape[2], groups * devices) if own == padded else q.shape[2]
    q, k, v = to_heads(q, q.shape[2]), to_heads(k, key_heads), to_heads(v, key_heads)
    bits = None if bits is None else _resized(bits, 1, groups, padded)
    sinks_h = None if sinks_h is None else _resized(sinks_h, 0, groups, padded)
    with nn.logical_axis_rules((("batch", shares.batch), ("heads", by_head[2]))):
        out = attend(q, k, v, bits, sinks_h)
    out = shares.mapped(lambda x: _swapped(x, 1, 2), by_head, by_position)(out)
    return _resized(out, 2, groups, own)


def _swapped(x: jax.Array, to_split: int, to_join: int) -> jax.Array:
    return jax.lax.all_to_all(x, CONTEXT, to_split, to_join, tiled=True)
