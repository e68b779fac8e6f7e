"""Times one round of a cell."""

from pathlib import Path

from rematlab.measure.timing import time_steps
from rematlab.results.store import Row
from rematlab.spec.cell import Cell
from rematlab.stages.cache import ready_to_run


def run(cell: Cell, folder: Path, cache: Path) -> list[Row]:
    """One row for each timed step."""
    return time_steps(cell, *ready_to_run(cell, folder, cache))
