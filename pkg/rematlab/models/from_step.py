"""`rematlab.from_step`: a whole train step of the user's, as a model of the grid."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass

import jax

from rematlab.spec.errors import InputError
from rematlab.workload import Tree

MakeArgs = Callable[[jax.Array, int], tuple[Tree, ...]]


@dataclass(frozen=True)
class FromStep:
    """What `from_step` returns. The attributes are its arguments."""

    step: Callable[..., Tree]
    make_args: MakeArgs


def check_call(name: str, function: Callable[..., Tree], count: int, remedy: str) -> None:
    """Raise InputError if the function cannot be called with so many arguments."""
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError as error:
        raise InputError(f"{name}: {error}. {remedy}") from None


def from_step(step: Callable[..., Tree], make_args: MakeArgs) -> FromStep:
    """A train step as it is, for `my.py:name` to give to the grid and the commands.

    Args:
        step: If it is jitted, by JAX, NNX, Equinox or rematlab, its donation and shardings are
            kept. A policy recomputes only what it gives to `rematlab.checkpoint` without a plan.
        make_args: From a key and a batch size to a tuple of the step's arguments. It runs under
            `jax.jit`, and for a target it is only traced.
    """
    for name, given in (("step", step), ("make_args", make_args)):
        if not callable(given):
            raise InputError(f"{name}: is a {type(given).__name__}. Give a function")
    check_call("make_args", make_args, 2, "It must take a key and a batch size")
    return FromStep(step, make_args)
