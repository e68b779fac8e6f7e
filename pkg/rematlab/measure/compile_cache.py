"""Lets a later stage use what the compile stage compiled."""

from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from rematlab.measure import prebuilt
from rematlab.spec.cell import Cell
from rematlab.turns import Runnable


def use_cache(folder: Path | str) -> None:
    """Have JAX keep every program that it compiles in this folder, and look there first."""
    # Ranks on CPUs deadlock when one loads a program that another compiles.
    jax.config.update("jax_enable_compilation_cache", jax.process_count() == 1)
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    # JAX would keep to the first folder that it used.
    compilation_cache.reset_cache()


def runnable(cell: Cell, folder: Path, cache: Path) -> Runnable:
    """A cell's compiled step: prebuilt, or else traced again."""
    use_cache(cache)
    if loaded := prebuilt.load(prebuilt.path_of(cache, folder), cell.devices):
        return loaded
    # Importing the models takes about as long as timing a small one.
    from rematlab.cells.steps import step_of

    step = step_of(cell)
    return step.runnable(step.compiled)
