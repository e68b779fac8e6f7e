"""A step that can be split, and a plan's splits applied to it."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr

from rematlab.ir.dimensions import parts
from rematlab.runtime.collector import without_collecting
from rematlab.spec.errors import OtherFunction, Unsupported, quote
from rematlab.spec.plan import Plan, Split
from rematlab.split.building import graph_of
from rematlab.split.evaluate import evaluate
from rematlab.split.graph import Body
from rematlab.split.loops import with_loops
from rematlab.split.regions import Region, Spread, WayFinder
from rematlab.split.shards import Shards
from rematlab.split.ways import Cut


@dataclass(frozen=True, eq=False)
class Program:
    """The graph of a whole step, with the loops of some splits.

    Attributes:
        constants: The arrays that the step closes over, which are the graph's first inputs.
    """

    graph: Body
    shards: Shards
    constants: Sequence[Any]
    splits: tuple[Split, ...] = ()

    @classmethod
    @without_collecting()
    def of(
        cls, closed: ClosedJaxpr, shardings: Sequence[jax.NamedSharding | None] | None = None
    ) -> "Program":
        """A jaxpr without splits. On several devices, give a sharding or None for each input."""
        graph, every = graph_of(closed), [None] * len(closed.consts) + list(shardings or ())
        return cls(graph, Shards(graph, () if shardings is None else every), closed.consts)

    def with_split(self, split: Split) -> "Program | None":
        """The program with one more split, or None if that makes no loop."""
        graph = with_loops(self.graph, split, len(self.splits), self.shards)
        if graph is self.graph:
            return None
        return dataclasses.replace(self, graph=graph, splits=(*self.splits, split))

    def regions(self, number: int) -> list[Region]:
        """The regions that one of its splits has put into loops."""
        every = {id(node.region): node.region for node in self.graph.every_node() if node.region}
        return [region for region in every.values() if region.number == number]

    @without_collecting()
    def under(self, plan: Plan, batch_size: int | None = None) -> "Program":
        """The program with a plan's microbatches and splits.

        Raises:
            OtherFunction: If a split was made for another step.
            Unsupported: If the batch cannot be split.
        """
        program: Program | None = self
        if plan.microbatches != 1:
            program = self._with_microbatches(plan.microbatches, batch_size)
        for place, split in enumerate(plan.splits):
            if not (program := program and program.with_split(split)):
                raise OtherFunction(
                    f"plan {quote(plan.name)} does not match this step: splits[{place}] needs a "
                    f"result of {split.operation} with the shape {list(split.shape)}, whose axis "
                    f"{split.axis} can be split. It was made for another model or other shapes. "
                    "Plan again with rematlab.jit(step).plan(*args)"
                )
        assert program
        return program

    def _with_microbatches(self, count: int | str, batch_size: int | None) -> "Program":
        """Split the last argument with an axis of the batch's size; by default its first axis."""
        arguments = reversed(self.graph.inputs[len(self.constants) :])
        read = (one for one in arguments if one.shape and one in self.graph.uses)
        batch = next((one for one in read if not batch_size or batch_size in one.shape), None)
        if not batch:
            raise Unsupported("microbatches: no argument has an axis of the batch's size")
        batch_axis = batch.shape.index(batch_size) if batch_size else 0
        cut = Cut(batch_axis, parts(self.shards.of_axis(batch, batch_axis)))
        pieces = count if isinstance(count, int) else cut.span(batch)
        if pieces > cut.span(batch):
            raise Unsupported(
                f"microbatches: is {pieces}, but each device has only {cut.span(batch)} examples"
            )
        if pieces == 1:
            return self
        spread = Spread(self.graph, WayFinder(pieces, self.shards, ()))
        spread.add(batch, cut)
        spread.run()
        made = (one for node in self.graph.nodes for one in node.results if one in spread.cuts)
        if seed := max(made, key=lambda one: one.size, default=None):
            operation, axis = self.graph.makers[seed].name, spread.cuts[seed].axis
            split = Split(operation=operation, shape=seed.shape, axis=axis, pieces=pieces)
            if program := self.with_split(split):
                return program
        raise Unsupported(
            f"microbatches: the step's work on its argument of shape {list(batch.shape)} cannot be "
            f"split along axis {batch_axis}. Use the policy auto, which tries the other axes too"
        )

    @without_collecting()
    def run(self, arguments: Sequence[jax.Array]) -> list[jax.Array]:
        """The step's results, given the arrays among its arguments."""
        return evaluate(self.graph, self.shards, [*self.constants, *arguments])
