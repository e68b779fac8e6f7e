"""Leaves out the rows of a large tensor that a slice drops, so that the rest can be split.

A next-token loss reads `logits[:, :-1]`, and its gradient pads a row of zeros back on. No cut can
pass a slice or a pad of its own axis. So the slice moves up to the small tensors that the large one
is made from, and the pad moves down to the small ones that are made from it.
"""

import contextlib
import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jax import lax
from jax.extend.core import JaxprEqn, Var

from rematlab.ir.axis_rules import AxisMap, Combine, with_length
from rematlab.ir.primitives import TABLE, axis_maps
from rematlab.split.graph import Body, Node, Tensor


class _Rows(NamedTuple):
    """The rows from `start` to `stop` along one axis of the tensors that have this shape."""

    shape: tuple[int, ...]
    axis: int
    start: int
    stop: int


class _NeedsAllRows(Exception):
    """Something reads the other rows, or the slice cannot move."""


def _rows_of(node: Node) -> _Rows | None:
    """What a slice keeps, or a pad with zeros fills, if that is a range of one axis."""
    params = node.equation.params
    if node.name == "slice" and set(params["strides"] or [1]) == {1}:
        shape = node.operands[0].shape
        ranges = list(zip(params["start_indices"], params["limit_indices"], strict=True))
    elif node.name == "pad" and node.operands[1].is_zero:
        shape, config = node.results[0].shape, params["padding_config"]
        if any(min(low, high) < 0 or between for low, high, between in config):
            return None
        ranges = [(low, size - high) for size, (low, high, _) in zip(shape, config, strict=True)]
    else:
        return None
    axes = [axis for axis, size in enumerate(shape) if ranges[axis] != (0, size)]
    if len(axes) != 1 or node.is_fixed:
        return None
    rows = _Rows(shape, axes[0], *map(int, ranges[axes[0]]))
    return rows if rows.stop - rows.start > 1 else None


def _with_tensors(equation: JaxprEqn, operands: Sequence[Tensor], result: Tensor) -> JaxprEqn:
    return equation.replace(invars=[Var(one.aval) for one in operands], outvars=[Var(result.aval)])


class _Shortener:
    """Writes a body's nodes anew, with only some rows of the tensors that its ends reach.

    Args:
        ends: The slices and pads of those rows.

    Attributes:
        sliced: The large tensors of which it had to take a slice, with the axis of each.
    """

    def __init__(self, body: Body, rows: _Rows, ends: set[Node], keys: Iterator[int]) -> None:
        self._body, self._rows, self._ends, self._keys = body, rows, ends, keys
        self._large = math.prod(rows.shape)
        # For each tensor that is shortened, its axis; and then its short form.
        self._axes: dict[Tensor, int] = {}
        self._short: dict[Tensor, Tensor] = {}
        # For those whose other rows are zeros, a scalar zero.
        self._zeros: dict[Tensor, Tensor] = {}
        # Small ones among those, which are also padded to their whole length.
        self._padded: set[Tensor] = set()
        self._nodes: list[Node] = []
        self.sliced: dict[Tensor, int] = {}

    def body(self, sources: dict[Tensor, int]) -> Body:
        """The new body, in which these tensors are short too. Raises _NeedsAllRows."""
        own = {node.operands[0]: self._rows.axis for node in self._ends if node.name == "slice"}
        for tensor, axis in (own | sources).items():
            self._mark_sources(tensor, axis)
        for node in self._body.nodes:
            if node in self._ends:
                self._end(node)
            elif self._are_only_short(node.tensors) or (self._zero_of(node) and self._map(node)):
                self._shorten(node)
            else:
                self._nodes.append(node)
        if self._are_only_short(self._body.outputs):
            raise _NeedsAllRows
        return Body(self._body.inputs, self._nodes, self._body.outputs)

    def _are_only_short(self, tensors: Sequence[Tensor]) -> bool:
        return any(one in self._axes and one not in self._padded for one in tensors)

    def _map(self, node: Node) -> AxisMap | None:
        """The node's axis that is the shortened one of its tensors."""
        length, tensors = self._rows.shape[self._rows.axis], node.tensors
        if not (node.is_fixed or node.bodies or node.tied or len(node.results) > 1):
            for one in axis_maps(node.equation):
                pairs = list(zip(tensors, one.operands + one.results, strict=True))
                lengths = {tensor.shape[axis] for tensor, axis in pairs if axis is not None}
                agrees = all(self._axes.get(tensor, axis) == axis for tensor, axis in pairs)
                if agrees and lengths == {length} and None not in (one.length_at or ()):
                    return one
        return None

    def _mark_sources(self, tensor: Tensor, axis: int | None) -> None:
        """Mark a large tensor, and the large ones that it is made from."""
        waiting = [(tensor, axis)]
        while waiting:
            tensor, axis = waiting.pop()
            if axis is None or tensor in self._axes or tensor.size < self._large:
                continue
            self._axes[tensor], maker = axis, self._body.makers.get(tensor)
            if not (maker and (along := self._map(maker))):
                raise _NeedsAllRows
            waiting += zip(maker.operands, along.operands, strict=True)

    def _like(self, tensor: Tensor, axis: int) -> Tensor:
        length = self._rows.stop - self._rows.start
        shape = (*tensor.shape[:axis], length, *tensor.shape[axis + 1 :])
        size = tensor.size // tensor.shape[axis] * length
        aval, in_bytes = tensor.aval.update(shape=shape), tensor.bytes * size / max(tensor.size, 1)
        return Tensor(aval, shape, size, in_bytes, tensor.can_be_cut, is_zero=tensor.is_zero)

    def _add(
        self, beside: Node, primitive: Any, operands: list[Tensor], result: Tensor, **params: Any
    ) -> Tensor:
        equation = beside.equation.replace(primitive=primitive, params=params)
        name, equation = primitive.name, _with_tensors(equation, operands, result)
        key = next(self._keys)
        self._nodes.append(Node(key, name, TABLE[name], equation, beside.scope, operands, [result]))
        return result

    def _slice(self, beside: Node, whole: Tensor, part: Tensor, axis: int, start: int) -> Tensor:
        starts = tuple(start * (one == axis) for one in range(len(part.shape)))
        limits = tuple(map(sum, zip(starts, part.shape, strict=True)))
        ends = {"start_indices": starts, "limit_indices": limits}
        return self._add(beside, lax.slice_p, [whole], part, strides=None, **ends)

    def _pad(self, beside: Node, part: Tensor, whole: Tensor, axis: int, zero: Tensor) -> None:
        if zero.aval.manual_axis_type != whole.aval.manual_axis_type:
            raise _NeedsAllRows
        dtype = whole.aval.dtype
        own = Tensor(zero.aval.update(dtype=dtype, weak_type=False), (), 1, dtype.itemsize, True)
        options = {"new_dtype": dtype, "weak_type": False, "sharding": None}
        self._add(beside, lax.convert_element_type_p, [zero], own, **options)
        config = [(0, 0, 0)] * len(whole.shape)
        config[axis] = (self._rows.start, whole.shape[axis] - self._rows.stop, 0)
        self._add(beside, lax.pad_p, [part, own], whole, padding_config=tuple(config))

    def _end(self, node: Node) -> None:
        """A slice or a pad, which no longer has anything to do."""
        operand, result = node.operands[0], node.results[0]
        if node.name == "slice":
            self._slice(node, self._short[operand], result, self._rows.axis, 0)
        else:
            self._axes[result], self._short[result] = self._rows.axis, operand
            self._zeros[result] = node.operands[1]

    def _zero_of(self, node: Node) -> Tensor | None:
        """A scalar zero, if the node gives zeros in the other rows because its operands do."""
        zeros, traits = [self._zeros.get(one) for one in node.operands], node.traits
        if traits.linear_in_each:
            return next(filter(None, zeros[traits.linear_in_each]), None)
        linear = list(zip(node.operands, zeros, strict=True))[traits.linear or slice(0)]
        is_zero = all(zero or tensor.is_zero for tensor, zero in linear)
        return next((zero for _, zero in linear if zero and is_zero), None)

    def _shorten(self, node: Node) -> None:
        if not (along := self._map(node)):
            raise _NeedsAllRows
        zero, (result,), operands = self._zero_of(node), node.results, list(node.operands)
        for place, (tensor, axis) in enumerate(zip(node.operands, along.operands, strict=True)):
            if tensor in self._short:
                operands[place] = self._short[tensor]
            elif axis is not None:
                part = self._like(tensor, axis)
                self.sliced |= {tensor: axis} if tensor.size >= self._large else {}
                operands[place] = self._slice(node, tensor, part, axis, self._rows.start)
        (axis,), equation = along.results, node.equation
        if axis is None and not (zero and along.combine is Combine.SUM):
            raise _NeedsAllRows
        own = result if axis is None else self._like(result, axis)
        if along.length_at:
            length = self._rows.stop - self._rows.start
            equation = with_length(equation, along.length_at, lambda _: length)
        equation = _with_tensors(equation, operands, own)
        ends = {"operands": operands, "results": [own], "axis_maps": None, "flops": None}
        self._nodes.append(dataclasses.replace(node, equation=equation, **ends))  # type: ignore[arg-type]
        if axis is None:
            return
        if zero and result.size < self._large and result not in self._axes:
            self._pad(node, own, result, axis, zero)
            if node.traits.is_heavy:
                return
            self._padded.add(result)
        self._axes[result], self._short[result] = axis, own
        if zero:
            self._zeros[result] = zero


def without_unused_rows(body: Body, keys: Iterator[int]) -> Body:
    """The body without the rows that its slices drop, wherever nothing else needs those.

    Args:
        keys: Gives the keys of new nodes.
    """
    ends: dict[_Rows, set[Node]] = defaultdict(set)
    taken: dict[Tensor, set[_Rows]] = defaultdict(set)
    for node in body.nodes:
        if rows := _rows_of(node):
            ends[rows].add(node)
            if node.name == "slice":
                taken[node.operands[0]].add(rows)
    for rows in dict.fromkeys(one for every in taken.values() if len(every) == 1 for one in every):
        with contextlib.suppress(_NeedsAllRows):
            # An earlier rewrite may have replaced some.
            own = {node for node in ends[rows] if body.makers.get(node.results[0]) is node}
            first, second = (_Shortener(body, rows, own, keys) for _ in range(2))
            body = first.body({})
            if first.sliced:
                # What a checkpoint computes again meets the pad, and no slice.
                body = second.body(first.sliced)
    return body
