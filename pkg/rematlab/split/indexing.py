"""Reads and writes single elements of a tensor that is cut along an axis which the indices address.

`logits[arange(n), labels]` and `jnp.diag` are such reads. Each trip gets all the indices, and
serves those that fall into its piece.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from rematlab.ir.primitives import Kind
from rematlab.split.graph import EXPANSION, Node

if TYPE_CHECKING:
    from rematlab.split.pieces import Trip
    from rematlab.split.ways import Cut

_DROP = lax.GatherScatterMode.FILL_OR_DROP


def addressed_axes(node: Node) -> Sequence[int]:
    """The table's axes that the indices address, in their order, if a cut can run across them.

    Every trip handles all indices, so those must be few beside the table's elements. Where they
    address only one axis, as in `take_along_axis`, the others are the better ones to cut.
    """
    if node.is_fixed or node.traits.kind not in (Kind.GATHER, Kind.SCATTER):
        return ()
    (table, indices, *updates), params = node.operands, node.equation.params
    numbers, moved = params["dimension_numbers"], (updates or node.results)[0]
    if EXPANSION * moved.size > table.size or indices.aval.dtype.name not in ("int32", "int64"):
        return ()
    if updates:
        axes, window = numbers.scatter_dims_to_operand_dims, numbers.update_window_dims
    else:
        axes, window = numbers.start_index_map, numbers.offset_dims
    return axes if len(axes) > 1 and not window else ()


def on_piece(
    node: Node, equation: JaxprEqn, indices: jax.Array, trip: "Trip", cut: "Cut", length: int
) -> tuple[JaxprEqn, jax.Array, jax.Array]:
    """The equation and indices for a piece of the table, and which indices this trip must read.

    Args:
        length: Of the cut axis, as the loops around this one have left it.
    """
    axes, shape = addressed_axes(node), node.operands[0].shape
    is_read, mode = node.traits.kind is Kind.GATHER, equation.params["mode"]
    # XLA clips a read that was promised to be in bounds, and drops such a write.
    if mode is lax.GatherScatterMode.CLIP or (is_read and mode is not _DROP):
        last = jnp.array([shape[axis] - 1 for axis in axes], indices.dtype)
        indices = jnp.clip(indices, 0, jnp.broadcast_to(last, indices.shape))
    column = axes.index(cut.axis)
    rows = lax.index_in_dim(indices, column, indices.ndim - 1, keepdims=False)
    # A read beyond an end gets its fill value from the piece at that end.
    clipped = jnp.clip(rows, 0, length - 1)
    local, is_here, is_new = trip.located(clipped, length // cut.blocks)
    local = jnp.where((rows == clipped) & is_here, local, length)
    is_column = jnp.broadcast_to(lax.iota(jnp.int32, len(axes)) == column, indices.shape)
    promises: dict[str, object] = dict.fromkeys(("unique_indices", "indices_are_sorted"), False)
    if is_read and equation.params["fill_value"] is None:
        promises["fill_value"] = 0
    equation = equation.replace(params=equation.params | promises | {"mode": _DROP})
    return equation, jnp.where(is_column, local[..., None], indices), is_new
