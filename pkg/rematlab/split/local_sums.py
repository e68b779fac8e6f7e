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


def has_shares(x: jax.Array, tensor: Tensor) -> bool:
    """Whether an array holds the devices' shares of a tensor."""
    return tensor.can_be_cut and jnp.ndim(x) > len(tensor.shape)


def _unreduced(x: jax.Array, tensor: Tensor) -> frozenset[str]:
    """The axes of a `shard_map` over which an array has yet to be summed, to give a tensor."""
    if not tensor.can_be_cut:
        return frozenset()
    return jax.typeof(x).manual_axis_type.varying - tensor.aval.manual_axis_type.varying


def as_unreduced(x: jax.Array, tensor: Tensor, axes: frozenset[str]) -> jax.Array:
    """The array as shares along some axes of a `shard_map`. The first device gets what is whole."""
    x = added_up(x, tensor) if _unreduced(x, tensor) - axes else x
    for axis in sorted(axes - jax.typeof(x).manual_axis_type.varying):
        x = jnp.where(lax.axis_index(axis) == 0, x, jnp.zeros_like(x))
    return x


def added_up(x: jax.Array, tensor: Tensor) -> jax.Array:
    """The array with the devices' shares added up."""
    if axes := _unreduced(x, tensor):
        x = lax.psum(x, tuple(sorted(axes)))
    if not has_shares(x, tensor):
        return x
    with on_mesh_of(x):
        return lax.reduce_sum(x, (0,))


class LocalSums:
    """The sums over the mesh axes that divide the batch."""

    def __init__(self, data_axes: MeshAxes, shards: Shards) -> None:
        self._axes, self._shards, self._count = data_axes, shards, parts(data_axes)
        self._names = shards.explicit_names(data_axes)

    def is_replicated(self, tensor: Tensor) -> bool:
        """Whether each device has all of it. The shares of a sharded one would take more memory."""
        if self._count == 1 or not tensor.can_be_cut or tensor.aval.sharding.spec.unreduced:
            return False
        return self._axes.isdisjoint(self._shards.of(tensor))

    def as_shares(self, x: jax.Array, tensor: Tensor) -> jax.Array:
        """The array as shares, of which the first device has all if it was none yet."""
        with on_mesh_of(x):
            if has_shares(x, tensor):
                return self._by_device(x, 0)
            shard = self._by_device(lax.iota(jnp.int32, self._count), 0)
            return jnp.where(along(shard == 0, 0, jnp.ndim(x) + 1), x, jnp.zeros_like(x))

    def _by_device(self, x: jax.Array, axis: int) -> jax.Array:
        """The array with a type that says that each device has one row of this axis."""
        if not set(jax.sharding.get_abstract_mesh().explicit_axes).intersection(self._names):
            return x
        spec = list(jax.typeof(x).sharding.spec)
        return jax.reshard(x, jax.P(*spec[:axis], self._names, *spec[axis + 1 :]))

    def _is_divided_elsewhere(self, tensor: Tensor, axis: int | None) -> bool:
        """Whether the devices hold different parts of another axis than this."""
        others = (one for one in range(len(tensor.shape)) if one != axis)
        return any(self._axes & self._shards.of_axis(tensor, one) for one in others)

    def _summed_axis(self, node: Node, operands: Sequence[jax.Array]) -> AxisMap | None:
        """The sharded axis that a node sums over."""
        for one in maps_of(node):
            if one.combine not in (Combine.SUM, Combine.IN_TURN):
                continue
            for x, tensor, axis in zip(operands, node.operands, one.operands, strict=True):
                if axis is None or self._shards.of_axis(tensor, axis) != self._axes:
                    continue
                if x.shape[axis] % self._count == 0:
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
        tensors, suits = node.operands, all(map(self.is_replicated, node.results))
        unreduced = frozenset().union(*map(_unreduced, operands, tensors))
        if unreduced and all(is_sum) and not combines and node.name != "pvary":
            pairs = zip(operands, tensors, strict=True)
            return operation(*(as_unreduced(x, one, unreduced) for x, one in pairs))
        whole = (added_up(x, one) for x, one in zip(operands, tensors, strict=True))
        axes: Sequence[int | None] = [None] * len(tensors)
        if combines and suits and not any(map(has_shares, operands[1:], tensors[1:])):
            summed = self._summed_axis(node, operands)
            if not summed or (
                has_shares(operands[0], tensors[0]) and summed.operands[0] is not None
            ):
                return operation(*whole)
            axes = summed.operands
        elif combines or not (suits and any(map(has_shares, operands, tensors))):
            return operation(*whole)
        if self._names and any(map(self._is_divided_elsewhere, tensors, axes)):
            return operation(*whole)
        if node.name == "reshard" and self._names:
            # Under `vmap`, leaving automatic mesh axes would give every device all the shares.
            (to,) = (one.aval for one in node.results)
            names = self._names if set(self._names) <= set(to.sharding.mesh.explicit_axes) else None
            with on_mesh_of(to):
                return [jax.reshard(operands[0], jax.P(names, *to.sharding.spec))]
        mapped, in_axes = list(operands), list(axes)
        for place, (x, axis) in enumerate(zip(operands, axes, strict=True)):
            if axis is not None:
                with on_mesh_of(x):
                    shares = reshaped(x, axis, 1, (self._count, x.shape[axis] // self._count))
                    mapped[place] = self._by_device(shares, axis)
            elif is_sum[place] and (not combines or node.traits.accumulates):
                mapped[place], in_axes[place] = self.as_shares(x, tensors[place]), 0
            else:
                mapped[place] = added_up(x, tensors[place])
        with on_mesh_of(mapped[0]):
            return jax.vmap(operation, tuple(in_axes))(*mapped)
