"""Lets a later stage use what the compile stage compiled."""

from pathlib import Path

import jax

from rematlab.analysis.compiler import compile_traced
from rematlab.spec.cell import Cell
from rematlab.stages import prebuilt
from rematlab.workload import Tree


def use_cache(folder: Path | str) -> None:
    """Have JAX keep every program that it compiles in this folder, and look there first."""
    # Ranks on CPUs deadlock when one loads a program that another compiles.
    jax.config.update("jax_enable_compilation_cache", jax.process_count() == 1)
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")


def ready_to_run(cell: Cell, folder: Path, cache: Path) -> list[Tree]:
    """A cell's compiled step, a state and a batch."""
    use_cache(cache)
    if loaded := prebuilt.load(prebuilt.path_of(cache, folder), cell.devices):
        return list(loaded)
    # Importing the models takes about as long as timing a small one.
    from rematlab.analysis.program import Program

    program = Program(cell)
    return [compile_traced(program.traced).runnable(), *program.inputs()]
