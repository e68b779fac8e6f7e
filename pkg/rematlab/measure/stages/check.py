"""Measures a cell's memory, and checks its gradient."""

from collections.abc import Iterator
from pathlib import Path

from rematlab.cells.environment import capacity_bytes, environment_row
from rematlab.measure.compile_cache import runnable
from rematlab.measure.gradients import check_gradients
from rematlab.measure.memory import measured_peak_bytes
from rematlab.measure.references.stock_layers import References
from rematlab.results import files
from rematlab.results.store import read_rows
from rematlab.runtime.files import write_text
from rematlab.spec.cell import Cell
from rematlab.spec.units import format_bytes
from rematlab.spec.values import Row


def run(records: list[Path], cache: Path) -> Iterator[list[Row]]:
    """For each cell one row, with the summary's measured memory and errors."""
    references: References = {}
    for record in records:
        cell = files.read_cell(record.parent)
        # This job may have been given another kind of device than the one that compiled.
        here = {"device_kind": environment_row(cell)["device_kind"]}
        yield [_checked(cell, references, record.parent, cache) | here]


def _checked(cell: Cell, references: References, folder: Path, cache: Path) -> Row:
    compiled, capacity = read_rows(folder / files.COMPILED)[0], capacity_bytes(cell)
    if compiled["peak_bytes"] > capacity:
        needed, has = format_bytes(compiled["peak_bytes"]), format_bytes(capacity)
        # The job may have landed on a smaller device, or been given too little of its node.
        write_text(folder / files.INTERRUPTED, "memory")
        return {"status": "oom", "reason": f"needs {needed} per device; this device offers {has}"}
    row = {"measured_peak_bytes": measured_peak_bytes(cell, runnable(cell, folder, cache))}
    return row | check_gradients(cell, compiled["budget_bytes"], capacity, references)
