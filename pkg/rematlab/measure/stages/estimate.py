"""Estimates a cell's memory and time on its target, without a compiler."""

import gc
from collections.abc import Iterator
from pathlib import Path

import jax

from rematlab.cells.environment import environment_row
from rematlab.cells.estimate.row import estimated_row
from rematlab.planner.layouts.cheapest import estimated_plan
from rematlab.planner.maxtext import flags_if_any
from rematlab.results import files
from rematlab.runtime.files import write_text
from rematlab.spec.cell import Cell
from rematlab.spec.errors import NothingFits, Unsupported
from rematlab.spec.values import Row

FLAGS_IGNORED = "an estimate does not depend on xla_flags; compile to see their effect"


def run(records: list[Path], cache: Path) -> Iterator[list[Row]]:
    """For each cell one row, with the summary's counted and estimated columns."""
    scenario = None
    for record in records:
        cell = files.read_cell(record.parent)
        if scenario not in (None, cell.scenario):
            # What JAX traced for one scenario is of no use to the next.
            jax.clear_caches()
            gc.collect()
        scenario = cell.scenario
        yield [_estimated(cell, record.parent)]


def _estimated(cell: Cell, folder: Path) -> Row:
    try:
        if cell.needs_search:
            plan = estimated_plan(cell, print)
            write_text(folder / files.PLAN, plan.to_yaml())
            cell = cell.under(plan)
        row = estimated_row(cell) | {"maxtext_flags": flags_if_any(cell)}
    except NothingFits as error:
        return environment_row(cell) | {"status": "oom", "reason": str(error)}
    except Unsupported as error:
        # If it ended the process, each of the remaining cells would need one of its own.
        return environment_row(cell) | {"status": "unsupported", "reason": str(error)}
    warnings = [row.get("warnings"), FLAGS_IGNORED if cell.xla_flags else None]
    return row | {"warnings": " | ".join(filter(None, warnings)) or None}
