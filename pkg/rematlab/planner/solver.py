"""The exact best choices for ranges of layers, at every budget at once."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

# Each range is a loop of its own in the program. A third gains less than one layer's time.
MAX_RANGES = 2


class Point(NamedTuple):
    """Something that can be done, and what it holds and takes."""

    bytes: float
    seconds: float
    what: Any = ()


def pareto(points: Iterable[Point]) -> list[Point]:
    """The points that no other beats in both, by rising bytes. Of equal ones, the first stays."""
    front: list[Point] = []
    for point in sorted(points, key=lambda point: (round(point.bytes), round(point.seconds, 12))):
        if not front or point.seconds < front[-1].seconds - 1e-12:
            front.append(point)
    return front


def best_ranges(costs: Sequence[Sequence[Point]], max_ranges: int = MAX_RANGES) -> list[Point]:
    """The Pareto front over all ways to cut layers into ranges, by dynamic programming.

    `costs[option][layer]` is what an option costs in one layer. Each result's `what` holds
    `(option, layers)` for each range.
    """
    depth = len(costs[0])
    held = [list(accumulate((one.bytes for one in row), initial=0.0)) for row in costs]
    taken = [list(accumulate((one.seconds for one in row), initial=0.0)) for row in costs]
    # For each number of layers, the front over the ways to cover them with the ranges so far.
    fronts = {0: [Point(0, 0)]}
    for left in reversed(range(max_ranges)):
        fronts = {0: fronts[0]} | {
            stop: pareto(
                Point(
                    before.bytes + held[option][stop] - held[option][start],
                    before.seconds + taken[option][stop] - taken[option][start],
                    (*before.what, (option, stop - start)),
                )
                for start, front in fronts.items()
                if start < stop
                for before in front
                for option in range(len(costs))
            )
            for stop in (range(1, depth + 1) if left else [depth])
        }
    return fronts[depth]
