"""The schedule `binomial`: the fewest forward steps for a given number of snapshots.

Griewank, "Achieving logarithmic growth of temporal and spatial complexity in reverse automatic
differentiation", 1992. The order is worked out in Python and run as one scan over a table.
"""

import functools
import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from rematlab.ir.scopes import TRIPS_SCOPE
from rematlab.remat.layer import Layer
from rematlab.remat.schedule import Backward, Held, SideInputs
from rematlab.remat.store import Store
from rematlab.remat.trees import put, take
from rematlab.workload import Tree


@functools.cache
def extra_steps(layers: int, snapshots: int) -> int:
    """The least number of forward steps beside the differentiated ones."""
    repeats = 0
    while math.comb(snapshots + repeats, snapshots) < layers:
        repeats += 1
    return repeats * layers - math.comb(snapshots + repeats, snapshots + 1)


def _next_snapshot(layers: int, snapshots: int) -> int:
    """How far to advance before the next snapshot. With none to spare, that is all the way."""
    if snapshots == 1:
        return layers - 1
    return min(
        range(1, layers),
        key=lambda n: n + extra_steps(layers - n, snapshots - 1) + extra_steps(n, snapshots),
    )


def timetable(layers: int, snapshots: int) -> tuple[np.ndarray, np.ndarray]:
    """For each layer: where to restart to reach its input, and the inputs held on arrival.

    Held inputs are in rising order, padded with `layers`. The last slot is for work in progress.
    """
    restarts = np.zeros(layers, np.int32)
    holds = np.full((layers, snapshots + 1), layers, np.int32)
    held = [0]
    for layer in reversed(range(layers)):
        restarts[layer] = held[-1]
        while held[-1] < layer:
            held.append(held[-1] + _next_snapshot(layer + 1 - held[-1], snapshots + 1 - len(held)))
        holds[layer, : len(held)] = held
        held.pop()
    return restarts, holds


@dataclass(frozen=True)
class Binomial:
    """Holds at most `snapshots` block inputs, the stack's own input among them."""

    layer: Layer
    depth: int
    snapshots: int

    @property
    def _slots(self) -> int:
        return min(self.snapshots + 1, self.depth)

    @functools.cached_property
    def _table(self) -> tuple[np.ndarray, np.ndarray]:
        return timetable(self.depth, self._slots - 1)

    def forward(self, store: Store, x: Tree, side: SideInputs) -> tuple[Tree, Tree]:
        last = self.depth - 1
        slots = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (self._slots, *leaf.shape)), x)
        advance = functools.partial(self._advance, store, side, self._table[1][last])
        x, slots = lax.fori_loop(0, last, advance, (x, slots))
        return self.layer.apply(store.read(last), x, *side.at(last)), slots

    def backward(self, state: Backward, tape: Tree, side: SideInputs) -> Backward:
        layers = np.arange(self.depth, dtype=np.int32)
        # The forward pass has already gone as far as the last layer.
        restarts = np.append(self._table[0][:-1], layers[-1])
        scope = TRIPS_SCOPE.format(total=(layers - restarts).sum(), calls=self.depth)

        def body(carry: Any, row: Any) -> Any:
            (state, slots), (index, restart, held) = carry, row
            advance = functools.partial(self._advance, state.store, side, held)
            x = take(slots, (held < restart).sum())
            with jax.named_scope(scope):
                x, slots = lax.fori_loop(restart, index, advance, (x, slots))
            params = state.store.top(index)
            d_params, (_, *rest) = self.layer.through(params, x, *side.at(index), state.dx)
            return (state.after(index, d_params, *rest), slots), None

        rows = (layers, restarts, self._table[1])
        return lax.scan(body, (state, tape), rows, reverse=True)[0][0]

    def held(self) -> Held:
        return Held(self._slots, Counter())

    def _advance(self, store: Store, side: SideInputs, held: Any, index: Any, carry: Any) -> Any:
        # Every result goes to the slot of the next snapshot; the last one written there stays.
        y = self.layer.apply(store.read(index), carry[0], *side.at(index))
        return y, put(carry[1], (jnp.asarray(held) <= index).sum(), y)
