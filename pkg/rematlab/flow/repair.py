"""Before a run: sets aside what is damaged or deserves another try, so that it is made again."""

import os
import time
from pathlib import Path

from rematlab.flow.grid import Grid
from rematlab.results import files, schema

_PARQUET_END = b"PAR1"


def _is_cut_short(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(os.fstat(file.fileno()).st_size - len(_PARQUET_END), len(_PARQUET_END)))
        return file.read() != _PARQUET_END


def _archive(path: Path, output: Path) -> None:
    archived = output / files.ARCHIVE / path.relative_to(output)
    archived.parent.mkdir(parents=True, exist_ok=True)
    path.rename(archived.with_name(f"{path.name}-{time.time_ns()}"))


def _deserves_retry(folder: Path, grid: Grid) -> bool:
    marker = folder / files.INTERRUPTED
    if not marker.exists():
        return False
    cause = marker.read_text()
    return grid.options.retry or (cause[:1].isdigit() and float(cause) < grid.options.timeout_s)


def _to_make_again(folder: Path, grid: Grid) -> list[Path]:
    present = files.names_in(folder)
    names = {name for name in present if name.endswith(".parquet") and _is_cut_short(folder / name)}
    # The compile stage writes these and the jaxpr, unless it fails.
    tables = {files.RESIDUALS, files.TIMELINE}
    if present & {*tables, files.JAXPR} and not tables <= present - names:
        names.add(files.COMPILED)
    names |= {name for name in grid.records.values() if files.stage_of(name) in grid.forced}
    return [folder / name for name in names & present]


def prepare(grid: Grid) -> None:
    """Leave only whole files, and write the manifest and each cell's file."""
    output = grid.output
    tables = (output / f"{name}.parquet" for name in schema.TABLES)
    damaged = [path for path in tables if path.exists() and _is_cut_short(path)]
    for name, cell in grid.cells.items():
        folder, text = output / files.CELLS / name, cell.to_json()
        if _deserves_retry(folder, grid):
            _archive(folder, output)
        damaged += _to_make_again(folder, grid)
        path = folder / files.CELL_FILE
        if not path.exists() or path.read_bytes() != text.encode():
            # This file is checked at every start, so it need not wait for the disk.
            folder.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
    for path in damaged:
        _archive(path, output)
    if grid.missing:
        # The tables are out of date from here on, even if this run never gets to them.
        Path(grid.stamp("tables")).unlink(missing_ok=True)
    files.write_text(Path(grid.manifest), grid.manifest_text)
