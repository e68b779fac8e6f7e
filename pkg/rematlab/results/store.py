"""Reads and writes versioned Parquet."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.parquet as pq

from rematlab.results.schema import RECORD, SCHEMA_VERSION, TABLES, VERSION_KEY, Column
from rematlab.runtime.files import replacing
from rematlab.spec.errors import InputError
from rematlab.spec.values import Row

if TYPE_CHECKING:
    import pandas as pd

# A table without these is not an older one, but another table.
_IN_EVERY_RELEASE = ("model", "policy", "status")


def to_table(rows: Sequence[Row], columns: Mapping[str, Column]) -> pa.Table:
    """Rows with every column, null where a row lacks it."""
    if stray := {key for row in rows for key in row} - set(columns):
        raise KeyError(f"not in the schema: {sorted(stray)}")
    fields = [(name, pa.type_for_alias(column.type)) for name, column in columns.items()]
    return pa.Table.from_pylist(rows, pa.schema(fields, {VERSION_KEY: str(SCHEMA_VERSION)}))


def parquet_bytes(table: pa.Table) -> bytes:
    """A table as the content of a Parquet file."""
    sink = pa.BufferOutputStream()
    pq.write_table(table.replace_schema_metadata({VERSION_KEY: str(SCHEMA_VERSION)}), sink)
    return sink.getvalue().to_pybytes()


def csv_text(table: pa.Table) -> str:
    """A table as the content of a CSV file."""
    # Few readers of records need this, and it is slow to import.
    import pyarrow.compute as pc

    def as_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
        # A spreadsheet would run a cell that starts like a formula.
        is_text = pa.types.is_string(column.type)
        return pc.replace_substring_regex(column, "^([=+@-])", r"'\1") if is_text else column

    escaped = pa.table(list(map(as_text, table.columns)), table.column_names)
    return escaped.to_pandas(integer_object_nulls=True).to_csv(index=False)


def write_table(path: Path, table: pa.Table) -> None:
    """Write a whole table, or leave the old one."""
    with replacing(path) as scratch:
        scratch.write_bytes(parquet_bytes(table))


def write_rows(path: Path, rows: Sequence[Row], columns: Mapping[str, Column]) -> None:
    """The same, from rows."""
    write_table(path, to_table(rows, columns))


def write_record(path: Path, rows: Sequence[Row], columns: Mapping[str, Column] = RECORD) -> None:
    """The same, with only the columns that the rows have: a large run reads very many of these."""
    write_rows(path, rows, {name: columns[name] for row in rows for name in row})


def read_table(path: Path) -> pa.Table:
    """A table that rematlab wrote, in a version that this release knows."""
    try:
        table = pq.ParquetFile(pa.BufferReader(path.read_bytes())).read(use_threads=False)
    except FileNotFoundError:
        raise InputError(f"{path}: not found. Name a results folder, or run a grid first") from None
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{path}: unreadable ({error}). Delete it and run again") from None
    version = (table.schema.metadata or {}).get(VERSION_KEY, b"").decode(errors="replace")
    if not version.isdecimal():
        raise InputError(f"{path}: has no rematlab schema version. Use the file that a run wrote")
    if int(version) > SCHEMA_VERSION:
        raise InputError(f"{path}: schema version {version} is from a newer rematlab. Upgrade")
    return table


def rows_of(table: pa.Table) -> list[Row]:
    """A table's rows, without their nulls."""
    return [{k: v for k, v in row.items() if v is not None} for row in table.to_pylist()]


def read_rows(path: Path) -> list[Row]:
    """The same for a file."""
    return rows_of(read_table(path))


def with_columns(table: pa.Table, columns: Mapping[str, Column]) -> pa.Table:
    """The table with these columns first. Those that it lacks, as an older file may, are null."""
    return pa.concat_tables([to_table([], columns), table], promote_options="permissive")


def read_checked(folder: str | os.PathLike[str], name: str) -> pa.Table:
    """One of a results folder's tables, with every column of this release."""
    path = Path(folder) / f"{name}.parquet"
    table = read_table(path)
    for column in _IN_EVERY_RELEASE:
        if column in TABLES[name] and column not in table.column_names:
            raise InputError(f"{path}: lacks the column {column}. Use the file that a run wrote")
    table = with_columns(table, TABLES[name])
    if name != "summary":
        return table
    # Few readers of records need this, and it is slow to import.
    from rematlab.results.best import with_best

    return with_best(table)


def read_summary(folder: str | os.PathLike[str]) -> pd.DataFrame:
    """The summary of a results folder: one row per cell, with every column of this release."""
    return read_checked(folder, "summary").to_pandas()
