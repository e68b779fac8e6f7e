"""What is known of an operation's results, from what is known of its operands.

The usual rule finds the split axis among the axes that the table of primitives maps. The others
follow the values of indices, to show that a lookup or a sort keeps each entry to its own rows. A
rule raises Mixes where it cannot show that entries stay apart.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from rematlab.ir.axis_rules import AxisMap, Combine
from rematlab.ir.jaxprs import Atom, type_of
from rematlab.ir.primitives import Kind, axis_maps, kind_of, traits_of
from rematlab.ir.proof.facts import Fact, Mixes, Pointer, Sorted, added, common_order, require


class Axis(NamedTuple):
    """Which axis of a tensor is the split one, and how many rows each entry has along it."""

    place: int
    rows: int


class Operation(NamedTuple):
    """An equation, what is known of its operands, and the split axis of those and its results."""

    equation: JaxprEqn
    facts: Sequence[Fact]
    axes: Sequence[Axis | None]
    out_axes: Sequence[Axis | None]

    @property
    def out_axis(self) -> Axis | None:
        return next(filter(None, self.out_axes), None)

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    def shape(self, operand: int) -> tuple[int, ...]:
        return type_of(self.equation.invars[operand]).shape

    @property
    def out_shape(self) -> tuple[int, ...]:
        return type_of(self.equation.outvars[0]).shape


def holds_row_numbers(atom: Atom) -> bool:
    """Whether its dtype is an integer that is too wide for them to overflow."""
    dtype = type_of(atom).dtype
    return jnp.issubdtype(dtype, jnp.integer) and dtype.itemsize >= 4


def _growth(op: Operation) -> Fact:
    """How the result grows with the axis, before any sum that the operation takes itself."""
    facts = op.facts
    require(all(fact.is_data for fact in facts))
    if linear := traits_of(op.equation).linear:
        places = range(len(facts))[linear]
        require(all(fact.is_plain for place, fact in enumerate(facts) if place not in places))
        return added(facts[linear])
    summed, powers = sum(fact.summed for fact in facts), [fact.power or 0 for fact in facts]
    if op.name in ("mul", "dot_general") and summed <= 1:
        is_zero = any(fact.power is None for fact in facts)
        return Fact(None if is_zero else sum(powers), bool(summed))
    if op.name == "div" and jnp.issubdtype(type_of(op.equation.outvars[0]).dtype, jnp.inexact):
        require(not facts[1].summed)
        return Fact(None if facts[0].power is None else powers[0] - powers[1], bool(summed))
    require(all(fact.is_plain for fact in facts))
    return Fact()


def _summed(fact: Fact) -> Fact:
    require(fact.is_data and not fact.summed)
    return Fact(None if fact.power is None else fact.power + 1, summed=True)


def _mapped(op: Operation) -> AxisMap:
    """The table's entry for the split axis. Raises Mixes if the operation works along it."""
    places = tuple(tuple(axis and axis.place for axis in end) for end in (op.axes, op.out_axes))
    require(len({axis.rows for axis in (*op.axes, *op.out_axes) if axis}) == 1)
    for one in axis_maps(op.equation):
        if (one.operands, one.results) == places:
            return one
    raise Mixes


def _row_by_row(op: Operation) -> list[Fact]:
    """The usual rule: the operation leaves the axis alone, or sums over it."""
    fact, order = _growth(op), common_order(fact.order for fact in op.facts)
    if not (any(op.axes) or op.out_axis):
        return [fact] * len(op.out_axes)
    combine = _mapped(op).combine
    require(not fact.summed and (all(op.out_axes) or combine is Combine.SUM))
    return [fact._replace(order=order) if axis else _summed(fact) for axis in op.out_axes]


def _convert(op: Operation) -> list[Fact]:
    (fact,), (source,), (result,) = op.facts, op.equation.invars, op.equation.outvars
    if fact.constant in (0, 1) or (holds_row_numbers(source) and holds_row_numbers(result)):
        return [fact]
    # Rounding a sum to a whole number or a truth value is not linear.
    require(fact.is_plain or jnp.issubdtype(type_of(result).dtype, jnp.inexact))
    return _row_by_row(op)


def _rearranged(op: Operation) -> list[Fact]:
    """Transposing, squeezing and broadcasting, which move whole rows or make equal ones."""
    (fact,) = op.facts
    require(not (op.out_axis and fact.summed))
    require(not fact.pointer or fact.pointer.column is None)
    is_copied = math.prod(op.out_shape) != math.prod(op.shape(0))
    return [fact._replace(labels=None if is_copied else fact.labels, counts=None)]


def _reshape(op: Operation) -> list[Fact]:
    (fact,), (axis,) = _rearranged(op), op.axes
    if not (axis and op.out_axis) or fact.constant is not None:
        return [fact]
    require(op.equation.params["dimensions"] is None)
    before = math.prod(op.shape(0)[: axis.place])
    after = math.prod(op.out_shape[: op.out_axis.place])
    if (before, axis.rows) == (after, op.out_axis.rows):
        return [fact]
    if fact.pointer:
        fact = fact._replace(pointer=fact.pointer._replace(is_permutation=False))
        # A repeated `arange` still fits any order.
        if fact.order is None and before == after and op.out_axis.rows % axis.rows == 0:
            return [fact]
    fact = fact.in_order(fact.order or 1)
    require(isinstance(fact.order, int))
    runs, rest = divmod(before * fact.order, after)  # type: ignore[operator]
    require(not rest and op.out_axis.rows % runs == 0)
    return [fact._replace(order=runs)]


def _iota(op: Operation) -> list[Fact]:
    if not op.out_axis or op.out_axis.place != op.equation.params["dimension"]:
        return [Fact()]
    require(holds_row_numbers(op.equation.outvars[0]))
    return [Fact(pointer=Pointer(op.out_axis.rows, is_permutation=True))]


def _add(op: Operation) -> list[Fact]:
    """A position within a chunk, plus the chunk's offset, is the position within the whole."""
    for offset, index in (op.facts, op.facts[::-1]):
        if offset.is_offset and index.pointer:
            index = index.in_order(1)
            require(index.pointer and index.pointer[:2] == (1, 1) and index.pointer.column is None)
            return [Fact(order=1)]
    return _row_by_row(op)


def _against_zero(op: Operation) -> list[Fact]:
    """Indexing wraps or clips negative indices, which row numbers and labels never are."""
    for place in (0,) if op.name == "lt" else (0, 1):
        index, zero = op.facts[place], op.facts[1 - place]
        is_index = index.labels or (index.pointer and index.pointer.column is None)
        is_index = is_index or index.constant == 0
        if is_index and zero.constant == 0 and op.shape(place) == op.out_shape:
            return [Fact(None, constant=0) if op.name == "lt" else index]
    return _row_by_row(op)


def _concatenate(op: Operation) -> list[Fact]:
    """Indexing by several arrays joins them along a last axis, with row numbers as one column."""
    pointers = [i for i, fact in enumerate(op.facts) if fact.pointer]
    if not pointers:
        return _row_by_row(op)
    place, last = pointers[0], len(op.out_shape) - 1
    require(op.equation.params["dimension"] == last and op.shape(place)[last] == 1)
    require(all(fact.is_plain for i, fact in enumerate(op.facts) if i != place))
    require(all(axis == op.out_axis for axis in op.axes))
    fact = op.facts[place].in_order(common_order(fact.order for fact in op.facts))
    assert fact.pointer
    column = sum(op.shape(i)[last] for i in range(place))
    return [Fact(order=fact.order, pointer=fact.pointer._replace(column=column))]


def _tile(op: Operation) -> list[Fact]:
    """Tiling a single row is broadcasting it."""
    return _rearranged(op) if op.out_axis and _mapped(op).operands == (None,) else _row_by_row(op)


def _choice(op: Operation) -> list[Fact]:
    """`top_k` and `argmax`, whose last result may choose experts."""
    *values, indices = _row_by_row(op)
    return [*values, indices._replace(labels=object())]


def _sort(op: Operation) -> list[Fact]:
    """A sort along the axis gives all operands a new order. One by a permutation undoes that."""
    key, axis = op.facts[0], op.axes[0]
    if not axis or axis.place != op.equation.params["dimension"]:
        return _row_by_row(op)
    require(len(op.out_shape) == 1 and op.equation.params["num_keys"] == 1)
    before = common_order(fact.order for fact in op.facts) or 1
    key, *others = facts = [fact.in_order(before) for fact in op.facts]
    require(key.is_plain or (key.pointer and key.pointer.is_permutation))
    require(not any(fact.is_offset for fact in others))
    after = key.pointer.order if key.pointer else Sorted(key.labels)
    return [fact._replace(order=after) for fact in facts]


def _ragged_dot(op: Operation) -> list[Fact]:
    """Each row meets its own label's matrix, if rows are sorted by the labels that were counted."""
    if not any(op.axes):
        return _row_by_row(op)
    (rows, matrices, sizes), axis = op.facts[:3], op.axes[0]
    numbers = op.equation.params["ragged_dot_dimension_numbers"]
    require(axis and op.out_axis and not any(op.axes[1:]) and len(op.shape(0)) == 2)
    require(axis and list(numbers.lhs_ragged_dimensions) == [axis.place])
    require(len(op.facts) == 3 and op.equation.params["group_offset"] is None)
    require(rows.is_plain and matrices.is_plain and sizes.counts)
    require(isinstance(rows.order, Sorted) and rows.order.labels is sizes.counts)
    return [Fact(order=rows.order)]


def _own_rows(op: Operation, indices: Fact, indexed: Sequence[int]) -> Fact:
    """Indices into operand 0's split axis, which must all name rows of their own entry."""
    axis, order = op.axes[0], op.facts[0].order
    if indices.order is None:
        indices = indices.in_order(order or 1)
    pointer = indices.pointer
    require(axis and pointer and pointer.rows == axis.rows and order in (None, pointer.order))
    assert axis and pointer
    require(pointer.column is not None or len(indexed) == 1)
    require(indexed[pointer.column or 0] == axis.place)
    return indices


def _is_permutation(op: Operation, indices: Fact) -> bool:
    """Whether the indices only reorder a vector."""
    is_vector = len(op.shape(0)) == 1 and op.shape(1) == (*op.shape(0), 1)
    return bool(is_vector and indices.pointer and indices.pointer.is_permutation)


def _gather(op: Operation) -> list[Fact]:
    (source, indices), axis, params = op.facts, op.axes[0], op.equation.params
    numbers = params["dimension_numbers"]
    require(any(op.axes) == bool(op.out_axis))
    if axis and axis.place in numbers.start_index_map:
        indices = _own_rows(op, indices, numbers.start_index_map)
        assert indices.pointer
        require(params["slice_sizes"][axis.place] == 1 and not (source.power or source.is_offset))
        source = source.in_order(indices.pointer.order)
        if _is_permutation(op, indices):
            return [source._replace(order=indices.order)]
        require(source.is_plain)
        return [Fact(order=indices.order)]
    require(source.is_plain and indices.is_plain)
    if op.out_axis:
        _mapped(op)
    return [Fact(order=common_order([source.order, indices.order]))]


def _scatter(op: Operation) -> list[Fact]:
    (target, indices, updates), axis = op.facts, op.axes[0]
    numbers = op.equation.params["dimension_numbers"]
    indexed = numbers.scatter_dims_to_operand_dims
    if not axis and op.axes[2]:
        require(op.name == "scatter-add" and op.axes[1] and indices.is_plain)
        common_order([indices.order, updates.order])
        is_count = (target.constant, updates.constant) == (0, 1) and len(op.shape(0)) == 1
        is_count &= op.shape(1) == (*op.shape(2), 1) and holds_row_numbers(op.equation.invars[0])
        total = added([target, _summed(updates)])
        return [total._replace(counts=indices.labels if is_count else None)]
    if axis and axis.place in indexed:
        indices = _own_rows(op, indices.in_order(updates.order), indexed)
        assert indices.pointer
        require(axis.place in numbers.inserted_window_dims)
        updates, order = updates.in_order(indices.order), indices.pointer.order
        if op.name == "scatter" and _is_permutation(op, indices):
            return [updates._replace(order=order)]
    else:
        require(indices.is_plain)
        if axis:
            _mapped(op)
        order = common_order(fact.order for fact in op.facts)
    if op.name == "scatter-add":
        return [added([target, updates])._replace(order=order)]
    require(target.is_plain and updates.is_plain)
    return [Fact(order=order)]


_RULES: dict[str, Callable[[Operation], list[Fact]]] = {
    **dict.fromkeys(("transpose", "squeeze", "broadcast_in_dim"), _rearranged),
    **dict.fromkeys(("lt", "max"), _against_zero),
    **dict.fromkeys(("top_k", "argmax", "argmin"), _choice),
    "convert_element_type": _convert,
    "reshape": _reshape,
    "iota": _iota,
    "add": _add,
    "concatenate": _concatenate,
    "tile": _tile,
    "sort": _sort,
    "gather": _gather,
    "ragged_dot_general": _ragged_dot,
}


def results_of(op: Operation) -> list[Fact]:
    """What is known of the results of an operation that has no jaxpr of its own to follow."""
    if kind_of(op.equation) is Kind.IDENTITY:
        return list(op.facts)
    if kind_of(op.equation) is Kind.SCATTER:
        return _scatter(op)
    return _RULES.get(op.name, _row_by_row)(op)


def divided(index: Fact, divisor: Fact) -> Fact:
    """Row numbers `// divisor`, which lead from each of a token's choices back to the token."""
    pointer, count = index.pointer, divisor.constant
    require(pointer and pointer.column is None and not isinstance(pointer.order, Sorted))
    assert pointer and not isinstance(pointer.order, Sorted)
    require(isinstance(count, int) and count > 0)
    assert isinstance(count, int)
    require(pointer.rows % ((pointer.order or 1) * count) == 0)
    return Fact(order=index.order, pointer=Pointer(pointer.rows // count, pointer.order))
