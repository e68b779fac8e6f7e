"""The cost model of a user's whole step, from those of the functions that it checkpoints."""

import bisect
import math
from collections.abc import Iterator, Sequence

from scipy import optimize

from rematlab.analysis.compiler import Compiled
from rematlab.analysis.function_step import FunctionStep
from rematlab.analysis.roofline import Rates
from rematlab.ir.jaxprs import closed_over_bytes
from rematlab.remat.cut.graph import Graph
from rematlab.remat.trees import tree_bytes
from rematlab.search.segments.space import Shares, Space
from rematlab.search.solver import Cost
from rematlab.spec.plan import Cuts

# The bounds of `Shares.kept`.
KEPT_SHARES = (0.05, 4)


class StepModel:
    """The cost model of a whole step, fitted to the compiled step without recomputation.

    Attributes:
        plain_bytes: The temporaries of that step.
    """

    def __init__(
        self,
        graphs: Sequence[Graph],
        plain: FunctionStep,
        compiled: Compiled,
        rates: Rates,
        can_offload: bool,
    ) -> None:
        self._spaces = [Space(graph, rates, can_offload) for graph in graphs]
        argument_bytes = tree_bytes(plain.traced.jaxpr.in_avals)
        argument_bytes += closed_over_bytes(plain.traced.jaxpr)
        stats = compiled.stats
        devices = plain.placement.devices
        weights = stats.argument_size_in_bytes / max(argument_bytes, 1) if stats else 1 / devices
        temp_bytes = (
            stats.temp_size_in_bytes if stats else compiled.peak_bytes - weights * argument_bytes
        )

        def shares(graph: Graph, kept: float) -> Shares:
            # Inside a shard_map, shapes are those of one device.
            return Shares(1, 1, kept) if graph.is_per_device else Shares(1 / devices, weights, kept)

        def plain_bytes(kept: float) -> float:
            return max(space.plain_bytes(shares(space.graph, kept)) for space in self._spaces)

        # The count is close to a line in that share, so a few secant steps find it.
        low, high = KEPT_SHARES
        kept = low if plain_bytes(low) >= temp_bytes else high
        if kept == high and plain_bytes(high) > temp_bytes:
            kept = optimize.brentq(lambda k: plain_bytes(k) - temp_bytes, low, high, xtol=0.01)
        self.plain_bytes = plain_bytes(kept)
        self._shares = [shares(space.graph, kept) for space in self._spaces]

    def front(self, host_bytes: float = math.inf) -> list[Cost]:
        """By rising temporaries, the plans worth compiling that offload at most so many bytes.

        Several loops divide those bytes in proportion to what each could offload.
        """
        pairs = list(zip(self._spaces, self._shares, strict=True))
        most = sum(space.most_host_bytes(shares) for space, shares in pairs)
        share = min(host_bytes / max(most, 1), 1)
        return list(_together([space.front(own._replace(host=share)) for space, own in pairs]))

    def fields(self, point: Cost) -> dict[str, tuple[Cuts, ...]]:
        """Of the plan that a point of `front` stands for."""
        cuts = (space.cuts(own) for space, own in zip(self._spaces, point.choice, strict=True))
        return {"functions": tuple(cuts)}


def _together(fronts: list[list[Cost]]) -> Iterator[Cost]:
    """At each number of bytes, each function's fastest plan within it, or else its smallest."""
    for level in sorted({point.bytes for front in fronts for point in front}):
        places = (bisect.bisect_right(front, level, key=lambda p: p.bytes) for front in fronts)
        points = [front[max(place - 1, 0)] for front, place in zip(fronts, places, strict=True)]
        size, seconds = sum(p.bytes for p in points), sum(p.seconds for p in points)
        yield Cost(size, seconds, points, sum(p.host_bytes for p in points))
