"""Fails a cluster's run for a cell whose job let the other cells go on without it."""

from pathlib import Path

import pyarrow as pa

from rematlab.results import files
from rematlab.results.runs import read_manifest
from rematlab.results.store import rows_of
from rematlab.spec.errors import InputError


def check_finished(summary: pa.Table, output: Path) -> None:
    """Raise InputError, naming the logs, if a cluster's jobs ended and a cell is not done."""
    if not read_manifest(output).get("tries"):
        return
    rows = rows_of(summary.select(["cell", "missing"]))
    lines = [
        f"Cell {row['cell']} failed, and lacks: {row['missing']}. "
        f"See the logs in {output / files.CELLS / row['cell']}"
        for row in rows
        if row.get("missing")
    ]
    if lines:
        remedy = (
            f"Fix or remove what failed, and run again. `rematlab report {output}` has the rest"
        )
        raise InputError("\n".join([*lines, remedy]))
