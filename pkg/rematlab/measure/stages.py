"""The stages of a cell that trace its model."""

import os
import tempfile
from pathlib import Path
from typing import Any

import jax

from rematlab.measure import prebuilt
from rematlab.measure.compiler import compile_traced
from rematlab.measure.compiling import analyse
from rematlab.measure.environment import capacity_bytes
from rematlab.measure.gradients import check_gradients
from rematlab.measure.memory import measured_peak_bytes
from rematlab.measure.program import Program
from rematlab.measure.supervisor import COMPILE_ONLY
from rematlab.measure.timing import time_steps
from rematlab.results import files, schema
from rematlab.results.store import Row, read_rows, write_record
from rematlab.spec.cell import Cell
from rematlab.spec.units import format_bytes
from rematlab.train import ranks


def _use_cache(folder: Path | str) -> None:
    # Ranks on CPUs deadlock when one loads a program that another compiles.
    jax.config.update("jax_enable_compilation_cache", jax.process_count() == 1)
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")


def _compile(cell: Cell, folder: Path, cache: Path) -> list[Row]:
    # An `auto` cell that is tried again may have another plan by now.
    prebuilt.discard(cache, folder)
    # An empty cache makes compile_s a cold time; moving its entries spares the later stages.
    with tempfile.TemporaryDirectory(dir=cache) as empty:
        _use_cache(empty)
        program = Program(cell)
        compiled = compile_traced(program.traced)
        analysis = analyse(program, compiled)
        # A streamed state is moved after it is made, and each rank has programs of its own.
        runs = analysis.row["status"] in schema.FITS and COMPILE_ONLY not in os.environ
        if runs and not cell.target and cell.hosts == 1 and not cell.plan.streamed:
            # Only now: a program that was loaded from JAX's cache cannot be saved again.
            prebuilt.save(prebuilt.path_of(cache, folder), *program.makers(), compiled.executable)
        for entry in Path(empty).iterdir():
            entry.replace(cache / entry.name)
    if ranks.is_first():
        write_record(folder / files.RESIDUALS, analysis.residuals, schema.RESIDUALS)
        write_record(folder / files.TIMELINE, analysis.timeline, schema.TIMELINE)
        files.write_text(folder / files.JAXPR, f"{analysis.jaxpr}\n")
    return [analysis.row]


def _ready(cell: Cell, folder: Path, cache: Path) -> list[Any]:
    """The step, a state and a batch."""
    if loaded := prebuilt.load(prebuilt.path_of(cache, folder), cell.devices):
        return list(loaded)
    program = Program(cell)
    return [program.traced.lower().compile(), *program.inputs()]


def _check(cell: Cell, folder: Path, cache: Path) -> list[Row]:
    compiled = read_rows(folder / files.COMPILED)[0]
    capacity = capacity_bytes(cell)
    if compiled["peak_bytes"] > capacity:
        needed, has = format_bytes(compiled["peak_bytes"]), format_bytes(capacity)
        # The job may have landed on a smaller device, or been given too little of its node.
        files.write_text(folder / files.INTERRUPTED, "memory")
        return [{"status": "oom", "reason": f"needs {needed} per device; this device offers {has}"}]
    row = {"measured_peak_bytes": measured_peak_bytes(cell, _ready(cell, folder, cache))}
    return [row | check_gradients(cell, compiled["budget_bytes"], capacity)]


def run_stage(stage: str, cell: Cell, folder: Path, cache: Path) -> list[Row]:
    """The record of `compile`, `check` or `time`."""
    cache.mkdir(parents=True, exist_ok=True)
    if stage == "compile":
        return _compile(cell, folder, cache)
    _use_cache(cache)
    if stage == "check":
        return _check(cell, folder, cache)
    return time_steps(cell, *_ready(cell, folder, cache))
