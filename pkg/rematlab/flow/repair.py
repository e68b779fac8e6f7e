"""Before a run: sets aside what is damaged or deserves another try, so that it is made again."""

import os
import time
from pathlib import Path

from rematlab.flow.grid import Grid
from rematlab.results import files
from rematlab.results.forms import is_remnant
from rematlab.results.ownership import Output, check_folder, in_the_way
from rematlab.runtime.files import write_text


def _check_cell(grid: Grid, name: str) -> None:
    """Refuse if a cell's jobs would replace a file of the user's, or this module move one."""
    folder = grid.output / files.CELLS / name
    check_folder(folder)
    stages = (grid.tasks[key].stage for key in grid.missing.get(name, ()))
    names = {file for stage in stages for file in stage.also_writes} | grid.outdated[name]
    Output(folder).check(sorted(n for n in names if n != files.INTERRUPTED and n[-4:] != ".log"))
    path = folder / files.CELL_FILE
    if os.path.lexists(path):
        if not path.is_file():
            raise in_the_way(path)
        content, text = path.read_bytes(), grid.cells[name].to_json().encode()
        is_cut_short = text.startswith(content) or is_remnant(content)
        if content != text and (path.is_symlink() or not is_cut_short):
            raise in_the_way(path)


def _set_aside(grid: Grid, name: str) -> None:
    folder, archive = grid.output / files.CELLS / name, grid.output / files.ARCHIVE / files.CELLS
    now, outdated = time.time_ns(), grid.outdated[name]
    # The mark goes last, so that a kill leaves a cell that is still to be tried again.
    for file in sorted(outdated, key=lambda file: file == files.INTERRUPTED):
        if files.INTERRUPTED in outdated:
            _move(folder / file, archive / f"{name}-{now}" / file)
        else:
            _move(folder / file, archive / name / f"{file}-{now}")


def _move(path: Path, archived: Path) -> None:
    archived.parent.mkdir(parents=True, exist_ok=True)
    path.rename(archived)


def prepare(grid: Grid) -> None:
    """Leave only whole files, and write the manifest and each cell's file.

    Nothing changes if a file of the user's is in the way.
    """
    output = grid.output
    Output(output).check(grid.damaged_tables)
    for name in grid.cells:
        _check_cell(grid, name)
    if grid.damaged_tables or any(grid.outdated.values()):
        check_folder(output / files.ARCHIVE / files.CELLS)
    # The tables are out of date from here on, even if this run never gets to them.
    stamp = Path(grid.stamp("tables"))
    for path in stamp.parent.glob("*"):
        if path != stamp or grid.is_outdated("tables"):
            path.unlink()
    for name, cell in grid.cells.items():
        _set_aside(grid, name)
        path, text = output / files.CELLS / name / files.CELL_FILE, cell.to_json()
        if not path.exists() or path.read_bytes() != text.encode():
            # This file is checked at every start, so it need not wait for the disk.
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
    for table in grid.damaged_tables:
        _move(output / table, output / files.ARCHIVE / f"{table}-{time.time_ns()}")
    write_text(Path(grid.manifest), grid.manifest_text)
