"""Updates each layer during the backward pass, so that the whole gradient never exists."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct

from rematlab.ir.scopes import STATE_SCOPE
from rematlab.remat.trees import put, take
from rematlab.workload import Tree

Update = Callable[[Tree, Tree, Tree, jax.Array], tuple[Tree, Tree]]
"""`update(params, opt_state, gradient_sum, totals) -> (params, opt_state)`."""


class Updates(struct.PyTreeNode):
    """A store that holds a stack's parameters and optimizer state, and updates them in place.

    Attributes:
        stacked: `(params, opt_state)` of all layers; in host memory when `streamed`.
        current: The same for the layer that is updated next. Were it sliced where it is used, the
            compiler could not order those reads before the write, and would copy the whole stack.
        totals: The loss sum and the weight.
    """

    stacked: tuple[Tree, Tree]
    depth: int = struct.field(pytree_node=False)
    update: Update = struct.field(pytree_node=False)
    streamed: bool = struct.field(pytree_node=False)
    current: Any = None
    totals: Any = None

    def begin(self, totals: jax.Array) -> Self:
        """Ready for the backward pass."""
        current = self._fetch(self.stacked, self.depth - 1)
        return self.replace(current=current, totals=totals)

    def read(self, index: Any) -> Tree:
        return self._fetch(self.stacked[0], index)

    def top(self, index: Any) -> Tree:
        return self.current[0]

    def write(self, index: Any, gradient: Tree) -> Self:
        params, opt_state = self.update(*self.current, gradient, self.totals)  # type: ignore[call-arg]
        updated = self._beside_stack((params, opt_state))
        stacked = put(self.stacked, self._beside_stack(index), updated)
        current = self._fetch(stacked, jnp.maximum(index - 1, 0))
        return self.replace(stacked=stacked, current=current)

    def _beside_stack(self, tree: Tree) -> Tree:
        return self._moved(tree, jax.memory.Space.Host)

    def _fetch(self, stacked: Tree, index: Any) -> Tree:
        return self._moved(take(stacked, self._beside_stack(index)), jax.memory.Space.Device)

    def _moved(self, tree: Tree, space: Any) -> Tree:
        with jax.named_scope(STATE_SCOPE):
            return jax.device_put(tree, space) if self.streamed else tree
