"""The cost model of one function: the memory and time of any chain of its segments."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rematlab.analysis.roofline import Rates
from rematlab.ir.jaxprs import variables
from rematlab.ir.sizes import size_bytes
from rematlab.remat.cut.graph import Graph
from rematlab.remat.policy import KEEP_ALL
from rematlab.search.segments.backward import Backward
from rematlab.search.segments.costs import SegmentCosts, equation_seconds
from rematlab.search.segments.loops import LoopCosts
from rematlab.search.segments.spans import Span
from rematlab.search.solver import Cost, Link, best_chains, in_series
from rematlab.spec.plan import Segment


class Shares(NamedTuple):
    """The factors that turn a jaxpr's sizes into bytes on one device.

    Attributes:
        activations: Of any tensor that the function makes, the part that is on the device.
        weights: The same for an argument, and so for its gradient.
        stored: Of what a backward pass reads, the part that the compiler stores. It fuses the rest.
        host: Of the most that each loop could offload, the part that the host has room for.
    """

    activations: float
    weights: float
    stored: float = 1
    host: float = 0


class FunctionCosts:
    """The costs of one function's segments. Segments that are alike are worked out once.

    Here a Segment's `piece` is the index of its first equation. The `choice` of a Link holds the
    fields of its Segments, and that of a Cost is a function that lists those of a whole chain.
    """

    def __init__(self, graph: Graph, rates: Rates) -> None:
        self.graph = graph
        self._backward = backward = Backward(graph.jaxpr, graph.differentiated)
        numbers: dict[object, int] = {}
        forms = map(self._form, range(len(graph.equations)))
        self._forms = [numbers.setdefault(form, len(numbers)) for form in forms]
        self._seconds = self._equation_seconds(rates)
        self._known: dict[tuple[int, ...], SegmentCosts] = {}
        self._fixed = {graph.starts[piece] for piece in graph.fixed}
        self._nested = {graph.starts[piece]: body for piece, body in graph.nested.items()}
        for at, body in self._nested.items():
            body.differentiated = backward.differentiated_in_body(graph.equations[at])
        self._loops = {
            (at, at + 1): LoopCosts(
                graph.equations[at], backward, backward.reads[at].inner_bytes, rates
            )
            for at in (graph.starts[piece] for piece in graph.loops)
        }

    def _form(self, index: int) -> object:
        """An equation's operation, shapes and wiring, whatever its place in the function."""
        graph, equation = self.graph, self.graph.equations[index]
        return (
            equation.primitive,
            equation.params.get("name"),
            self._backward.reads[index].inner_bytes,
            tuple(
                (index - graph.made_at.get(v, index), v.aval, v in self._backward.with_gradient)
                for v in variables(equation.invars)
            ),
            tuple((graph.last_read.get(v, index) - index, v.aval) for v in equation.outvars),
        )

    def _equation_seconds(self, rates: Rates) -> list[float]:
        graph, seconds = self.graph, []
        timed: dict[tuple[int, ...], list[float]] = {}
        for start, stop in itertools.pairwise(graph.starts):
            if (forms := tuple(self._forms[start:stop])) not in timed:
                timed[forms] = equation_seconds(graph.jaxpr, graph.equations[start:stop], rates)
            seconds += timed[forms]
        return seconds

    def _segment(self, span: Span) -> SegmentCosts:
        graph, run = self.graph, slice(*span)
        if (forms := tuple(self._forms[run])) not in self._known:
            own, reads = graph.equations[run], self._backward.reads[run]
            made = (var for equation in own for var in equation.outvars)
            handed_on = {var for var in made if graph.last_read.get(var, -1) >= run.stop}
            self._known[forms] = SegmentCosts(own, reads, self._seconds[run], handed_on)
        return self._known[forms]

    @functools.cached_property
    def _weight_gradient_bytes(self) -> np.ndarray:
        """For each equation, the arguments' gradients that exist once its derivative has run."""
        graph, sizes = self.graph, np.zeros(len(self.graph.equations))
        for var in graph.differentiated & graph.last_read.keys():
            sizes[graph.last_read[var]] += size_bytes(var)
        return sizes[::-1].cumsum()[::-1]

    def _on_device(self, ways: Iterable[Link], span: Span, shares: Shares) -> Iterator[Link]:
        """Add to some ways what the span holds under any of them, and scale them to one device."""
        run, segment, scale = slice(*span), self._segment(span), shares.activations
        gradient_bytes = scale * self._backward.gradient_bytes[run]
        gradient_bytes += shares.weights * self._weight_gradient_bytes[run]
        if loop := self._loops.get(span):
            read_bytes: Any = loop.workspace_bytes(shares.stored)
        else:
            read_bytes = shares.stored * segment.still_needed_bytes
        work_bytes = (scale * read_bytes + gradient_bytes).max()
        for way in ways:
            kept_bytes = scale * (segment.out_bytes + way.kept_bytes)
            yield Link(
                kept_bytes,
                max(kept_bytes, work_bytes + scale * way.peak_bytes),
                scale * way.seconds,
                tuple({"piece": span[0]} | fields for fields in way.choice),
                scale * way.host_bytes,
            )

    def _uniform_link(self, span: Span, keeps_all: bool, shares: Shares, group: int = 1) -> Link:
        """A span that keeps everything, or else nothing. `group` is for the steps of a loop."""
        if span[0] in self._nested:
            # Its body is planned as a function of its own.
            return Link(0, 0, 0, ({"piece": span[0], "save": KEEP_ALL.save},))
        if loop := self._loops.get(span):
            way = loop.uniform(keeps_all, group, shares.stored)
        elif keeps_all or span[0] in self._fixed:
            kept_bytes = shares.stored * self._segment(span).read_bytes
            way = Link(kept_bytes, 0, 0, ({"save": KEEP_ALL.save},))
        else:
            way = Link(0, 0, self._segment(span).saving(()).seconds, ({},))
        return next(self._on_device([way], span, shares))

    def _links(self, span: Span, shares: Shares, may_recompute: bool) -> list[Link]:
        """The ways to run a span. A loop's steps can be recomputed in any case."""
        if loop := self._loops.get(span):
            last = variables(self.graph.equations[span[0]].invars[-1:])
            is_weights = self.graph.made_at.keys().isdisjoint(last)
            copied = loop.stacked_bytes * (shares.weights / shares.activations if is_weights else 1)
            ways = loop.ways(shares.stored, shares.host, split_bytes=2 * copied)
            return list(self._on_device(ways, span, shares))
        links = [self._uniform_link(span, True, shares)]
        if may_recompute and span[0] not in self._fixed:
            # None offloads: outside a loop, that raised the peak that an H100's compiler gave.
            choices = self._segment(span).choices()
            ways = (
                Link(one.bytes, 0, one.seconds, ({"save": one.choice.save},)) for one in choices
            )
            links += self._on_device(ways, span, shares)
        return links

    def most_host_bytes(self, shares: Shares) -> float:
        """What the chain that offloads most keeps on the host."""
        return shares.activations * sum(loop.most_host_bytes() for loop in self._loops.values())

    def front(self, spans: Iterable[Span], kept: Iterable[Span], shares: Shares) -> list[Cost]:
        """The fastest chain of some spans for each peak, from the smallest.

        Args:
            spans: Those that may have a checkpoint.
            kept: Those that have none, unless they are loops.
        """
        links = {span: self._links(span, shares, False) for span in kept}
        links |= {span: self._links(span, shares, True) for span in spans}
        return best_chains(links, len(self.graph.equations))

    def cost_of(self, segments: Sequence[Segment], shares: Shares) -> Cost:
        """The cost of a given chain, in which each segment keeps everything or nothing."""
        bounds = [*(one.piece for one in segments), len(self.graph.equations)]
        spans, links, at = list(itertools.pairwise(bounds)), [], 0
        while at < len(spans):
            group = 1 if spans[at] in self._loops else segments[at].group
            members = spans[at : at + group]
            link = in_series(
                self._uniform_link(span, bool(one.save), shares, one.group)
                for span, one in zip(members, segments[at : at + group], strict=True)
            )
            if group > 1:
                # It keeps only its results, and runs its segments again for their inputs.
                whole = self._segment((members[0][0], members[-1][1]))
                link = link._replace(
                    kept_bytes=shares.activations * whole.out_bytes,
                    seconds=link.seconds + shares.activations * whole.forward_s,
                )
            links.append(link)
            at += group
        chain = in_series(links)
        return Cost(chain.peak_bytes, chain.seconds, lambda: chain.choice)
