"""Tells the code that is being traced whether it is for hardware that is not here."""

import contextlib
import importlib
from collections.abc import Iterator

import jax

from rematlab.spec.chips import Chip
from rematlab.spec.target import Target

# Part of the key of JAX's caches, so that a jitted function is traced anew for each chip.
_ABSENT = jax.make_user_context((None, None))


@contextlib.contextmanager
def tracing_for(target: Target | str | None) -> Iterator[None]:
    """Picks kernels for a target that is not here; with None, for the devices that are.

    A bare "gpu" stands for a card with every kernel, and "tpu" for any TPU.
    """
    hardware = (target.platform, target.chip) if isinstance(target, Target) else (target, None)
    with contextlib.ExitStack() as stack:
        stack.enter_context(_ABSENT(hardware))
        if target:
            # Only a trace for absent hardware loads our kernels.
            stand_in = importlib.import_module("rematlab.kernels.stand_in")
            stack.enter_context(stand_in.replacing_cudnn())
        yield


def absent_platform() -> str | None:
    """gpu or tpu, if the innermost `tracing_for` was given a target or a platform."""
    return _ABSENT.value[0]


def absent_chip() -> Chip | None:
    """The chip of the target that the innermost `tracing_for` was given, if it was given one."""
    return _ABSENT.value[1]
