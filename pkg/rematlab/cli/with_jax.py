"""Readies this process to work on one cell itself."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

from rematlab.measure.supervisor import cell_environment
from rematlab.spec.cell import Cell
from rematlab.spec.errors import InputError


@contextmanager
def jax_for(cell: Cell, is_rank: bool = False) -> Iterator[None]:
    """Starts JAX with the cell's devices and flags. A fault in the user's model is bad input."""
    os.environ.update({} if is_rank else cell_environment(cell))
    # Tracing makes many objects and little garbage.
    gc.set_threshold(200_000)
    # JAX reads those variables when it is imported.
    import jax

    from rematlab.models.user import user_traceback

    jax.config.update("jax_enable_compilation_cache", False)
    try:
        yield
    except Exception as error:
        if shown := user_traceback(error, cell):
            raise InputError(shown.rstrip()) from None
        raise
