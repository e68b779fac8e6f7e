"""Joins each cell's records into the run's tables."""

import hashlib
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from rematlab.results import files, schema
from rematlab.results.best import with_best
from rematlab.results.cell_row import CellFiles, CellResult, cell_result
from rematlab.results.ownership import Output, check_folder
from rematlab.results.parallel import mapped
from rematlab.results.relative import relative_columns
from rematlab.results.store import csv_text, parquet_bytes, read_table, to_table
from rematlab.spec.cell import Scenario
from rematlab.spec.values import Row

CELLS_PER_PART = 250


def _joined(name: str, parts: list[tuple[Row, pa.Table]]) -> pa.Table:
    """One of the run's tables from the cells' own, each with the values its rows share."""
    columns = schema.TABLES[name]
    empty = to_table([], columns)
    whole = pa.concat_tables([empty, *(own for _, own in parts)], promote_options="default")
    shared = to_table([row for row, _ in parts], columns)
    places = np.repeat(np.arange(len(parts)), [len(own) for _, own in parts])
    values: list[pa.ChunkedArray] = [
        shared[column].take(places) if parts and column in parts[0][0] else whole[column]
        for column in columns
    ]
    return pa.table(values, schema=empty.schema).combine_chunks()


def _read_part(cells: Sequence[CellFiles]) -> tuple[list[CellResult], dict[str, pa.Table]]:
    """The cells' results, and their part of every table but the summary."""
    results = []
    parts: dict[str, list[tuple[Row, pa.Table]]] = {"steps": [], "residuals": [], "timeline": []}
    for cell in cells:
        result = cell_result(cell)
        results.append(result._replace(steps={}))
        key = {name: result.row[name] for name in schema.KEY}
        parts["steps"] += [(key | {"round": n}, steps) for n, steps in result.steps.items()]
        for name in ("residuals", "timeline") if result.row.get("compile_s") is not None else ():
            parts[name].append((key, read_table(cell.folder / f"{name}.parquet")))
    return results, {name: _joined(name, own) for name, own in parts.items()}


def _summary(results: Sequence[CellResult]) -> pa.Table:
    scenarios: dict[tuple[Scenario, str | None], list[CellResult]] = defaultdict(list)
    for result in results:
        # On a host with unlike cards, no cell has a baseline on another kind.
        scenarios[result.scenario, result.row.get("device_kind")].append(result)
    relative: dict[str, Row] = {}
    for own in scenarios.values():
        pairs = [pair for result in own for pair in result.pairs]
        relative |= relative_columns([result.row for result in own], pairs)
    rows = [result.row | relative.get(result.row["cell"], {}) for result in results]
    return with_best(to_table(rows, schema.SUMMARY))


def tables_of(cells: Sequence[CellFiles]) -> dict[str, pa.Table]:
    """Every table of a run."""
    parts = [cells[at : at + CELLS_PER_PART] for at in range(0, len(cells), CELLS_PER_PART)]
    results, tables = zip(*mapped(_read_part, parts, len(cells)), strict=True)
    others = {name: pa.concat_tables(part[name] for part in tables) for name in tables[0]}
    return {"summary": _summary([result for part in results for result in part])} | others


def check_tables(output: Path) -> None:
    """Refuse if something of the user's is in the way of the tables, or of their archive."""
    Output(output).check(files.TABLES)
    if (output / files.SUMMARY).exists():
        check_folder(output / files.ARCHIVE)


def write_tables(tables: dict[str, pa.Table], output: Path) -> None:
    """Write the tables and summary.csv, after archiving those that are there."""
    check_tables(output)
    _archive(output)
    # The summary goes last, so that an interrupted job leaves the run visibly out of date.
    contents = {f"{name}.parquet": parquet_bytes(table) for name, table in reversed(tables.items())}
    # A table that these results lack would describe other cells than the summary.
    Output(output).write({files.CSV: csv_text(tables["summary"]), **contents}, files.TABLES)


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
    paths = (output / f"{name}.parquet" for name in reversed(schema.TABLES))
    copies = {path.name: path.read_bytes() for path in paths if path.exists()}
    Output(output / files.ARCHIVE / f"{written}-{digest}").write(copies)
