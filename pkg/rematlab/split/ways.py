"""The ways in which one node can run on pieces. They follow from the table of primitives."""

import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from rematlab.ir.axis_rules import AxisMap, Combine, LengthAt
from rematlab.ir.primitives import Kind, axis_maps
from rematlab.split.graph import Node, Tensor
from rematlab.split.indexing import addressed_axes


class Cut(NamedTuple):
    """Where a tensor is cut into pieces.

    The axis is taken as some equal `blocks`, and a piece has the same slice of each. So if devices
    share the axis, each cuts its own rows. And if a reshape has merged the batch with the sequence,
    the sequence can still be cut.
    """

    axis: int
    blocks: int = 1

    def span(self, tensor: Tensor) -> int:
        """The length of one block."""
        return tensor.shape[self.axis] // self.blocks


Part = Cut | Combine | None
"""What one trip of a loop holds of a tensor: a piece, a partial result, or with None the whole."""


class Way(NamedTuple):
    """How a node runs in each trip of a loop.

    Attributes:
        operands: The part that it takes of each. A whole operand that it takes as a partial sum
            counts in the first trip only.
        results: The part that it gives of each.
        units: Into how many equal parts its cuts can all be divided. With no cut, this is 0.
        length_at: As in an AxisMap.
        inner: The ways of the nodes in its bodies, by their keys.
        is_addressed: It is a gather or a scatter whose indices address the cut axis of its table.
    """

    operands: tuple[Part, ...]
    results: tuple[Part, ...]
    units: int = 0
    length_at: LengthAt | None = None
    inner: Mapping[int, "Way"] = {}
    is_addressed: bool = False

    @property
    def parts(self) -> tuple[Part, ...]:
        """The part at each place of the node."""
        return self.operands + self.results

    @property
    def combines(self) -> bool:
        """Whether it makes a partial result from pieces, as a sum over the axis does."""
        return bool(self.units) and isinstance(self.results[0], Combine) and not self.inner


_COMBINED = (Combine.SUM, Combine.MAX, Combine.MIN, Combine.AND, Combine.OR)


def counts_positions(node: Node) -> bool:
    """Whether each element of its result follows from its position alone, and perhaps a key."""
    if node.name != "random_bits":
        return node.name == "iota"
    with node.equation.ctx.manager:
        is_partitionable = jax.config.jax_threefry_partitionable
    return is_partitionable and str(node.operands[0].aval.dtype) == "key<fry>"


def _maps(node: Node) -> list[AxisMap]:
    if node.tied:
        return [AxisMap((axis,), (axis,)) for axis in range(len(node.results[0].shape))]
    maps = axis_maps(node.equation)
    if counts_positions(node):
        first = len(node.operands[0].shape) if node.operands else 0
        return [one for one in maps if one.operands] + [
            AxisMap((None,) * len(node.operands), (axis,), length_at=("shape", axis - first))
            for axis in range(first, len(node.results[0].shape))
        ]
    return maps


def maps_of(node: Node) -> list[AxisMap]:
    """The axes along which a node without bodies can run on pieces."""
    if node.axis_maps is None:
        node.axis_maps = [] if node.is_fixed or node.bodies else _maps(node)
    return node.axis_maps


def _after_reshape(cut: Cut, before: Sequence[int], after: Sequence[int]) -> Cut | None:
    """The cut that starts at the same stride of the flattened array, if there is one."""
    blocks = math.prod(before[: cut.axis]) * cut.blocks
    strides = itertools.pairwise(itertools.accumulate(after, operator.mul, initial=1))
    for axis, (start, stop) in enumerate(strides):
        if start <= blocks < stop and blocks % start == 0 and stop % blocks == 0:
            return Cut(axis, blocks // start)
    return None


def _reshape_way(node: Node, place: int, cut: Cut) -> Way | None:
    """A reshape may transpose its operand first, as those around a convolution under `vmap` do."""
    operand, result = node.tensors
    order = node.equation.params["dimensions"] or range(len(operand.shape))
    transposed = [operand.shape[axis] for axis in order]
    after: Cut | None
    if place:
        found = _after_reshape(cut, result.shape, transposed)
        before, after = found and Cut(int(order[found.axis]), found.blocks), cut
    else:
        moved = Cut(order.index(cut.axis), cut.blocks)
        before, after = cut, _after_reshape(moved, transposed, result.shape)
    if not (before and after):
        return None
    units = math.gcd(before.span(operand), after.span(result))
    return Way((before,), (after,), units, ("new_sizes", after.axis))


def _is_coarse(tensor: Tensor) -> bool:
    """Whether it is an 8-bit float or less, so that rounding each piece's sum would show."""
    dtype = tensor.aval.dtype
    return dtype.itemsize == 1 and jnp.issubdtype(dtype, jnp.floating)


def _addressed_way(node: Node, place: int, cut: Cut) -> Way | None:
    """Each trip writes the elements of its own piece, or reads those and zeros for the others."""
    if cut.axis not in addressed_axes(node):
        return None
    table, is_write = node.operands[0], node.traits.kind is Kind.SCATTER
    can_add = jnp.issubdtype(table.aval.dtype, jnp.number) and not _is_coarse(table)
    if not (place in (0, len(node.operands)) if is_write else place == 0 and can_add):
        return None
    operands = (cut, *[None] * (len(node.operands) - 1))
    return Way(operands, (cut if is_write else Combine.SUM,), cut.span(table), is_addressed=True)


def way_along(node: Node, place: int, cut: Cut) -> Way | None:
    """The way for a node without bodies that has this cut at this place, if there is one."""
    if node.name == "reshape":
        return None if node.is_fixed else _reshape_way(node, place, cut)
    for one in maps_of(node):
        if (one.operands + one.results)[place] != cut.axis:
            continue
        operands: list[Part] = [None if a is None else Cut(a, cut.blocks) for a in one.operands]
        combine = one.combine
        if combine is Combine.IN_TURN:
            combine = node.traits.accumulates
            operands[0] = combine if combine is Combine.SUM else None
        if None in one.results and (combine not in _COMBINED or len(one.results) > 1):
            return None
        if combine is Combine.SUM and _is_coarse(node.results[0]):
            return None
        units = cut.span(node.tensors[place])
        if one.length_at and one.length_at[1] is None:
            units, rest = divmod(node.equation.params[one.length_at[0]], cut.blocks)
            if rest:
                return None
        results = (combine if a is None else Cut(a, cut.blocks) for a in one.results)
        return Way(tuple(operands), tuple(results), units, one.length_at)
    return _addressed_way(node, place, cut)


def linear_way(node: Node, given: Sequence[Part]) -> Way | None:
    """The way for a node that gets partial sums and gives one, if it is linear in those."""
    sums = [place for place, part in enumerate(given) if part is not None]
    if node.is_fixed or any(given[place] is not Combine.SUM for place in sums):
        return None
    places, traits = range(len(given)), node.traits
    dtypes = {one.aval.dtype for one in (*node.results, *(node.operands[p] for p in sums))}
    # A division of integers rounds, and so may a conversion to them.
    is_inexact = all(jnp.issubdtype(one, jnp.inexact) for one in dtypes)
    linear: Sequence[int] = ()
    if traits.linear and (is_inexact or len(dtypes) == 1):
        linear = places[traits.linear]
    elif traits.linear_in_each and is_inexact and sums[0] in places[traits.linear_in_each]:
        linear = sums[:1]
    if not set(sums) <= set(linear) or any(map(_is_coarse, node.results)):
        return None
    operands = tuple(Combine.SUM if place in linear else None for place in places)
    return Way(operands, (Combine.SUM,) * len(node.results))
