"""Does a stage's work in a worker, and ends in a record or in an outcome."""

import importlib
import os
import re
import sys
import traceback
from pathlib import Path

import jax
from jax.extend.backend import get_compile_options

from rematlab.analysis.environment import capacity_bytes, environment_row
from rematlab.models.user import user_traceback
from rematlab.results import files
from rematlab.results.store import Row, write_record
from rematlab.spec.cell import Cell
from rematlab.spec.errors import InputError, Unsupported
from rematlab.stages import outcome
from rematlab.stages.outcome import RANK_LOST, Outcome
from rematlab.stages.table import Stage
from rematlab.train import ranks

_LOST_RANK = re.compile("(?i)gloo|nccl|UNAVAILABLE|DEADLINE_EXC|Barrier")


class _NoPandas:
    """PyArrow imports pandas if it can, which takes longer than many a stage."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def _rows(stage: Stage, cell: Cell, folder: Path, cache: Path) -> list[Row]:
    """The stage's record. Not fitting and not being supported are records too."""
    try:
        if not cell.target and cell.devices % cell.per_host:
            raise Unsupported(f"devices_per_host: {cell.per_host} does not divide {cell.devices}")
        # Ranks must agree on this while all are well.
        capacity_bytes(cell)
        work = importlib.import_module(f"rematlab.stages.work.{stage.name}")
        return work.run(cell, folder, cache)
    except Unsupported as error:
        failure = {"status": "unsupported", "reason": str(error)}
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        message = (str(error) or "out of host memory").splitlines()[0][:300]
        is_oom = re.search("RESOURCE_EXHAUSTED|Out of memory", message)
        if "UNIMPLEMENTED" in message:
            failure = {"status": "unsupported", "reason": message}
        elif is_oom or isinstance(error, MemoryError):
            failure = {"status": "oom", "reason": message}
            # Another process may have held the memory, so `retry` should try this cell again.
            files.write_text(folder / files.INTERRUPTED, "memory")
        else:
            raise
    return [environment_row(cell) | failure]


def _make_record(stage: Stage, cell: Cell, record: Path, cache: Path) -> int:
    ranks.join()
    rows, is_first = _rows(stage, cell, record.parent, cache), ranks.is_first()
    # Running out of memory may strike one rank alone, while the others wait for it.
    is_alone = record.with_name(files.INTERRUPTED).exists() and rows[0].get("status") == "oom"
    if not is_alone:
        ranks.leave()
    if is_first or is_alone:
        write_record(record, rows)
    return RANK_LOST if is_alone else 0


def attempt(stage: Stage, record: Path, cache: Path, outcomes: Path) -> int:
    """Write the record, or else say why in the folder `outcomes`. Returns the exit code."""
    cell = files.read_cell(record.parent)
    if cell.model.family != "user":
        sys.meta_path.insert(0, _NoPandas())
    if flags := os.environ.get("XLA_FLAGS"):
        outcome.report(outcomes, Outcome("flags", flags))
        get_compile_options(num_replicas=1, num_partitions=1)
        outcome.report(outcomes, None)
    try:
        return _make_record(stage, cell, record, cache)
    except Exception as error:
        traceback.print_exc()
        if cell.hosts > 1 and _LOST_RANK.search(str(error)):
            return RANK_LOST
        shown = user_traceback(error, cell)
        if shown or isinstance(error, InputError):
            outcome.report(outcomes, Outcome("bad_model", shown or str(error)))
        else:
            outcome.report(outcomes, Outcome("bug", traceback.format_exc()))
        return 1
