"""Readies this process to work on one cell itself."""

from collections.abc import Iterator
from contextlib import contextmanager

from rematlab.runtime.process import Allocator, set_up
from rematlab.spec.cell import Cell
from rematlab.spec.errors import InputError
from rematlab.spec.model import UserModel


@contextmanager
def jax_for(cell: Cell, allocator: Allocator = "default", is_rank: bool = False) -> Iterator[None]:
    """Starts JAX with the cell's devices and flags. A fault in the user's model is bad input."""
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


def settings_not_taken(cell: Cell) -> list[str]:
    """The settings that mean nothing to a user's model. It runs their file, so call it with JAX."""
    from rematlab.models.build import workload_of
    from rematlab.models.user import ignored_settings

    if not isinstance(cell.model, UserModel):
        return []
    has_optimizer = workload_of(cell).optimizer is not None
    return ignored_settings(cell) + (["optimizer"] if has_optimizer else [])
