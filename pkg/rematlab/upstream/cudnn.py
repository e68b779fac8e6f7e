"""Replaces JAX's wrapper of cuDNN's attention for a while. JAX has no public hook for that.

Checked on JAX 0.10.2, 0.11.2, 0.12.1 and 0.12.2.
"""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import jax
from jax._src.cudnn import fused_attention_stablehlo as jax_cudnn
from jax._src.nn import functions as jax_nn

MaskType = jax_cudnn.MaskType


class Replacement:
    """Other functions behind JAX's ways to cuDNN, for as long as any thread is within `in_place`.

    Args:
        attention: Gets by name the arguments of JAX's wrapper that are not at their defaults.
        refuse: Is called by every other way to cuDNN, such as paged attention.
        applies: Is asked on each call. Where it says no, as in other threads, JAX's own runs.
    """

    def __init__(
        self,
        attention: Callable[..., jax.Array],
        refuse: Callable[[], NoReturn],
        applies: Callable[[], bool],
    ) -> None:
        self._attention, self._refuse, self._applies = attention, refuse, applies
        self._lock, self._users, self._undo = threading.Lock(), 0, contextlib.ExitStack()

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """The first to enter patches JAX, and the last to leave restores it."""
        with self._lock:
            if not self._users:
                self._patch(jax_nn, "cudnn_dot_product_attention", self._attention)
                self._patch(jax_cudnn, "dot_product_attention", self._attention)
                # All other ways start by asking for the library's version.
                self._patch(jax_cudnn, "check_cudnn_version", self._refuse)
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._undo.close()

    def _patch(self, module: object, name: str, replacement: Callable[..., Any]) -> None:
        real = getattr(module, name)
        signature = inspect.signature(real)

        def is_default(name: str, value: object) -> bool:
            default = signature.parameters[name].default
            return value is default or (isinstance(value, int | float | tuple) and value == default)

        @functools.wraps(real)
        def call(*args: Any, **kwargs: Any) -> Any:
            if not self._applies():
                return real(*args, **kwargs)
            given = signature.bind(*args, **kwargs).arguments
            return replacement(**{name: x for name, x in given.items() if not is_default(name, x)})

        self._undo.callback(setattr, module, name, real)
        setattr(module, name, call)
