"""The schedules `layerwise` and `sqrt`: layers in nested loops.

Each run of equal layers, and each repeating pattern of runs, is one loop. So the program's size
follows the plan's variety, not the stack's depth.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from jax import lax

from rematlab.remat.layer import Layer
from rematlab.remat.schedule import Backward, Held, SideInputs, loop
from rematlab.remat.store import Store
from rematlab.spec.plan import Choice
from rematlab.workload import Tree

MAX_PATTERN_RUNS = 16


@dataclass(frozen=True)
class Repeat:
    """Some nodes in a row, `count` times."""

    count: int
    nodes: tuple["Node", ...]


@dataclass(frozen=True)
class Segment:
    """Layers of which the forward pass keeps the first input only."""

    inside: Repeat


Node = Choice | Repeat | Segment


def _size(node: Node) -> int:
    if isinstance(node, Segment):
        return _size(node.inside)
    return node.count * sum(map(_size, node.nodes)) if isinstance(node, Repeat) else 1


def compress(nodes: Sequence[Node]) -> Repeat:
    """The same sequence, with runs and repeating patterns as loops."""
    runs = [Repeat(len(list(group)), (node,)) for node, group in itertools.groupby(nodes)]
    parts: list[Node] = []
    while runs:
        count, period = 1, 1
        for length in range(2, min(MAX_PATTERN_RUNS, len(runs) // 2) + 1):
            repeats = 1
            while runs[repeats * length : (repeats + 1) * length] == runs[:length]:
                repeats += 1
            if repeats > 1 and repeats * length > count * period:
                count, period = repeats, length
        parts.append(Repeat(count, tuple(runs[:period])))
        runs = runs[count * period :]
    return Repeat(1, tuple(parts))


def sqrt_length(depth: int) -> int:
    """How many layers the schedule `sqrt` puts under one checkpoint: ⌈√depth⌉."""
    return math.isqrt(depth - 1) + 1


def in_segments(choices: Sequence[Choice]) -> Repeat:
    """About √depth segments of √depth layers. The last layers are needed first, so are recorded."""
    length = sqrt_length(len(choices))
    groups = [choices[start : start + length] for start in range(0, len(choices), length)]
    return compress([*(Segment(compress(group)) for group in groups[:-1]), *groups[-1]])


@dataclass(frozen=True)
class Nested:
    """Runs a tree of nodes."""

    root: Repeat
    layer: Callable[[Choice], Layer]
    unroll: bool

    def forward(self, store: Store, x: Tree, side: SideInputs) -> tuple[Tree, Tree]:
        return self._record(self.root, 0, store, x, side)

    def backward(self, state: Backward, tape: Tree, side: SideInputs) -> Backward:
        return self._pull(self.root, 0, state, tape, side)

    def held(self) -> Held:
        def leaves(node: Node) -> list[Node]:
            if not isinstance(node, Repeat):
                return [node]
            return [leaf for child in node.nodes for leaf in leaves(child)] * node.count

        recorded = Counter(leaf for leaf in leaves(self.root) if isinstance(leaf, Choice))
        return Held(len(leaves(self.root)) - recorded.total(), recorded)

    def _record(self, node: Node, first: Any, store: Store, x: Tree, side: SideInputs) -> Any:
        if isinstance(node, Choice):
            return self.layer(node).record(store.read(first), x, *side.at(first))
        if isinstance(node, Segment):
            layer = self.layer(Choice((), ()))

            def advance(x: Tree, index: Any, _: None) -> Any:
                return layer.apply(store.read(first + index), x, *side.at(first + index)), None

            return loop(advance, x, _size(node), unroll=self.unroll)[0], x

        def body(x: Tree, index: Any, _: None) -> Any:
            tapes = []
            for child, start in self._children(node, first, index):
                x, tape = self._record(child, start, store, x, side)
                tapes.append(tape)
            return x, tapes

        return loop(body, x, node.count, unroll=self.unroll)

    def _pull(
        self, node: Node, first: Any, state: Backward, tape: Tree, side: SideInputs
    ) -> Backward:
        if isinstance(node, Choice):
            if self.layer(node).gathered and isinstance(first, int):
                # Outside a loop, this gather would be merged with the forward pass's.
                state = lax.optimization_barrier(state)
            params = state.store.top(first)
            d_params, rest = self.layer(node).pull(params, tape, *side.at(first), state.dx)
            return state.after(first, d_params, *rest)
        if isinstance(node, Segment):
            # Tied to the gradient, this forward pass cannot be merged with the first or run early.
            x, dx = lax.optimization_barrier((tape, state.dx))
            _, inside = self._record(node.inside, first, state.store, x, side)
            return self._pull(node.inside, first, state._replace(dx=dx), inside, side)

        def body(state: Backward, index: Any, tapes: Any) -> Any:
            children = zip(self._children(node, first, index), tapes, strict=True)
            for (child, start), tape in reversed(list(children)):
                state = self._pull(child, start, state, tape, side)
            return state, None

        return loop(body, state, node.count, tape, unroll=self.unroll, reverse=True)[0]

    @staticmethod
    def _children(node: Repeat, first: Any, index: Any) -> list[tuple[Node, Any]]:
        """The nodes of one repetition, each with the index of its first layer."""
        *offsets, period = itertools.accumulate(map(_size, node.nodes), initial=0)
        start = first + index * period
        return [(child, start + offset) for child, offset in zip(node.nodes, offsets, strict=True)]
