"""Keeps each device's share of a data-parallel sum apart, so that devices add up only once.

A sum over a sharded axis makes the compiler put an all-reduce right behind it, which in a loop
would run in every trip. So such a partial sum gets one more leading axis, with a row for each shard
of the batch. That axis is summed after the loop.

In a `shard_map`, JAX writes the all-reduce itself. It is left out of the loop, and the sum varies
between the devices until then.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from rematlab.ir.axis_rules import AxisMap, Combine
from rematlab.ir.dimensions import MeshAxes, parts
from rematlab.split.draws import along
from rematlab.split.graph import ALL_REDUCE, Node, Tensor
from rematlab.split.pieces import on_mesh_of, reshaped
from rematlab.split.shards import Shards
from rematlab.split.ways import maps_of


def is_apart(x: jax.Array, tensor: Tensor) -> bool:
    """Whether an array holds the devices' shares of a tensor."""
    return tensor.is_plain and jnp.ndim(x) > len(tensor.shape)


def _unreduced(x: jax.Array, tensor: Tensor) -> frozenset[str]:
    """The axes of a `shard_map` over which an array has yet to be summed, to give a tensor."""
    if not tensor.is_plain:
        return frozenset()
    return jax.typeof(x).manual_axis_type.varying - tensor.aval.manual_axis_type.varying


def as_unreduced(x: jax.Array, tensor: Tensor, axes: frozenset[str]) -> jax.Array:
    """The array as shares along some axes of a `shard_map`. The first device gets what is whole."""
    x = together(x, tensor) if _unreduced(x, tensor) - axes else x
    for axis in sorted(axes - jax.typeof(x).manual_axis_type.varying):
        x = jnp.where(lax.axis_index(axis) == 0, x, jnp.zeros_like(x))
    return x


def together(x: jax.Array, tensor: Tensor) -> jax.Array:
    """The array with the devices' shares added up."""
    if axes := _unreduced(x, tensor):
        x = lax.psum(x, tuple(sorted(axes)))
    if not is_apart(x, tensor):
        return x
    with on_mesh_of(x):
        return lax.reduce_sum(x, (0,))


class LocalSums:
    """The sums over the mesh axes that divide the batch."""

    def __init__(self, data_axes: MeshAxes, shards: Shards) -> None:
        self._axes, self._shards, self._count = data_axes, shards, parts(data_axes)

    def suits(self, tensor: Tensor) -> bool:
        """Whether each device has all of it. The shares of a sharded one would take more memory."""
        return self._count > 1 and self._axes.isdisjoint(self._shards.of(tensor))

    def apart(self, x: jax.Array, tensor: Tensor) -> jax.Array:
        """The array as shares, of which the first device has all if it was none yet."""
        if is_apart(x, tensor):
            return x
        with on_mesh_of(x):
            mesh = jax.typeof(x).sharding.mesh
            names = {axis.name for axis in self._axes}
            named = tuple(name for name in mesh.explicit_axes if name in names)
            spec = jax.P(named) if named else None
            shard = lax.broadcasted_iota(jnp.int32, (self._count,), 0, out_sharding=spec)
            return jnp.where(along(shard == 0, 0, jnp.ndim(x) + 1), x, jnp.zeros_like(x))

    def _summed_axis(self, node: Node, operands: Sequence[jax.Array]) -> AxisMap | None:
        """The sharded axis that a node sums over."""
        for one in maps_of(node):
            if one.combine not in (Combine.SUM, Combine.IN_TURN):
                continue
            for x, tensor, axis in zip(operands, node.operands, one.operands, strict=True):
                is_sharded = axis is not None and self._shards.of_axis(tensor, axis) == self._axes
                if is_sharded and x.shape[axis] % self._count == 0:
                    return one
        return None

    def run(
        self,
        node: Node,
        operation: Callable[..., Sequence[jax.Array]],
        operands: Sequence[jax.Array],
        is_sum: Sequence[bool],
        *,
        combines: bool,
    ) -> Sequence[jax.Array]:
        """Run a node that gives partial sums, on each device's share where that suits them.

        Args:
            is_sum: At which places it takes or gives as partial sums.
            combines: Whether it sums over pieces. Otherwise it is linear in those operands.
        """
        if node.name == ALL_REDUCE:
            return operands
        tensors, suits = node.operands, all(map(self.suits, node.results))
        unreduced = frozenset().union(*map(_unreduced, operands, tensors))
        if unreduced and all(is_sum) and not combines and node.name != "pvary":
            pairs = zip(operands, tensors, strict=True)
            return operation(*(as_unreduced(x, one, unreduced) for x, one in pairs))
        whole = (together(x, one) for x, one in zip(operands, tensors, strict=True))
        axes: Sequence[int | None] = [None] * len(tensors)
        if combines and suits and not any(map(is_apart, operands[1:], tensors[1:])):
            summed = self._summed_axis(node, operands)
            if not summed or (is_apart(operands[0], tensors[0]) and summed.operands[0] is not None):
                return operation(*whole)
            axes = summed.operands
        elif combines or not (suits and any(map(is_apart, operands, tensors))):
            return operation(*whole)
        mapped, in_axes = list(operands), list(axes)
        for place, (x, axis) in enumerate(zip(operands, axes, strict=True)):
            if axis is not None:
                with on_mesh_of(x):
                    mapped[place] = reshaped(
                        x, axis, 1, (self._count, x.shape[axis] // self._count)
                    )
            elif is_sum[place] and (not combines or node.traits.accumulates):
                mapped[place], in_axes[place] = self.apart(x, tensors[place]), 0
            else:
                mapped[place] = together(x, tensors[place])
        with on_mesh_of(mapped[0]):
            return jax.vmap(operation, tuple(in_axes))(*mapped)
