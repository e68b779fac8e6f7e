"""Where a schedule gets each layer's parameters, and what becomes of their gradient."""

from typing import Any, NamedTuple, Protocol

from rematlab.remat.trees import add, put, take
from rematlab.workload import Tree


class Store(Protocol):
    """A pytree that is carried through the backward pass, which goes from the last layer down."""

    def read(self, index: Any) -> Tree:
        """The parameters of a layer whose gradient has not been written yet."""

    def top(self, index: Any) -> Tree:
        """The same, for the layer whose gradient is written next."""

    def write(self, index: Any, gradient: Tree) -> "Store":
        """Take that layer's gradient."""


class Gradients(NamedTuple):
    """Adds each layer's gradient to a stacked total, in place."""

    params: Tree
    total: Tree

    def read(self, index: Any) -> Tree:
        return take(self.params, index)

    def top(self, index: Any) -> Tree:
        return self.read(index)

    def write(self, index: Any, gradient: Tree) -> "Gradients":
        summed = add(take(self.total, index), gradient)
        return self._replace(total=put(self.total, index, summed))
