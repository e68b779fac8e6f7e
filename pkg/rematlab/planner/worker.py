"""The stage that resolves the policy `auto`, in a fresh process that the supervisor started."""

import gc
from pathlib import Path

from rematlab.measure.environment import environment_row
from rematlab.measure.host import keep_freed_memory
from rematlab.measure.worker import serve
from rematlab.planner.planning import fastest
from rematlab.results import files
from rematlab.results.store import Row
from rematlab.spec.cell import Cell
from rematlab.spec.errors import NothingFits
from rematlab.train import ranks


def _plan(_: str, cell: Cell, folder: Path, __: Path) -> list[Row]:
    keep_freed_memory()
    try:
        planned = fastest(cell, print)
    except NothingFits as error:
        reason = str(error)
        row = {"status": "oom", "reason": reason, "peak_bytes": error.peak_bytes}
        return [environment_row(cell) | row]
    if ranks.is_first():
        files.write_text(folder / files.PLAN, planned.plan.to_yaml())
    return [{"status": "compiled", "peak_bytes": planned.peak_bytes}]


if __name__ == "__main__":
    gc.set_threshold(200_000)
    serve(_plan)
