"""Under `compile: recommended`: compiles the rows that the report will recommend.

A compile may change what is recommended, so this goes on until each such row has been compiled.
"""

from collections.abc import Iterator
from pathlib import Path

from rematlab.measure.shared_workers import supervise
from rematlab.measure.stage_table import COMPILE, PLAN, Task
from rematlab.measure.supervisor import Job, News
from rematlab.results import files
from rematlab.results.cell_row import CellFiles, cell_result
from rematlab.results.runs import listed_cells
from rematlab.results.sizing import sizings
from rematlab.results.store import read_rows
from rematlab.runtime.files import names_in


def _is_refuted(folder: Path) -> bool:
    """Whether the estimate chose a plan that does not fit, and the compiler may find another."""
    names = names_in(folder)
    if files.COMPILED not in names or files.PLANNED in names:
        return False
    is_oom = read_rows(folder / files.COMPILED)[0]["status"] == "oom"
    return is_oom and files.asked_cell(folder).needs_search


def _compile(folder: Path, job: Job) -> Iterator[News]:
    """Each step leaves files from which a run that was killed goes on."""
    if files.PLANNED not in names_in(folder):
        yield from supervise(Task(COMPILE, COMPILE.record), [folder], job)
        if not _is_refuted(folder):
            return
        (folder / files.COMPILED).unlink()
        yield from supervise(Task(PLAN, PLAN.record), [folder], job)
    if files.PLANNED in names_in(folder):
        yield from supervise(Task(COMPILE, COMPILE.record, (PLAN.record,)), [folder], job)


def _is_open(folder: Path) -> bool:
    return files.COMPILED not in names_in(folder) or _is_refuted(folder)


def _was_begun(folder: Path) -> bool:
    return not names_in(folder).isdisjoint((files.COMPILED, files.PLANNED))


def confirm(output: Path, job: Job) -> Iterator[News]:
    """Compile until the cheapest and the quickest row of each model are the compiler's."""
    cells: dict[str, CellFiles] = {cell.folder.name: cell for cell in listed_cells(output)}
    rows = {name: cell_result(cell).row for name, cell in cells.items()}
    waiting = {name for name, cell in cells.items() if _is_open(cell.folder)}
    unfinished = [name for name in sorted(waiting) if _was_begun(cells[name].folder)]
    while True:
        picked = [row["cell"] for one in sizings(rows.values()) for _, row in one.picks()]
        if not (name := next((one for one in unfinished + picked if one in waiting), None)):
            return
        waiting.remove(name)
        yield from _compile(cells[name].folder, job)
        rows[name] = cell_result(cells[name]).row
