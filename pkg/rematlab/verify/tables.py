"""The two Parquet tables of a verification, made from its items' records."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rematlab.results.schema import Column
from rematlab.results.store import parquet_bytes, to_table
from rematlab.spec.values import Row
from rematlab.verify.items import DEVICE, PASSED, SKIPPED, Item, Record
from rematlab.verify.sizes import Device, cells_for
from rematlab.verify.suite import SUITE_VERSION

ITEMS_FILE, CELLS_FILE, LOG_FILE = "items.parquet", "cells.parquet", "verify.log"
MEMORY_TOLERANCE, TIME_TOLERANCE = 0.1, 0.2

_COMMON = {
    "suite_version": Column("int64", "setting", "Rows of one version can be compared."),
    "platform": Column("string", "environment", "cpu, gpu or tpu."),
    "device_kind": Column("string", "environment", "What JAX calls the device."),
    "capacity_bytes": Column("int64", "environment", "The memory that JAX may use on it."),
    "versions": Column("string", "environment", "Of Python and the libraries."),
    "flags": Column("string", "environment", "The variables that steer JAX and XLA."),
    "status": Column("string", "outcome", "passed, skipped, failed, crashed, timeout or pending."),
    "detail": Column("string", "outcome", "What was seen, or why nothing was."),
}
ITEM_COLUMNS = {
    "item": Column("string", "setting", "The item's name."),
    **_COMMON,
    "started_at": Column("double", "measured", "Unix time."),
    "seconds": Column("double", "measured", "How long the item took."),
    "error": Column("double", "measured", "The largest relative error of a check of values."),
    "tolerance": Column("double", "setting", "The largest that passes."),
    "matmul_flops": Column("double", "measured", "FLOP/s of a large matmul."),
    "memory_bandwidth": Column("double", "measured", "Bytes read and written in a second."),
    "host_bandwidth": Column("double", "measured", "Bytes a second, to or from pinned memory."),
    "link_bandwidth": Column("double", "measured", "Bytes a second into a device, from others."),
    "target_entry": Column("string", "measured", "A config's `target` with those rates."),
}
CELL_COLUMNS = {
    "cell": Column("string", "setting", "The scenario and the policy."),
    "cell_spec": Column("string", "setting", "The whole cell, as JSON."),
    **_COMMON,
    "measured_peak_bytes": Column("int64", "measured", "Peak memory while the step ran."),
    "at_most_bytes": Column("int64", "measured", "That, or an earlier peak that hides it."),
    "step_s": Column("double", "measured", "The median step."),
    "fused_attention": Column("bool", "compiler", "Whether the step calls cuDNN or splash."),
    "peak_bytes": Column("int64", "compiler", "From the compiler for the device that is here."),
    "host_bytes": Column("int64", "compiler", "The same, in host memory."),
    "compile_s": Column("double", "compiler", "How long that compiler took."),
    "target": Column("string", "setting", "The name of the target that predictions are for."),
    "target_devices": Column("int64", "setting", "1, or the smallest slice that it comes in."),
    "target_peak_bytes": Column("int64", "compiler", "From the compiler for that absent target."),
    "estimated_peak_bytes": Column("int64", "estimated", "For that target, without a compiler."),
    "estimated_step_s": Column("double", "estimated", "For that target."),
    "calibrated_step_s": Column("double", "estimated", "For the entry with the measured rates."),
    "off": Column("string", "outcome", "The predictions that miss by more than the tolerance."),
}
# For each prediction, the measurement that it is held against, and the tolerance.
PREDICTIONS = {
    "peak_bytes": ("measured_peak_bytes", MEMORY_TOLERANCE),
    "target_peak_bytes": ("measured_peak_bytes", MEMORY_TOLERANCE),
    "estimated_peak_bytes": ("measured_peak_bytes", MEMORY_TOLERANCE),
    "estimated_step_s": ("step_s", TIME_TOLERANCE),
    "calibrated_step_s": ("step_s", TIME_TOLERANCE),
}


def deviations(row: Row) -> dict[str, float]:
    """By column, a cell's prediction over its measurement, less 1, where both are known.

    Only the compiler that is here predicts a CPU: the others model an accelerator's kernels.
    """
    columns = ["peak_bytes"] if row.get("platform") == "cpu" else list(PREDICTIONS)
    pairs = {name: (row.get(name), row.get(PREDICTIONS[name][0])) for name in columns}
    return {name: ours / real - 1 for name, (ours, real) in pairs.items() if ours and real}


def off_columns(row: Row) -> list[str]:
    """The predictions of a cell that miss by more than their tolerance."""
    return [name for name, off in deviations(row).items() if abs(off) > PREDICTIONS[name][1]]


def _within(record: Record, columns: Mapping[str, Column]) -> Row:
    return {name: value for name, value in record.items() if name in columns and value is not None}


@dataclass(frozen=True)
class Findings:
    """A suite's items, and what has become of each so far, by its name."""

    items: Sequence[Item]
    records: Mapping[str, Record]
    device: Device | None

    @property
    def failures(self) -> list[str]:
        """The names of the items that neither passed nor were skipped."""
        good = (PASSED, SKIPPED)
        return [name for name, record in self.records.items() if record["status"] not in good]

    def _common(self) -> Row:
        return {"suite_version": SUITE_VERSION} | self.records[DEVICE].get("environment", {})

    def item_rows(self) -> list[Row]:
        """One for each item."""
        return [
            _within(self._common() | self.records[item.name] | {"item": item.name}, ITEM_COLUMNS)
            for item in self.items
        ]

    def cell_rows(self) -> list[Row]:
        """One for each cell, with its measurements beside its predictions."""
        rows = []
        for name, cell in cells_for(self.device).items() if self.device else ():
            if f"cells/{name}" in self.records:
                row = self._common() | {"cell": name, "cell_spec": cell.to_json()}
                # The measurement comes last, so that status and detail are its own.
                for kind in ("estimate", "compile", "cells"):
                    row |= {"detail": None} | self.records[f"{kind}/{name}"]
                row["off"] = ", ".join(off_columns(row)) or None
                rows.append(_within(row, CELL_COLUMNS))
        return rows

    def contents(self) -> dict[str, bytes]:
        """The Parquet files, by their names."""
        return {
            ITEMS_FILE: parquet_bytes(to_table(self.item_rows(), ITEM_COLUMNS)),
            CELLS_FILE: parquet_bytes(to_table(self.cell_rows(), CELL_COLUMNS)),
        }
