"""The schedule `reversible`: each block's input is rebuilt from its output.

Gomez et al., "The reversible residual network", 2017; Kitaev et al., "Reformer", 2020.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from jax import lax

from rematlab.remat.layer import Layer
from rematlab.remat.schedule import Backward, Held, Side, loop
from rematlab.remat.store import Store
from rematlab.workload import Tree


@dataclass(frozen=True)
class Reversing:
    """Holds the stack's output and nothing else."""

    layer: Layer
    depth: int
    unroll: bool

    def forward(self, store: Store, x: Tree, side: Side) -> tuple[Tree, Tree]:
        def body(x: Tree, index: Any, _: None) -> Any:
            return self.layer.apply(store.read(index), x, *side.at(index)), None

        y, _ = loop(body, x, self.depth, unroll=self.unroll)
        return y, y

    def backward(self, state: Backward, tape: Tree, side: Side) -> Backward:
        return self.rebuild(state, tape, side)[0]

    def rebuild(self, state: Backward, y: Tree, side: Side) -> tuple[Backward, Tree]:
        """The backward pass, and the stack's input as that pass saw it."""

        def body(carry: Any, index: Any, _: None) -> Any:
            state, y = carry
            # Unrolled, every input could otherwise be rebuilt before any gradient is taken.
            y, dy = lax.optimization_barrier((y, state.dx))
            d_params, (x, *rest) = self.layer.reverse(
                state.store.top(index), y, *side.at(index), dy
            )
            return (state.after(index, d_params, *rest), x), None

        return loop(body, (state, y), self.depth, unroll=self.unroll, reverse=True)[0]

    def held(self) -> Held:
        return Held(1, Counter())
