"""One stage of one cell, in a fresh process that the supervisor started.

Usage: python -m rematlab.measure.worker STAGE FOLDER RECORD CACHE
"""

import gc
import os
import re
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import jax

from rematlab.measure import prebuilt
from rematlab.measure.environment import capacity_bytes, environment_row
from rematlab.measure.launch import die_with_launcher
from rematlab.measure.supervisor import BAD_MODEL, BUG, RANK_LOST
from rematlab.measure.timing import time_steps
from rematlab.models.user import user_traceback
from rematlab.results import files
from rematlab.results.store import Row, write_record
from rematlab.spec.cell import Cell
from rematlab.spec.errors import InputError, Unsupported
from rematlab.train import ranks

Work = Callable[[str, Cell, Path, Path], list[Row]]


def _measure(stage: str, cell: Cell, folder: Path, cache: Path) -> list[Row]:
    if stage == "time" and (ready := prebuilt.load(prebuilt.path_of(cache, folder), cell.devices)):
        return time_steps(cell, *ready)
    # Importing the models takes about as long as timing a small one.
    from rematlab.measure.stages import run_stage

    return run_stage(stage, cell, folder, cache)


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
