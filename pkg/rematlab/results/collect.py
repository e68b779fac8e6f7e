"""Joins each cell's records into the run's tables."""

import hashlib
import json
import shutil
import statistics
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from rematlab.results import files, schema
from rematlab.results.hardware import peak_flops
from rematlab.results.stats import interval
from rematlab.results.store import Row, read_rows, to_table, write_rows
from rematlab.spec.cell import Cell
from rematlab.spec.model import model_to_dict

NOISY_SPREAD = 0.15
BUSY_HOST = 0.15


class CellFiles(NamedTuple):
    """A cell's folder, and the names of its records. Without a check it was only compiled."""

    folder: Path
    check: str | None
    rounds: Sequence[str]


def settings_row(cell: Cell) -> Row:
    """The columns that say which cell a row is."""
    per_device, rest = divmod(cell.batch_size, cell.devices)
    return {
        "model": cell.model.name,
        "policy": cell.plan.name,
        "per_device_batch_size": None if rest else per_device,
        "plan": json.dumps(cell.plan.to_dict(), ensure_ascii=False),
        **cell.settings(),
        **{key: value for key, value in cell.model if key in schema.SUMMARY},
        "model_spec": json.dumps(model_to_dict(cell.model), ensure_ascii=False),
        "target_spec": cell.target and cell.target.model_dump_json(),
    }


def _merge(row: Row, record: Row) -> None:
    """Add a later stage's record. The first failure stands."""
    warnings = " | ".join(filter(None, (row.get("warnings"), record.get("warnings"))))
    if row.get("status", "ok") in schema.FITS:
        row |= record
    row["warnings"] = " | ".join(dict.fromkeys(warnings.split(" | "))) or None


def _timing(row: Row, rounds: list[list[Row]]) -> Row:
    firsts = [steps[0] for steps in rounds]
    medians = [statistics.median(step["step_s"] for step in steps) for steps in rounds]
    step_s, low, high = interval(medians)
    other_load = max(first["other_load"] for first in firsts)
    peak = peak_flops(row["device_kind"], row["dtype"])
    warnings = []
    if len(rounds) == 1:
        warnings.append("one round gives no interval; raise rounds")
    if max(medians) / min(medians) > 1 + NOISY_SPREAD:
        spread = max(medians) / min(medians) - 1
        warnings.append(f"noisy: rounds differ by {spread:.0%}; raise rounds or quiet the host")
    if other_load > BUSY_HOST:
        warnings.append(f"busy host: others used {other_load:.0%} of the cores while timing")
    return {
        "status": "ok",
        "step_s": step_s,
        "step_s_low": low,
        "step_s_high": high,
        "rounds": len(rounds),
        "tokens_per_s": row["seq_len"] and row["batch_size"] * row["seq_len"] / step_s,
        "mfu": peak
        and row.get("model_flops")
        and row["model_flops"] / step_s / row["devices"] / peak,
        "first_timed_at": min(first["timed_at"] for first in firsts),
        "last_timed_at": max(first["timed_at"] for first in firsts),
        "load_1m": max(first["load_1m"] for first in firsts),
        "other_load": other_load,
        "allocator": firsts[0]["allocator"],
        "host": firsts[0]["host"],
        "warnings": " | ".join(warnings),
    }


def cell_rows(cell_files: CellFiles) -> dict[str, list[Row]]:
    """One cell's rows of each table."""
    folder = cell_files.folder
    cell = files.read_cell(folder)
    row = settings_row(cell) | {"cell": folder.name}
    key = {name: row[name] for name in schema.KEY}
    if cell.target:
        cell_files = CellFiles(folder, None, ())
    for name in filter(None, (files.COMPILED, cell_files.check)):
        _merge(row, read_rows(folder / name)[0])
    row |= dict.fromkeys(row["ignored"].split(", ") if "ignored" in row else ())
    rounds = []
    for number, name in enumerate(cell_files.rounds, 1):
        records = read_rows(folder / name)
        _merge(row, {k: v for k, v in records[0].items() if k in ("status", "reason", "warnings")})
        if "step_s" in records[0]:
            own = [{k: v for k, v in record.items() if k in schema.STEPS} for record in records]
            rounds.append([key | {"round": number} | record for record in own])
    if rounds and row["status"] in schema.FITS:
        _merge(row, _timing(row, rounds))
    tables = {"summary": [row], "steps": [step for steps in rounds for step in steps]}
    for table, name in (("residuals", files.RESIDUALS), ("timeline", files.TIMELINE)):
        tables[table] = [key | one for one in read_rows(folder / name)] if "params" in row else []
    return tables


def collect(cells: Iterable[CellFiles], output: Path) -> None:
    """Write the tables and summary.csv, after archiving those that are there."""
    parts = [cell_rows(cell) for cell in cells]
    tables = {name: [row for part in parts for row in part[name]] for name in schema.TABLES}
    _archive(output)
    # The summary goes last, so that an interrupted job leaves the run visibly out of date.
    _write_csv(output / "summary.csv", tables["summary"])
    for name, columns in reversed(schema.TABLES.items()):
        write_rows(output / f"{name}.parquet", tables[name], columns)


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


def _write_csv(path: Path, rows: list[Row]) -> None:
    def as_text(value: object) -> object:
        # A spreadsheet would run a cell that starts like a formula.
        return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@")) else value

    table = to_table([{k: as_text(v) for k, v in row.items()} for row in rows], schema.SUMMARY)
    files.write_text(path, table.to_pandas(integer_object_nulls=True).to_csv(index=False))
