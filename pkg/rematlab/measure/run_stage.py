"""Does a stage's work in a worker, and ends in a record or in an outcome."""

import importlib
import os
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

import jax
from jax.extend.backend import get_compile_options

from rematlab import ranks
from rematlab.cells.environment import capacity_bytes, environment_row
from rematlab.measure import outcome
from rematlab.measure.outcome import RANK_LOST, Outcome
from rematlab.measure.stage_table import Stage
from rematlab.models.user import user_traceback
from rematlab.results import files
from rematlab.results.store import write_record
from rematlab.runtime.exhaustion import is_out_of_memory, memory_reason
from rematlab.runtime.files import names_in, write_text
from rematlab.runtime.lost_rank import is_lost_rank
from rematlab.spec.cell import Cell
from rematlab.spec.errors import InputError, NothingFits, Unsupported
from rematlab.spec.values import Row


class _NoPandas:
    """PyArrow imports pandas if it can, which takes longer than many a stage."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def _work(stage: Stage, cell: Cell, records: list[Path], cache: Path) -> Iterator[list[Row]]:
    if not cell.target and cell.devices % cell.per_host:
        raise Unsupported(f"devices_per_host: {cell.per_host} does not divide {cell.devices}")
    # Ranks must agree on this while all are well.
    capacity_bytes(cell)
    return importlib.import_module(f"rematlab.measure.stages.{stage.name}").run(records, cache)


def _as_result(error: Exception) -> Row | None:
    """Not fitting and not being supported are results. None for any other error."""
    if isinstance(error, Unsupported):
        return {"status": "unsupported", "reason": str(error)}
    if is_out_of_memory(error):
        return {"status": "oom", "reason": memory_reason(error)}
    if isinstance(error, NothingFits):
        return {"status": "oom", "reason": str(error)}
    message = str(error).partition("\n")[0][:300]
    if isinstance(error, jax.errors.JaxRuntimeError) and "UNIMPLEMENTED" in message:
        return {"status": "unsupported", "reason": message}
    return None


def _contents(stage: Stage, cell: Cell, records: list[Path], cache: Path) -> Iterator[list[Row]]:
    """The rows of each record."""
    try:
        yield from _work(stage, cell, records, cache)
    except (ValueError, MemoryError, RuntimeError) as error:
        # Among several cells, the supervisor finds out whose failure it is.
        if len(records) > 1 or not (result := _as_result(error)):
            raise
        if result["status"] == "oom":
            # Another process may have held the memory, so `retry` should try this cell again.
            write_text(records[0].with_name(files.INTERRUPTED), "memory")
        yield [environment_row(cell) | result]


def _make_records(stage: Stage, cell: Cell, records: list[Path], cache: Path) -> int:
    ranks.join()
    is_first, is_alone = ranks.is_first(), False
    for record, rows in zip(records, _contents(stage, cell, records, cache), strict=False):
        # Running out of memory may strike one rank alone, while the others wait for it.
        is_alone = rows[0].get("status") == "oom" and record.with_name(files.INTERRUPTED).exists()
        if record == records[-1] and not is_alone:
            ranks.leave()
        # The cell that later ones are raced against has its record already.
        if (is_first or is_alone) and record.name not in names_in(record.parent):
            write_record(record, rows)
    return RANK_LOST if is_alone else 0


def run_stage(stage: Stage, records: list[Path], cache: Path, outcomes: Path) -> int:
    """Write the records, or else say why in the folder `outcomes`. Returns the exit code."""
    cell = files.read_cell(records[0].parent)
    if cell.model.family != "user":
        sys.meta_path.insert(0, _NoPandas())
    if flags := os.environ.get("XLA_FLAGS"):
        outcome.report(outcomes, Outcome("flags", flags))
        get_compile_options(num_replicas=1, num_partitions=1)
        outcome.report(outcomes, None)
    try:
        return _make_records(stage, cell, records, cache)
    except Exception as error:
        traceback.print_exc()
        if cell.hosts > 1 and is_lost_rank(error):
            return RANK_LOST
        shown = user_traceback(error, cell)
        if shown or isinstance(error, InputError):
            outcome.report(outcomes, Outcome("bad_model", shown or str(error)))
        else:
            outcome.report(outcomes, Outcome("bug", traceback.format_exc()))
        return 1
