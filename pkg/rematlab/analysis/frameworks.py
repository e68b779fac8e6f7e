"""Which checkpoint keeps the meaning of a user's function, by the framework that it runs in.

`jax.checkpoint` is right only for a pure function of arrays. Around one that makes or changes
modules, it can share one layer's weights among all, or lose the changes, without an error.
"""

import inspect
import sys
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import NamedTuple

from rematlab.analysis.callers import is_users

Stack = Sequence[CodeType]
"""The functions that were running when an operation was made, outermost first."""

_HAIKU, _LINEN, _NNX, _EQUINOX = "haiku", "flax.linen", "flax.nnx", "equinox"


class Checkpoint(NamedTuple):
    """What to wrap a function in, and how, if the obvious way would go wrong."""

    name: str
    how: str = ""


def _framework_of(code: CodeType) -> str | None:
    if is_users(code.co_filename):
        return None
    names = (_HAIKU, _LINEN, _NNX, _EQUINOX)
    return next((one for one in names if f"/{one.replace('.', '/')}/" in code.co_filename), None)


def _methods(base: type) -> Iterator[CodeType]:
    subclasses: list[type] = base.__subclasses__()
    for module_class in subclasses:
        functions = map(inspect.unwrap, filter(inspect.isfunction, vars(module_class).values()))
        yield from (one.__code__ for one in functions if inspect.isfunction(one))
        yield from _methods(module_class)


class Frameworks:
    """The frameworks that a step uses, told from the functions that ran in its forward pass."""

    def __init__(self, running: set[CodeType]) -> None:
        # A user's module may call nothing of its framework, so its class has to tell.
        self._owners = {
            method: name
            for name in (_LINEN, _NNX, _EQUINOX)
            if name in sys.modules
            for method in _methods(sys.modules[name].Module)
        }
        self._used = self._among(running)

    def _among(self, functions: set[CodeType]) -> set[str | None]:
        return {self._owners.get(code) or _framework_of(code) for code in functions}

    def checkpoint_for(self, function: CodeType, stacks: Sequence[Stack]) -> Checkpoint:
        """Choose the checkpoint for a function, from the call stacks of the step's operations."""
        parts = [(stack, stack.index(function)) for stack in stacks if function in stack]
        around = self._among({code for stack, place in parts for code in stack[:place]})
        within = self._among({code for stack, place in parts for code in stack[place + 1 :]})
        owner = self._owners.get(function)
        # Wrapping a Linen class renames its parameters, and NNX cannot wrap a class.
        as_method = f"Decorate its {function.co_name}" if function.co_name == "__call__" else ""
        # Outside of their `apply`, Haiku and Linen are pure.
        if _HAIKU in around:
            return Checkpoint("hk.remat", "Wrap it where it is called, inside hk.transform")
        if owner == _LINEN:
            return Checkpoint("nn.remat", as_method)
        if _LINEN in around and (_LINEN in within or function.co_freevars):
            return Checkpoint("nn.remat", "Pass it the module that calls it as its first argument")
        if owner == _NNX:
            return Checkpoint("nnx.remat", as_method)
        if _NNX in self._used:
            how = "Pass it the modules that it uses as arguments" if _NNX in within else ""
            return Checkpoint("nnx.remat", how)
        return Checkpoint("eqx.filter_checkpoint" if _EQUINOX in self._used else "jax.checkpoint")
