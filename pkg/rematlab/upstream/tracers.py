"""Tells which tracers belong to a trace, and disables those that outlive it.

Checked on JAX 0.10.2, 0.11.2, 0.12.1 and 0.12.2.
"""

import functools
import gc
import weakref
from typing import NoReturn

import jax
from jax.extend.core import take_current_trace

from rematlab.spec.errors import Unsupported


@functools.cache
def _expired(tracer_type: type, message: str) -> type:
    """A subclass of a tracer's class that still tells its shape and dtype, and refuses any use."""

    def refuse(_: object) -> NoReturn:
        raise Unsupported(message)

    def of_aval(name: str) -> property:
        return property(lambda self: getattr(tracer_type.aval.__get__(self), name))  # type: ignore[attr-defined]

    members = {name: of_aval(name) for name in ("shape", "dtype", "ndim", "size")}
    others = {"__slots__": (), "aval": property(refuse), "__repr__": object.__repr__}
    return type("LeakedArray", (tracer_type,), members | others)


class CurrentTrace:
    """A weak reference to the trace that is running when this is made."""

    def __init__(self) -> None:
        with take_current_trace() as trace:
            self._trace = weakref.ref(trace)

    def owns(self, value: object) -> bool:
        """Whether a value is one of this trace's tracers."""
        return isinstance(value, jax.core.Tracer) and value._trace is self._trace()

    def expire_tracers(self, message: str) -> None:
        """Make its tracers that are still alive raise Unsupported with this message when used."""
        trace = self._trace()
        for one in filter(self.owns, gc.get_referrers(trace) if trace else ()):
            one.__class__ = _expired(one.__class__, message)
