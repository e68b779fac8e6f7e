"""One stage of one cell, in a fresh process that the supervisor started.

Usage: python -m rematlab.measure.worker STAGE FOLDER RECORD CACHE
"""

import gc
import os
import re
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import jax

from rematlab.measure.compiling import analyse
from rematlab.measure.environment import capacity_bytes, environment_row
from rematlab.measure.gradients import check_gradients
from rematlab.measure.launch import die_with_launcher
from rematlab.measure.memory import measured_peak_bytes
from rematlab.measure.program import Program
from rematlab.measure.supervisor import BAD_MODEL, BUG, RANK_LOST
from rematlab.measure.timing import time_steps
from rematlab.models.user import user_traceback
from rematlab.results import files, schema
from rematlab.results.store import Row, read_rows, write_record
from rematlab.spec.cell import Cell
from rematlab.spec.errors import InputError, Unsupported
from rematlab.spec.units import format_bytes
from rematlab.train import ranks

Work = Callable[[str, Cell, Path, Path], list[Row]]


def _use_cache(folder: Path | str) -> None:
    # Ranks on CPUs deadlock when one loads a program that another compiles.
    jax.config.update("jax_enable_compilation_cache", jax.process_count() == 1)
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")


def _compile(cell: Cell, folder: Path, cache: Path) -> list[Row]:
    # An empty cache makes compile_s a cold time; moving its entries spares the later stages.
    with tempfile.TemporaryDirectory(dir=cache) as empty:
        _use_cache(empty)
        analysis = analyse(Program(cell))
        for entry in Path(empty).iterdir():
            entry.replace(cache / entry.name)
    if ranks.is_first():
        write_record(folder / files.RESIDUALS, analysis.residuals, schema.RESIDUALS)
        write_record(folder / files.TIMELINE, analysis.timeline, schema.TIMELINE)
        files.write_text(folder / files.JAXPR, f"{analysis.jaxpr}\n")
    return [analysis.row]


def _check(cell: Cell, compiled: Row) -> list[Row]:
    capacity = capacity_bytes(cell)
    if compiled["peak_bytes"] > capacity:
        needed, has = format_bytes(compiled["peak_bytes"]), format_bytes(capacity)
        return [{"status": "oom", "reason": f"needs {needed} per device; this device offers {has}"}]
    row = {"measured_peak_bytes": measured_peak_bytes(Program(cell))}
    return [row | check_gradients(cell, compiled["budget_bytes"], capacity)]


def _measure(stage: str, cell: Cell, folder: Path, cache: Path) -> list[Row]:
    cache.mkdir(parents=True, exist_ok=True)
    if stage == "compile":
        return _compile(cell, folder, cache)
    _use_cache(cache)
    if stage == "check":
        return _check(cell, read_rows(folder / files.COMPILED)[0])
    return time_steps(Program(cell))


def _record(work: Work, stage: str, cell: Cell, folder: Path, cache: Path) -> list[Row]:
    """Not fitting and not being supported are records too."""
    try:
        if not cell.target and cell.devices % cell.per_host:
            raise Unsupported(f"devices_per_host: {cell.per_host} does not divide {cell.devices}")
        # Ranks must agree on this while all are well.
        capacity_bytes(cell)
        return work(stage, cell, folder, cache)
    except Unsupported as error:
        failure = {"status": "unsupported", "reason": str(error)}
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        message = (str(error) or "out of host memory").splitlines()[0][:300]
        if "UNIMPLEMENTED" in message:
            failure = {"status": "unsupported", "reason": message}
        elif isinstance(error, MemoryError) or re.search(
            "RESOURCE_EXHAUSTED|Out of memory", message
        ):
            failure = {"status": "oom", "reason": message}
            # Another process may have held the memory, so `retry` should try this cell again.
            files.write_text(folder / files.INTERRUPTED, "memory")
        else:
            raise
    return [environment_row(cell) | failure]


class _NoPandas:
    """PyArrow imports pandas if it can, which takes longer than many a stage."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def _end_by(error: Exception, cell: Cell) -> NoReturn:
    shown = user_traceback(error, cell)
    if cell.hosts > 1 and re.search("(?i)gloo|nccl|UNAVAILABLE|DEADLINE_EXC|Barrier", str(error)):
        print(error, flush=True)
        os._exit(RANK_LOST)
    try:
        if shown or isinstance(error, InputError):
            print(f"{shown or error}\n{BAD_MODEL}", flush=True)
        else:
            print(f"{traceback.format_exc()}\n{BUG}", flush=True)
    finally:
        os._exit(1)


def serve(work: Work) -> None:
    """Do the stage that the command line names, write its record, and end the process."""
    threading.Thread(target=die_with_launcher, daemon=True).start()
    stage, *paths = sys.argv[1:]
    folder, record, cache = map(Path, paths)
    cell = files.read_cell(folder)
    if cell.model.family != "user":
        sys.meta_path.insert(0, _NoPandas())
    try:
        ranks.join()
        rows, first = _record(work, stage, cell, folder, cache), ranks.is_first()
        # Running out of memory may strike one rank alone, while the others wait for it.
        alone = (folder / files.INTERRUPTED).exists() and rows[0].get("status") == "oom"
        if not alone:
            ranks.leave()
        if first or alone:
            write_record(record, rows)
    except Exception as error:
        _end_by(error, cell)
    sys.stdout.flush()
    # Unloading JAX is slow, and nothing is left to save.
    os._exit(RANK_LOST if alone else 0)


if __name__ == "__main__":
    # This process is short, and tracing keeps the garbage collector busy for no gain.
    gc.disable()
    serve(_measure)
