"""A step that can be split, and a plan's splits applied to it."""

import dataclasses
from collections.abc import Iterator, Sequence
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
from rematlab.split.graph import Body, Tensor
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

    def _batch_axes(self, batch_size: int | None) -> Iterator[tuple[Tensor, Cut]]:
        """The axes of arguments that could be the batch's, from the last argument on."""
        returned = {one.shape for one in self.graph.outputs}
        read = [one for one in self.graph.inputs[len(self.constants) :] if one in self.graph.uses]
        axes = [
            (tensor, Cut(axis, parts(self.shards.of_axis(tensor, axis))))
            for tensor in reversed(read)
            for axis, size in enumerate(tensor.shape)
            if (size == batch_size if batch_size else axis == 0)
        ]
        # Weights and other state have a result of their own shape.
        yield from [one for one in axes if one[0].shape not in returned] or axes

    def _with_microbatches(self, count: int | str, batch_size: int | None) -> "Program":
        """Split the batch: of the axes that could be it, the one that runs through most memory."""
        least = count if isinstance(count, int) else 1
        reaches: list[tuple[int, Tensor, Cut, Spread]] = []
        for batch, cut in self._batch_axes(batch_size):
            if not any(spread.cuts.get(batch) == cut for *_, spread in reaches):
                spread = Spread(self.graph, WayFinder(min(least, cut.span(batch)), self.shards, ()))
                spread.add(batch, cut)
                spread.run()
                reaches.append((sum(one.size for one in spread.cuts), batch, cut, spread))
        if not reaches:
            raise Unsupported("microbatches: no argument has an axis of the batch's size")
        _, batch, cut, spread = max(reaches, key=lambda one: one[0])
        pieces = count if isinstance(count, int) else cut.span(batch)
        if pieces > cut.span(batch):
            raise Unsupported(
                f"microbatches: is {pieces}, but each device has only {cut.span(batch)} examples"
            )
        if pieces == 1:
            return self
        made = (one for node in self.graph.nodes for one in node.results if one in spread.cuts)
        if seed := max(made, key=lambda one: one.size, default=None):
            operation, axis = self.graph.makers[seed].name, spread.cuts[seed].axis
            split = Split(operation=operation, shape=seed.shape, axis=axis, pieces=pieces)
            if program := self.with_split(split):
                return program
        raise Unsupported(
            f"microbatches: the step's work on its argument of shape {list(batch.shape)} cannot be "
            f"split along axis {cut.axis}. Use the policy auto, which tries other splits too"
        )

    @without_collecting()
    def run(self, arguments: Sequence[jax.Array]) -> list[jax.Array]:
        """The step's results, given the arrays among its arguments."""
        return evaluate(self.graph, self.shards, [*self.constants, *arguments])
