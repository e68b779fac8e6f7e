"""What all schedules share: the operations they offer, and the state of a backward pass."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import lax

from rematlab.remat.store import Store
from rematlab.remat.trees import add
from rematlab.spec.plan import Choice
from rematlab.workload import Context, Tree


class SideInputs(NamedTuple):
    """What every layer of a stack reads. `ctx.layer` is the index of the stack's first layer."""

    shared: Tree
    ctx: Context

    def at(self, index: Any) -> tuple[Tree, Context]:
        """The last two arguments of one layer's block."""
        return self.shared, self.ctx._replace(layer=self.ctx.layer + index)


class Backward(NamedTuple):
    """The backward pass, between two layers."""

    store: Store
    dx: Tree
    d_shared: Tree

    def after(self, index: Any, d_params: Tree, dx: Tree, d_shared: Tree) -> "Backward":
        """The state one layer further down."""
        return Backward(self.store.write(index, d_params), dx, add(self.d_shared, d_shared))


class Held(NamedTuple):
    """What a schedule holds when its forward pass ends: bare block inputs, and recorded layers."""

    inputs: int
    recorded: Counter[Choice]


class Schedule(Protocol):
    """An order in which to run a stack's layers forward and backward."""

    def forward(self, store: Store, x: Tree, side: SideInputs) -> tuple[Tree, Tree]:
        """The stack's output, and a tape for `backward`."""

    def backward(self, state: Backward, tape: Tree, side: SideInputs) -> Backward:
        """Write every layer's gradient to the store, from the last layer down."""

    def held(self) -> Held:
        """What is on the tape."""


def loop(
    body: Callable[[Any, Any, Any], Any],
    carry: Any,
    count: int,
    tapes: Any = None,
    *,
    unroll: bool,
    reverse: bool = False,
) -> Any:
    """`body(carry, index, tape) -> (carry, tape)` for each index, as a scan or unrolled."""
    if not unroll and count > 1:
        inputs = (jnp.arange(count, dtype=jnp.int32), tapes)
        return lax.scan(lambda carry, one: body(carry, *one), carry, inputs, reverse=reverse)
    outs = [None] * count
    for index in reversed(range(count)) if reverse else range(count):
        carry, outs[index] = body(carry, index, None if tapes is None else tapes[index])
    return carry, outs
