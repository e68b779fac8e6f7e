"""Times one round of a scenario's cells."""

from collections.abc import Iterator
from pathlib import Path

from rematlab.measure.compile_cache import runnable
from rematlab.measure.timing import time_round
from rematlab.results import files
from rematlab.spec.values import Row
from rematlab.turns import sharing_inputs


def run(records: list[Path], cache: Path) -> Iterator[list[Row]]:
    """For each cell, a row for each timed step. The first is what the others are paired with."""
    folders = [record.parent for record in records]
    cells = list(map(files.read_cell, folders))
    ready = [runnable(cell, folder, cache) for cell, folder in zip(cells, folders, strict=True)]
    shared = sharing_inputs(ready)
    yield from time_round(cells[0], [folder.name for folder in folders], shared, records[0].name)
