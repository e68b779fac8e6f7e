"""Joins each cell's records into the run's tables."""

import hashlib
import json
import shutil
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rematlab.results import files, schema
from rematlab.results.hardware import peak_flops
from rematlab.results.stats import interval
from rematlab.results.store import Row, read_rows, read_table, to_table, write_table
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
    other_load = max(
        (first["other_load"] for first in firsts if "other_load" in first), default=None
    )
    peak = peak_flops(row["device_kind"], row["dtype"])
    warnings = []
    if len(rounds) == 1:
        warnings.append("one round gives no interval; raise rounds")
    if max(medians) / min(medians) > 1 + NOISY_SPREAD:
        spread = max(medians) / min(medians) - 1
        warnings.append(f"noisy: rounds differ by {spread:.0%}; raise rounds or quiet the host")
    if other_load and other_load > BUSY_HOST:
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
        **{key: firsts[0][key] for key in ("host", "cpu", "cores") if key in firsts[0]},
        "warnings": " | ".join(warnings),
    }


def _on_one_hardware(row: Row, rounds: list[list[Row]]) -> list[list[Row]]:
    """A cluster may run rounds on unlike nodes. Only those on the commonest kind count."""

    def hardware(steps: list[Row]) -> tuple[Any, ...]:
        return steps[0].get("device_kind", row["device_kind"]), steps[0].get("cpu")

    kinds = [hardware(steps) for steps in rounds if hardware(steps)[0] == row["device_kind"]]
    kept = [steps for steps in rounds if kinds and hardware(steps) == statistics.mode(kinds)]
    if len(kept) < len(rounds):
        _merge(
            row,
            {"warnings": f"{len(rounds) - len(kept)} rounds on other hardware are left out"},
        )
    return kept


def cell_rows(cell_files: CellFiles) -> tuple[Row, list[Row]]:
    """One cell's row of the summary and its timed steps, from the records that exist."""
    folder = cell_files.folder
    cell, present = files.read_cell(folder), {path.name for path in folder.iterdir()}
    row = settings_row(cell) | {"cell": folder.name}
    key = {name: row[name] for name in schema.KEY}
    jobs: dict[str, Any] = {"compile": files.COMPILED}
    if cell_files.check and not cell.target:
        jobs["check"] = cell_files.check
        jobs |= {f"round {number}": name for number, name in enumerate(cell_files.rounds, 1)}
    missing = ", ".join(job for job, name in jobs.items() if name not in present)
    if files.COMPILED not in present:
        return row | {"status": "pending", "reason": "not compiled yet", "missing": missing}, []
    rounds = []
    for job, name in jobs.items():
        first, *rest = read_rows(folder / name) if name in present else [{}]
        if not job.startswith("round"):
            _merge(row, first)
            continue
        _merge(row, {k: v for k, v in first.items() if k in ("status", "reason", "warnings")})
        if "step_s" in first:
            own = [{k: v for k, v in step.items() if k in schema.STEPS} for step in (first, *rest)]
            rounds.append([key | {"round": int(job.split()[1])} | step for step in own])
    row |= dict.fromkeys(row["ignored"].split(", ") if "ignored" in row else ())
    if rounds and row["status"] in schema.FITS and (alike := _on_one_hardware(row, rounds)):
        _merge(row, _timing(row, alike))
    row["missing"] = missing if missing and row["status"] in schema.FITS else None
    return row, [step for steps in rounds for step in steps]


def _gathered(cells: Sequence[CellFiles], summary: pa.Table, name: str) -> pa.Table:
    """The cells' own files of this name, each row under its cell's key."""
    whole = to_table([], schema.TABLES[name])
    places = [i for i, count in enumerate(summary["params"].to_pylist()) if count is not None]
    parts = [read_table(cells[place].folder / f"{name}.parquet") for place in places]
    keys = summary.select(list(schema.KEY)).take(
        np.repeat(places, [len(p) for p in parts]).astype(int)
    )
    own = pa.concat_tables(
        [whole.drop_columns(list(schema.KEY)), *parts], promote_options="default"
    )
    return pa.table(keys.columns + own.columns, schema=whole.schema)


def tables_of(cells: Sequence[CellFiles]) -> dict[str, pa.Table]:
    """Every table of a run."""
    rows, steps = [], []
    for row, own_steps in map(cell_rows, cells):
        rows.append(row)
        steps.append(to_table(own_steps, schema.STEPS))
    tables = {"summary": to_table(rows, schema.SUMMARY), "steps": pa.concat_tables(steps)}
    return tables | {
        name: _gathered(cells, tables["summary"], name) for name in ("residuals", "timeline")
    }


def write_tables(tables: dict[str, pa.Table], output: Path) -> None:
    """Write the tables and summary.csv, after archiving those that are there."""
    _archive(output)
    # The summary goes last, so that an interrupted job leaves the run visibly out of date.
    _write_csv(output / "summary.csv", tables["summary"].to_pylist())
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


def _write_csv(path: Path, rows: list[Row]) -> None:
    def as_text(value: object) -> object:
        # A spreadsheet would run a cell that starts like a formula.
        return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@")) else value

    table = to_table([{k: as_text(v) for k, v in row.items()} for row in rows], schema.SUMMARY)
    files.write_text(path, table.to_pandas(integer_object_nulls=True).to_csv(index=False))
