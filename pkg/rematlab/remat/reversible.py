"""The schedule `reversible`: each block's input is rebuilt from its output.

Gomez et al., "The reversible residual network", 2017; Kitaev et al., "Reformer", 2020.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from rematlab.ir.jaxprs import dtypes_in
from rematlab.remat.layer import Layer
from rematlab.remat.schedule import Backward, Held, SideInputs, loop
from rematlab.remat.store import Store
from rematlab.remat.trees import add
from rematlab.spec.errors import Unsupported
from rematlab.workload import Tree


def _lost_in(total: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    """What rounding took from `total = a + b`, by Knuth's two-sum."""
    b_part = total - a
    return (a - (total - b_part)) + (b - b_part)


class Compensated(NamedTuple):
    """A running sum, with what rounding took from it, so that subtracting a term undoes it.

    A plain sum would rebuild each input a last bit off, and every layer below would magnify that.
    """

    value: Tree
    lost: Tree

    def plus(self, term: Tree) -> "Compensated":
        rough = add(self.value, term)
        lost = add(self.lost, jax.tree.map(_lost_in, rough, self.value, term))
        value = add(rough, lost)
        return Compensated(value, jax.tree.map(_lost_in, value, rough, lost))

    def minus(self, term: Tree) -> "Compensated":
        return self.plus(jax.tree.map(jnp.negative, term))


@dataclass(frozen=True)
class Reversing:
    """Holds the stack's output, what rounding took from it, and nothing else."""

    layer: Layer
    depth: int
    unroll: bool

    def forward(self, store: Store, x: Tree, side: SideInputs) -> tuple[Tree, Tree]:
        def body(x: Tree, index: Any, _: None) -> Any:
            return self.layer.advance(store.read(index), x, *side.at(index)), None

        start = tuple(Compensated(one, jax.tree.map(jnp.zeros_like, one)) for one in x)
        first = jax.make_jaxpr(lambda: body(start, 0, None))()
        if dtypes_in(first.jaxpr) & {"bfloat16", "float16"}:
            raise Unsupported(
                "schedule reversible: rebuilds each block's input from its output, which in 16 "
                "bits gives a wrong gradient. Use the policy `binomial`, whose memory does not "
                "grow with depth either, or compute in float32"
            )
        y, _ = loop(body, start, self.depth, unroll=self.unroll)
        return tuple(one.value for one in y), y

    def backward(self, state: Backward, tape: Tree, side: SideInputs) -> Backward:
        return self.rebuild(state, tape, side)[0]

    def rebuild(self, state: Backward, y: Tree, side: SideInputs) -> tuple[Backward, Tree]:
        """The backward pass, and the stack's input as that pass saw it."""

        def body(carry: Any, index: Any, _: None) -> Any:
            state, y = carry
            # Unrolled, every input could otherwise be rebuilt before any gradient is taken.
            y, dy = lax.optimization_barrier((y, state.dx))
            d_params, (x, *rest) = self.layer.reverse(
                state.store.top(index), y, *side.at(index), dy
            )
            return (state.after(index, d_params, *rest), x), None

        (state, x), _ = loop(body, (state, y), self.depth, unroll=self.unroll, reverse=True)
        return state, tuple(one.value for one in x)

    def held(self) -> Held:
        return Held(2, Counter())
