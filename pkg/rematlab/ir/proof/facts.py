"""What the proof in independence.py knows of how a value depends on the split axis.

An *entry* is one of the things that are split: an example, or a position. In a tensor that has the
split axis, each row along it belongs to one entry.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple


class Mixes(Exception):
    """An operation may let one entry depend on another, or on their number."""


def require(condition: object) -> None:
    """Raises Mixes unless the condition holds."""
    if not condition:
        raise Mixes


@dataclass(frozen=True, eq=False)
class Sorted:
    """The order that one sort gave the rows. Only values that came through that sort share it.

    Attributes:
        labels: Those of its key, if it has any; see `Fact`.
    """

    labels: object


Order = int | Sorted | None
"""Which entry each row belongs to.

A number says how many times the rows run through all entries: when positions are split,
`[batch, positions]` flattened has the order `batch`. None fits any order, as equal rows do.
"""


class Pointer(NamedTuple):
    """Marks integers that are numbers of rows, each of a row that belongs to its own entry.

    Attributes:
        rows: How many rows each entry has along the axis that they index.
        order: Of that axis. None for an `arange`, which fits the order that it is used in.
        is_permutation: Whether they name each row once.
        column: Where they stand in the last axis, if that holds other indices too.
    """

    rows: int
    order: Order = None
    is_permutation: bool = False
    column: int | None = None


class Fact(NamedTuple):
    """What holds of one value. By default it is the same whether the axis is split or not.

    Attributes:
        power: It is proportional to this power of the axis's size. None for a zero, which fits any.
        summed: Whether it holds a sum over the axis.
        order: Of its rows, if it has the axis.
        pointer: Set if it holds numbers of rows.
        is_offset: Whether it is the number of the part's first entry.
        constant: The number that all its elements equal, if that is known.
        labels: A token that is shared by arrays of the same non-negative integers, in any order.
        counts: The token of the labels that it counts, as `bincount` does.
        doubt: If nothing is known, the reason. That matters only if a result needs the value.
    """

    power: int | None = 0
    summed: bool = False
    order: Order = None
    pointer: Pointer | None = None
    is_offset: bool = False
    constant: complex | None = None
    labels: object = None
    counts: object = None
    doubt: str | None = None

    @property
    def is_data(self) -> bool:
        """Whether it does not tell where in the part an entry is."""
        return not (self.pointer or self.is_offset or self.doubt)

    @property
    def is_plain(self) -> bool:
        """Whether each entry has the same value, split or not."""
        return self.is_data and not (self.power or self.summed)

    def in_order(self, order: Order) -> "Fact":
        """The same value, where it meets rows of this order."""
        order, pointer = common_order([self.order, order]), self.pointer
        if pointer and pointer.order is None and order is not None:
            is_sorted = isinstance(order, Sorted)
            require(pointer.is_permutation if is_sorted else pointer.rows % order == 0)  # type: ignore[operator]
            pointer = pointer._replace(order=order)
        return self._replace(order=order, pointer=pointer)


def common_order(orders: Iterable[Order]) -> Order:
    """The one order of rows that meet."""
    found = set(orders) - {None}
    require(len(found) <= 1)
    return found.pop() if found else None


def added(facts: Iterable[Fact]) -> Fact:
    """What holds of a sum of these values, or of a choice among them, whatever their order."""
    facts = list(facts)
    powers = {fact.power for fact in facts} - {None}
    require(len(powers) <= 1 and all(fact.is_data for fact in facts))
    return Fact(powers.pop() if powers else None, any(fact.summed for fact in facts))


def either(one: Fact, other: Fact) -> Fact:
    """What holds of a value that may be either, as after a branch or at any trip of a loop."""
    if one == other or one.doubt:
        return one
    if other.doubt:
        return other
    return added([one, other])._replace(order=common_order([one.order, other.order]))
