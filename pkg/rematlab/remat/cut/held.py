"""Finds the traced arrays that a function left in Python objects, and puts others in their place.

JAX carries arrays out of a trace only as leaves of a pytree. A loss may also return a plain
dataclass, or add a metric to a dict that it was given.
"""

import gc
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import take_current_trace

from rematlab.remat.cut.objects import is_nnx
from rematlab.spec.errors import Unsupported
from rematlab.workload import Tree

_NOT_ENTERED = (type, types.ModuleType, str, bytes, int, float, jax.Array, np.ndarray)


def _leaves(value: object) -> tuple[list[Any], jax.tree_util.PyTreeDef]:
    """Flatten only what cannot be changed in place, such as a tuple."""
    return jax.tree.flatten(value, lambda x: isinstance(x, dict | list) or hasattr(x, "__dict__"))


def _containers(roots: Sequence[object]) -> Iterator[dict[Any, Any] | list[Any]]:
    """Each dict, list and object's dict of attributes that the roots lead to, once."""
    waiting, seen = list(roots), set()
    while waiting:
        for node in _leaves(waiting.pop())[0]:
            if id(node) in seen or isinstance(node, _NOT_ENTERED) or is_nnx(node):
                continue
            seen.add(id(node))
            container = node if isinstance(node, dict | list) else getattr(node, "__dict__", {})
            yield container
            waiting += container.values() if isinstance(container, dict) else container


def closed_over_containers(function: Callable[..., Tree]) -> list[object]:
    """The dicts and lists that a plain function names, beside its arguments."""
    if not isinstance(function, types.FunctionType):
        return []
    named = [function.__globals__.get(name) for name in function.__code__.co_names]
    named += gc.get_referents(*function.__closure__ or ())
    return [one for one in named if isinstance(one, dict | list)]


class HeldArrays:
    """The current trace's arrays in the containers that some roots lead to.

    Attributes:
        arrays: For the trace to return. `replace` takes what comes of them.
    """

    def __init__(self, roots: Sequence[object]) -> None:
        with take_current_trace() as trace:
            self._trace = trace
        self.arrays: list[jax.Array] = []
        self._places: list[tuple[Any, object]] = []
        for container in _containers(roots):
            for key, value in (
                container.items() if isinstance(container, dict) else enumerate(container)
            ):
                if own := list(filter(self._is_of_trace, _leaves(value)[0])):
                    self.arrays += own
                    self._places.append((container, key))

    def _is_of_trace(self, node: object) -> bool:
        return isinstance(node, jax.core.Tracer) and node._trace is self._trace

    def replace(self, arrays: Iterator[jax.Array]) -> None:
        """After the trace: put the next of these in the place of each of `self.arrays`."""
        for container, key in self._places:
            leaves, structure = _leaves(container[key])
            new = [next(arrays) if self._is_of_trace(x) else x for x in leaves]
            container[key] = structure.unflatten(new)

    def refuse_remaining(self, result: object) -> None:
        """Raise Unsupported if a result still holds an array of the trace, as a closure can."""
        waiting, seen = [result], set()
        while waiting:
            if self._is_of_trace(node := waiting.pop()):
                raise Unsupported(
                    f"rematlab.checkpoint: the function returns a {type(result).__name__} that "
                    "hides an array, which would lose its gradient. Return arrays in a tuple, a "
                    "dict or a dataclass without slots, or register the class as a pytree"
                )
            if id(node) not in seen and not isinstance(node, _NOT_ENTERED):
                seen.add(id(node))
                if isinstance(node, types.FunctionType):
                    waiting += [node.__closure__, node.__defaults__, node.__kwdefaults__]
                else:
                    waiting += gc.get_referents(node)
