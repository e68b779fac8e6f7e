"""How the axes of an equation's operands map to those of its results.

Each rule lists the axes along which an equation can be run on pieces. primitives.py says which
primitive has which rule.
"""

import enum
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn


class Combine(enum.Enum):
    """How the pieces' results give a result that lacks the axis."""

    SUM = enum.auto()
    PRODUCT = enum.auto()
    MAX = enum.auto()
    MIN = enum.auto()
    AND = enum.auto()
    OR = enum.auto()
    XOR = enum.auto()
    # Each piece takes the result of the one before as its first operand, as a scatter can.
    IN_TURN = enum.auto()


LengthAt = tuple[str, int | None]
"""A parameter and the place in it, or None if the parameter is one number."""


class AxisMap(NamedTuple):
    """One axis of an equation, along which it can be run on pieces.

    Cut each operand that has the axis into n equal, contiguous pieces, and run the equation on
    each. The results that have the axis are then concatenated along it. Any n will do that divides
    the axis everywhere, and its parameter: a reshape or groups give it several lengths.

    Attributes:
        operands: Where each operand has the axis. None for one that every piece reads whole.
        results: Where each result has it.
        combine: For the results that lack it. None if each piece gives those whole.
        length_at: The parameter that states the axis's length, or its number of groups.
    """

    operands: tuple[int | None, ...]
    results: tuple[int | None, ...]
    combine: Combine | None = None
    length_at: LengthAt | None = None


def with_length(equation: JaxprEqn, at: LengthAt, shorten: Callable[[int], int]) -> JaxprEqn:
    """The equation for a piece of an axis, whose length one of its parameters states."""
    name, place = at
    old = equation.params[name]
    new = shorten(old) if place is None else (*old[:place], shorten(old[place]), *old[place + 1 :])
    return equation.replace(params=equation.params | {name: new})


AxisRule = Callable[[JaxprEqn], Iterable[AxisMap]]
_Shapes = tuple[tuple[int, ...], ...]


def _shapes(equation: JaxprEqn) -> tuple[_Shapes, _Shapes]:
    """The shapes of the operands, and those of the results."""
    return (
        tuple([getattr(atom.aval, "shape", ()) for atom in equation.invars]),
        tuple([getattr(atom.aval, "shape", ()) for atom in equation.outvars]),
    )


def _others(rank: int, *axes: Iterable[int]) -> list[int]:
    """The axes that are not among these, in order."""
    return sorted(set(range(rank)).difference(*axes))


@functools.lru_cache(maxsize=4096)
def _broadcasting(operands: _Shapes, results: _Shapes) -> tuple[AxisMap, ...]:
    return tuple(
        AxisMap(
            tuple(axis if shape[axis : axis + 1] == (size,) else None for shape in operands),
            (axis,) * len(results),
        )
        for axis, size in enumerate(results[0])
    )


def elementwise(equation: JaxprEqn) -> Iterable[AxisMap]:
    """Every axis stays in place. An operand may be a scalar, or have size 1 along an axis."""
    return _broadcasting(*_shapes(equation))


def identity(equation: JaxprEqn) -> Iterator[AxisMap]:
    """Each result is the operand at its place."""
    shapes, _ = _shapes(equation)
    for place, shape in enumerate(shapes):
        for axis in range(len(shape)):
            axes = tuple(axis if other == place else None for other in range(len(shapes)))
            yield AxisMap(axes, axes)


def _in_place(
    equation: JaxprEqn, axes: Iterable[int], lengths: str | None = None
) -> Iterator[AxisMap]:
    """Those of these axes that all operands and results have with one size, scalars aside."""
    operands, results = _shapes(equation)
    for axis in axes:
        if len({shape[axis : axis + 1] for shape in (*operands, *results) if shape}) == 1:
            ends = (tuple(axis if shape else None for shape in end) for end in (operands, results))
            yield AxisMap(next(ends), next(ends), None, (lengths, axis) if lengths else None)


def _rank(equation: JaxprEqn) -> int:
    return len(_shapes(equation)[0][0])


def whole_axes(lengths: str | None = None) -> AxisRule:
    """For slices and updates of slices: the axes that they span."""
    return lambda equation: _in_place(equation, range(_rank(equation)), lengths)


def all_but(parameter: str) -> AxisRule:
    """For what works along the axes that this parameter names, such as a sort."""

    def rule(equation: JaxprEqn) -> Iterator[AxisMap]:
        rank = _rank(equation)
        return _in_place(equation, _others(rank, np.atleast_1d(equation.params[parameter]) % rank))

    return rule


def batched(core_rank: int) -> AxisRule:
    """For what works on so many last axes of its first operand, such as a matrix's two."""
    return lambda equation: _in_place(equation, range(_rank(equation) - core_rank))


def triangular_solve(equation: JaxprEqn) -> Iterator[AxisMap]:
    """The batch, and the axis along which the right-hand sides lie."""
    yield from batched(2)(equation)
    axis = _rank(equation) - (1 if equation.params["left_side"] else 2)
    yield AxisMap((None, axis), (axis,))


def fft(equation: JaxprEqn) -> Iterable[AxisMap]:
    """The axes before the transformed ones."""
    return batched(len(equation.params["fft_lengths"]))(equation)


def leading(equation: JaxprEqn) -> Iterator[AxisMap]:
    """For what may add or remove a last axis, as a bitcast to another width does."""
    (operand,), (result,) = _shapes(equation)
    return _in_place(equation, range(min(len(operand), len(result))))


def each_key(*unless: str) -> AxisRule:
    """The axes of an array of random keys. Keys of these dtypes draw all from the first one."""

    def rule(equation: JaxprEqn) -> Iterable[AxisMap]:
        operands, results = _shapes(equation)
        is_apart = str(getattr(equation.invars[0].aval, "dtype", "")) not in unless
        return _broadcasting(operands, results)[: max(map(len, operands))] if is_apart else ()

    return rule


def pad(equation: JaxprEqn) -> Iterator[AxisMap]:
    """The axes that get no padding."""
    config = equation.params["padding_config"]
    return _in_place(equation, (axis for axis, one in enumerate(config) if not any(one)))


def window(equation: JaxprEqn) -> Iterator[AxisMap]:
    """The axes along which a window is one element, and visits each."""
    keys = "window_dimensions", "window_strides", "padding"
    windows = enumerate(zip(*(equation.params[key] for key in keys), strict=True))
    return _in_place(equation, (axis for axis, one in windows if one == (1, 1, (0, 0))))


def tile(equation: JaxprEqn) -> Iterator[AxisMap]:
    """The axes that are not repeated, and those along which a single row is."""
    (shape,), _ = _shapes(equation)
    for axis, repeats in enumerate(equation.params["reps"]):
        if repeats == 1:
            yield AxisMap((axis,), (axis,))
        elif shape[axis] == 1:
            yield AxisMap((None,), (axis,), length_at=("reps", axis))


def broadcast(equation: JaxprEqn) -> Iterator[AxisMap]:
    """Every axis of the result. Along a new one, each piece reads the whole operand."""
    (before,), (after,) = _shapes(equation)
    targets = enumerate(equation.params["broadcast_dimensions"])
    sources = {new: old for old, new in targets if before[old] == after[new]}
    for axis in range(len(after)):
        yield AxisMap((sources.get(axis),), (axis,), length_at=("shape", axis))


def iota(equation: JaxprEqn) -> Iterator[AxisMap]:
    """The axes along which it does not count. Along the other, a piece would need its offset."""
    params = equation.params
    for axis in _others(len(params["shape"]), [params["dimension"]]):
        yield AxisMap((), (axis,), length_at=("shape", axis))


def transpose(equation: JaxprEqn) -> Iterator[AxisMap]:
    """Every axis goes to its new place."""
    return (AxisMap((old,), (new,)) for new, old in enumerate(equation.params["permutation"]))


def reshape(equation: JaxprEqn) -> Iterator[AxisMap]:
    """Axes that stay, and the outermost of those that are merged or divided."""

    def by_outer_size(shape: Sequence[int], order: Sequence[int]) -> dict[int, int]:
        outer = itertools.accumulate((shape[axis] for axis in order), operator.mul, initial=1)
        return {size: axis for size, axis in zip(outer, order, strict=False) if shape[axis] > 1}

    (before,), (after,) = _shapes(equation)
    old = by_outer_size(before, equation.params["dimensions"] or range(len(before)))
    for size, axis in by_outer_size(after, range(len(after))).items():
        if size in old:
            yield AxisMap((old[size],), (axis,), length_at=("new_sizes", axis))


def stack(equation: JaxprEqn) -> Iterator[AxisMap]:
    """All axes but the new one."""
    operands, (result,) = _shapes(equation)
    for old, new in enumerate(_others(len(result), [equation.params["axis"]])):
        yield AxisMap((old,) * len(operands), (new,))


def dropping(parameter: str, combine: Combine | None = None) -> AxisRule:
    """For what removes the axes that this parameter names. Those are mapped if they combine."""

    def rule(equation: JaxprEqn) -> Iterator[AxisMap]:
        operands, results = _shapes(equation)
        dropped = np.atleast_1d(equation.params[parameter]).tolist()
        for new, old in enumerate(_others(len(operands[0]), dropped)):
            yield AxisMap(tuple(old if one else None for one in operands), (new,) * len(results))
        if combine:
            yield from (AxisMap((axis,), (None,), combine) for axis in dropped)

    return rule


def matmul(equation: JaxprEqn) -> Iterator[AxisMap]:
    """The result has the batch axes, then the left's free axes, then the right's."""
    (lhs, rhs), _ = _shapes(equation)
    summed, batch = equation.params["dimension_numbers"]
    kept: list[tuple[int | None, int | None]] = [
        *zip(*batch, strict=True),
        *((axis, None) for axis in _others(len(lhs), summed[0], batch[0])),
        *((None, axis) for axis in _others(len(rhs), summed[1], batch[1])),
    ]
    yield from (AxisMap(pair, (axis,)) for axis, pair in enumerate(kept))
    yield from (AxisMap(pair, (None,), Combine.SUM) for pair in zip(*summed, strict=True))


def convolution(equation: JaxprEqn) -> Iterator[AxisMap]:
    """The batch, the input features and the output features. In groups, whole groups."""
    params = equation.params
    lhs, rhs, out = params["dimension_numbers"]
    if params["batch_group_count"] == 1:
        yield AxisMap((lhs[0], None), (out[0],))
    if params["feature_group_count"] == 1:
        yield AxisMap((lhs[1], rhs[1]), (None,), Combine.SUM)
    if params["batch_group_count"] == params["feature_group_count"] == 1:
        yield AxisMap((None, rhs[0]), (out[1],))
    for count, grouped in ("feature_group_count", lhs[1]), ("batch_group_count", lhs[0]):
        if params[count] > 1:
            yield AxisMap((grouped, rhs[0]), (out[1],), length_at=(count, None))


def attention(equation: JaxprEqn) -> Iterator[AxisMap]:
    """The batch of cuDNN's kernels. The gradient of a bias that all examples share is summed."""
    if not equation.params["dropout_rate"]:
        operands, results = _shapes(equation)
        batch = operands[0][:1]
        ends = (tuple(0 if one[:1] == batch else None for one in x) for x in (operands, results))
        yield AxisMap(next(ends), next(ends), Combine.SUM)


def _indexing(
    table: Sequence[int],
    rows: Sequence[int],
    window_axes: Sequence[int],
    dropped: Sequence[int],
    batching: tuple[Sequence[int], Sequence[int]],
) -> Iterator[tuple[int | None, int | None, int]]:
    """The axes that a gather or a scatter shares among its table, indices and moved rows."""
    table_axis = dict(zip(batching[1], batching[0], strict=True))
    for index_axis, axis in enumerate(_others(len(rows), window_axes)):
        yield table_axis.get(index_axis), index_axis, axis
    for own, axis in zip(_others(len(table), dropped, batching[0]), window_axes, strict=True):
        if table[own] == rows[axis]:
            yield own, None, axis


def gather(equation: JaxprEqn) -> Iterator[AxisMap]:
    """The axes of the indices, and those that each slice spans."""
    (table, _), (rows,) = _shapes(equation)
    numbers = equation.params["dimension_numbers"]
    batching = numbers.operand_batching_dims, numbers.start_indices_batching_dims
    shared = _indexing(table, rows, numbers.offset_dims, numbers.collapsed_slice_dims, batching)
    for own, index, axis in shared:
        length_at = ("slice_sizes", own) if own is not None and index is None else None
        yield AxisMap((own, index), (axis,), length_at=length_at)


def scatter(equation: JaxprEqn) -> Iterator[AxisMap]:
    """The axes of the indices, and those that each update spans."""
    (table, _, rows), _ = _shapes(equation)
    numbers = equation.params["dimension_numbers"]
    batching = numbers.operand_batching_dims, numbers.scatter_indices_batching_dims
    windows = numbers.update_window_dims, numbers.inserted_window_dims
    for own, index, axis in _indexing(table, rows, *windows, batching):
        yield AxisMap((own, index, axis), (own,), Combine.IN_TURN if own is None else None)
