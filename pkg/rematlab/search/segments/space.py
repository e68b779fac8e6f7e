"""The cost model of one function: every segment worth trying, and the best chains of them."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jax.extend.core import Var

from rematlab.analysis.roofline import Rates
from rematlab.ir.jaxprs import size_bytes, variables
from rematlab.remat.cut.graph import Graph
from rematlab.remat.cut.stored import to_store
from rematlab.remat.policy import KEEP_ALL
from rematlab.search.segments.costs import SegmentCosts, equation_seconds
from rematlab.search.segments.loops import LoopCosts
from rematlab.search.segments.reads import differentiated_in_body, reads_of, stored, with_gradient
from rematlab.search.solver import Cost, Link, best_chains
from rematlab.spec.plan import Cuts, Segment

# A segment is up to so many pieces, or one of these numbers of whole blocks.
MAX_PIECES = 3
BLOCK_COUNTS = (1, 2, 3, 4, 8, 16)
# Beside what it reads, a backward pass holds gradients of about so many of its largest tensors.
LIVE_GRADIENTS = 1.5


class Shares(NamedTuple):
    """From a jaxpr's sizes to bytes on one device.

    Attributes:
        activations: Of any tensor that the function makes.
        weights: Of an argument, and so of its gradient.
        kept: Of what a backward pass reads by our count, the part that the compiler stores.
        host: Of the most that each loop could offload, the part that the host has room for.
    """

    activations: float
    weights: float
    kept: float = 1
    host: float = 1


class Space:
    """One function's segments. Segments that are alike are worked out once."""

    def __init__(self, graph: Graph, rates: Rates, can_offload: bool) -> None:
        self.graph = graph
        self._host_bandwidth = rates.host_bandwidth if can_offload else None
        self._reads = reads_of(graph.jaxpr, graph.differentiated)
        self._stored = stored(graph.jaxpr, [var for one in self._reads for var in one.tensors])
        self._known: dict[object, SegmentCosts] = {}
        self._kinds, self._seconds = self._time_pieces(rates)
        active = with_gradient(graph.jaxpr, graph.differentiated)
        self._loops = {p: LoopCosts(graph.between(p, p + 1)[0], active, rates) for p in graph.loops}
        for piece, body in graph.nested.items():
            body.differentiated = differentiated_in_body(graph.between(piece, piece + 1)[0], active)
        self._costs = functools.cache(self._segment_costs)

    def _time_pieces(self, rates: Rates) -> tuple[list[int], list[float]]:
        """A number for each piece that is equal for like ones, and each equation's seconds."""
        graph, kinds, seconds = self.graph, [], []
        timed: dict[object, tuple[int, list[float]]] = {}
        for piece in range(graph.pieces):
            own = graph.between(piece, piece + 1)
            form = tuple(map(self._form, range(*graph.starts[piece : piece + 2])))
            if form not in timed:
                timed[form] = len(timed), equation_seconds(graph.jaxpr, own, rates)
            kinds.append(timed[form][0])
            seconds += timed[form][1]
        return kinds, seconds

    def _form(self, index: int) -> object:
        """An equation's operation, shapes and wiring, whatever its place in the function."""
        graph, equation = self.graph, self.graph.equations[index]
        return (
            equation.primitive,
            equation.params.get("name"),
            self._reads[index].inner_bytes,
            tuple(
                (index - graph.made_at.get(v, index), v.aval) for v in variables(equation.invars)
            ),
            tuple((graph.last_read.get(v, index) - index, v.aval) for v in equation.outvars),
        )

    def _made(self, first: int, stop: int) -> Iterator[Var]:
        return (var for equation in self.graph.between(first, stop) for var in equation.outvars)

    def _segment_costs(self, first: int, stop: int) -> SegmentCosts:
        kinds, graph = tuple(self._kinds[first:stop]), self.graph
        if kinds not in self._known:
            own = slice(graph.starts[first], graph.starts[stop])
            later = {v for v in self._made(first, stop) if graph.last_read.get(v, -1) >= own.stop}
            part = graph.part(first, stop)
            self._known[kinds] = SegmentCosts(part, self._reads[own], self._seconds[own], later)
        return self._known[kinds]

    @functools.cached_property
    def _read_bytes(self) -> np.ndarray:
        """Before each piece, the sum of what any backward pass reads of the earlier ones."""
        per_equation = [
            sum(size_bytes(var) for var in equation.outvars if var in self._stored)
            + reads.inner_bytes
            for equation, reads in zip(self.graph.equations, self._reads, strict=True)
        ]
        return np.cumsum([0, *per_equation])[self.graph.starts]

    @functools.cached_property
    def _gradient_bytes(self) -> np.ndarray:
        """For each piece, the gradients that exist when its backward pass ends."""
        graph, sizes = self.graph, np.zeros(len(self.graph.equations) + 1)
        for var in graph.differentiated:
            if var in graph.last_read:
                sizes[graph.last_read[var]] += size_bytes(var)
        return sizes[::-1].cumsum()[::-1][graph.starts]

    def _spans(self) -> list[tuple[int, int]]:
        """The runs of pieces that are tried as a segment."""
        graph, blocks = self.graph, self.graph.blocks
        spans = {(a, a + n) for n in range(1, MAX_PIECES + 1) for a in range(graph.pieces - n + 1)}
        for count in BLOCK_COUNTS:
            starts = range(0, len(blocks) - count, 1 if count <= 4 else count // 2)
            spans |= {(blocks[start], blocks[start + count]) for start in starts}
        spans = {(a, b) for a, b in spans if b == a + 1 or graph.alone.isdisjoint(range(a, b))}
        return sorted(spans)

    def _ways(self, first: int, stop: int, shares: Shares) -> Iterator[Link]:
        """The ways to run some pieces as one segment, in a jaxpr's sizes, without gradients."""
        if first in self.graph.nested:
            yield Link(0, 0, 0, ({"save": KEEP_ALL.save},))
            return
        costs = self._costs(first, stop)
        if first in self._loops and stop == first + 1:
            loop = self._loops[first]
            (scan,) = self.graph.between(first, stop)
            is_weights = not any(var in self.graph.made_at for var in variables(scan.invars[-1:]))
            split = (
                2 * loop.stacked_bytes * (shares.weights / shares.activations if is_weights else 1)
            )
            work = costs.out_bytes + self._workspace(loop.step, shares)
            for way in loop.ways(shares.kept, self._host_bandwidth, split, shares.host):
                yield way._replace(kept=way.kept + costs.out_bytes, peak=way.peak + work)
            return
        kept = shares.kept * (self._read_bytes[stop] - self._read_bytes[first])
        kept = max(kept, costs.out_bytes)
        yield Link(kept, kept + LIVE_GRADIENTS * costs.largest_bytes, 0, ({"save": KEEP_ALL.save},))
        if first not in self.graph.fixed:
            work = costs.out_bytes + self._workspace(costs, shares)
            # Outside a loop, offloading raised the peak that the compiler gave for an H100.
            for size, seconds, (save, offload), _ in costs.choices():
                fields = {"save": save, "offload": offload}
                yield Link(
                    costs.out_bytes + size, max(work, costs.out_bytes + size), seconds, (fields,)
                )

    @staticmethod
    def _workspace(costs: SegmentCosts, shares: Shares) -> float:
        return shares.kept * costs.read_bytes + LIVE_GRADIENTS * costs.largest_bytes

    def _links(self, first: int, stop: int, shares: Shares) -> list[Link]:
        gradients = shares.weights * self._gradient_bytes[first]
        return [
            Link(
                shares.activations * way.kept,
                shares.activations * way.peak + gradients,
                shares.activations * way.seconds,
                (first, way.choice),
                shares.activations * way.host_bytes,
            )
            for way in self._ways(first, stop, shares)
        ]

    def most_host_bytes(self, shares: Shares) -> float:
        """What the plan that offloads most keeps on the host."""
        sizes = (loop.most_host_bytes(self._host_bandwidth) for loop in self._loops.values())
        return shares.activations * sum(sizes)

    def plain_bytes(self, shares: Shares) -> float:
        """The peak if nothing is computed again."""
        held = peak = 0.0
        for first, stop in itertools.pairwise(self.graph.blocks):
            free = (link for link in self._links(first, stop, shares) if not link.seconds)
            link = max(free, key=lambda one: (len(one.choice[1]) == 1, one.kept))
            held, peak = held + link.kept, max(peak, held + link.peak)
        return peak

    def front(self, shares: Shares) -> list[Cost]:
        """By rising bytes, the fastest chains of segments. `cuts` turns one into a plan's entry."""
        links = {span: self._links(*span, shares) for span in self._spans()}
        return best_chains(links, self.graph.pieces)

    def cuts(self, point: Cost) -> Cuts:
        """The segments of a point of `front`. Neighbours that keep everything become one."""
        segments: list[Segment] = []
        alone = self.graph.loops | self.graph.fixed
        for piece, ranges in point.choice():
            for segment in (Segment(piece=piece, **fields) for fields in ranges):
                pair = [*segments[-1:], segment]
                are_plain = all(
                    one.save == KEEP_ALL.save and one.piece not in alone for one in pair
                )
                if not (segments and are_plain):
                    segments.append(segment)
        return to_store(self.graph, segments)
