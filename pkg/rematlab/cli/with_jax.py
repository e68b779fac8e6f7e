"""Readies this process to work on one cell itself."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from rematlab.runtime.process import Allocator, set_up
from rematlab.spec.cell import Cell
from rematlab.spec.errors import InputError


@contextmanager
def jax_for(
    cell: Cell, allocator: Allocator = "default", is_rank: bool = False, *, xla_log: bool = False
) -> Iterator[None]:
    """Starts JAX with the cell's devices and flags. A fault in the user's model is bad input.

    Args:
        xla_log: Whether XLA's own warnings and errors are shown. They are noise to a command that
            tries programs that do not fit, and then says so itself.
    """
    if not xla_log:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # Only fatal errors.
    set_up(None if is_rank else cell, allocator)
    # JAX reads its variables when it is imported.
    import jax

    from rematlab.models.user import user_traceback

    jax.config.update("jax_enable_compilation_cache", False)
    try:
        yield
    except Exception as error:
        if shown := user_traceback(error, cell):
            raise InputError(shown.rstrip()) from None
        raise
