"""Carries out of a trace the arrays that a function left in Python objects.

JAX itself carries only the leaves of a result, into new containers. A loss may also return a plain
dataclass, or add a metric to a dict that it was given.
"""

import types
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from rematlab.upstream.tracers import CurrentTrace
from rematlab.workload import Tree, is_nnx

LEAKED = (
    "rematlab.checkpoint cannot recompute a function from which an array leaks, as into a custom "
    "derivative that closes over it, or into an object that is not among the function's arguments. "
    "Pass the array as an argument, or return it"
)
_NOT_ENTERED = (type, types.ModuleType, jax.Array, np.ndarray)
Container = dict[Any, Any] | list[Any]


def _flatten(value: object) -> tuple[list[Any], jax.tree_util.PyTreeDef]:
    """Flatten only what cannot be changed in place, such as a tuple."""

    def is_changeable(x: object) -> bool:
        return isinstance(x, dict | list) or (hasattr(x, "__dict__") and not isinstance(x, tuple))

    return jax.tree.flatten(value, is_changeable)


def _places(root: Container) -> Iterator[tuple[Container, Any, list[Any]]]:
    """Yield `(container, key, leaves)` for each entry of a dict, list or object under the root."""
    waiting, seen = [root], {id(root)}
    while waiting:
        container = waiting.pop()
        for key, value in (
            container.items() if isinstance(container, dict) else enumerate(container)
        ):
            leaves = _flatten(value)[0]
            yield container, key, leaves
            for leaf in leaves:
                if id(leaf) not in seen and not (isinstance(leaf, _NOT_ENTERED) or is_nnx(leaf)):
                    seen.add(id(leaf))
                    both = leaf, getattr(leaf, "__dict__", None)
                    waiting += [one for one in both if isinstance(one, dict | list)]


class HeldArrays:
    """The tracers that a function left anywhere in its result or its arguments.

    Args:
        results: What the function returned. `restored` returns it.
        originals: By `id`, what to put in the place of the copies that the function was given.

    Attributes:
        arrays: Those tracers, each once. The traced function must return them.
    """

    def __init__(self, results: Tree, arguments: Tree, originals: dict[int, Tree]) -> None:
        self._trace = CurrentTrace()
        self._root, self._originals = [results, arguments], originals
        places = [one for one in _places(self._root) if any(map(self._is_replaced, one[2]))]
        self._places = [(container, key) for container, key, _ in places]
        leaves = jax.tree.leaves(results, lambda x: id(x) in originals)
        leaves += [leaf for *_, own in places for leaf in own]
        self.arrays = list({id(x): x for x in leaves if self._trace.owns(x)}.values())

    def _is_replaced(self, node: object) -> bool:
        return self._trace.owns(node) or id(node) in self._originals

    def restored(self, arrays: Sequence[jax.Array]) -> Tree:
        """Replace each of `self.arrays` by its value after the trace, and return the results."""
        new = dict(zip(map(id, self.arrays), arrays, strict=True)) | self._originals
        for container, key in self._places:
            leaves, structure = _flatten(container[key])
            container[key] = structure.unflatten([new.get(id(x), x) for x in leaves])

        def rebuilt(result: Tree) -> Tree:
            # A pytree that keeps its leaves out of reach, such as a new NNX object, is made anew.
            if any(map(self._trace.owns, jax.tree.leaves(result))):
                return jax.tree.map(lambda x: new.get(id(x), x), result)
            return result

        results = tuple(map(rebuilt, self._root[0]))
        self.arrays, self._root, self._places = [], [], []
        return results

    def expire_others(self) -> None:
        """Make the trace's remaining arrays raise Unsupported when they are used.

        JAX notices most uses itself. But `jax.grad` of such an array is zero, without a word.
        """
        self._trace.expire_tracers(LEAKED)
