"""Joins each cell's records into the run's tables."""

import hashlib
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rematlab.results import files, schema
from rematlab.results.cell_row import CellFiles, cell_row
from rematlab.results.parallel import mapped
from rematlab.results.store import Row, read_table, to_table, write_table

CELLS_PER_PART = 250


def _joined(name: str, parts: list[tuple[Row, pa.Table]]) -> pa.Table:
    """One of the run's tables from the cells' own, each with the values its rows share."""
    columns = schema.TABLES[name]
    empty = to_table([], columns)
    whole = pa.concat_tables([empty, *(own for _, own in parts)], promote_options="default")
    shared = to_table([row for row, _ in parts], columns)
    places = np.repeat(np.arange(len(parts)), [len(own) for _, own in parts])
    values: list[Any] = [
        shared[column].take(places) if parts and column in parts[0][0] else whole[column]
        for column in columns
    ]
    return pa.table(values, schema=empty.schema).combine_chunks()


def _tables_of_part(cells: Sequence[CellFiles]) -> dict[str, pa.Table]:
    rows = []
    parts: dict[str, list[tuple[Row, pa.Table]]] = {"steps": [], "residuals": [], "timeline": []}
    for cell in cells:
        row, rounds = cell_row(cell)
        rows.append(row)
        key = {name: row[name] for name in schema.KEY}
        parts["steps"] += [(key | {"round": number}, steps) for number, steps in rounds.items()]
        for name in ("residuals", "timeline") if row.get("params") is not None else ():
            parts[name].append((key, read_table(cell.folder / f"{name}.parquet")))
    joined = {name: _joined(name, own) for name, own in parts.items()}
    return {"summary": to_table(rows, schema.SUMMARY)} | joined


def tables_of(cells: Sequence[CellFiles]) -> dict[str, pa.Table]:
    """Every table of a run."""
    parts = [cells[at : at + CELLS_PER_PART] for at in range(0, len(cells), CELLS_PER_PART)]
    made = mapped(_tables_of_part, parts, len(cells))
    return {name: pa.concat_tables(part[name] for part in made) for name in made[0]}


def write_tables(tables: dict[str, pa.Table], output: Path) -> None:
    """Write the tables and summary.csv, after archiving those that are there."""
    _archive(output)
    # The summary goes last, so that an interrupted job leaves the run visibly out of date.
    _write_csv(output / "summary.csv", tables["summary"])
    for name, table in reversed(tables.items()):
        write_table(output / f"{name}.parquet", table)


def collect(cells: Sequence[CellFiles], output: Path) -> None:
    """From the cells' records to the run's tables."""
    write_tables(tables_of(cells), output)


def _archive(output: Path) -> None:
    summary = output / "summary.parquet"
    if not summary.exists():
        return
    digest = hashlib.sha256(summary.read_bytes()).hexdigest()[:8]
    if any((output / files.ARCHIVE).glob(f"*-{digest}/summary.parquet")):
        return
    written = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(summary.stat().st_mtime))
    for path in (output / f"{name}.parquet" for name in reversed(schema.TABLES)):
        if path.exists():
            with files.replacing(
                output / files.ARCHIVE / f"{written}-{digest}" / path.name
            ) as copy:
                shutil.copyfile(path, copy)


def _write_csv(path: Path, summary: pa.Table) -> None:
    def as_text(column: pa.ChunkedArray) -> Any:
        # A spreadsheet would run a cell that starts like a formula.
        is_text = pa.types.is_string(column.type)
        return pc.replace_substring_regex(column, "^([=+@-])", r"'\1") if is_text else column

    table = pa.table(list(map(as_text, summary.columns)), summary.column_names)
    files.write_text(path, table.to_pandas(integer_object_nulls=True).to_csv(index=False))
