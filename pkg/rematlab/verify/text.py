"""A verification's findings, as a terminal shows them."""

from collections import Counter
from pathlib import Path

from rematlab.display import Block, Table
from rematlab.spec.units import count_of, format_bytes, format_seconds
from rematlab.spec.values import Row
from rematlab.verify.items import PASSED, RATES, SKIPPED, Record
from rematlab.verify.tables import (
    LOG_FILE,
    MEMORY_TOLERANCE,
    TIME_TOLERANCE,
    Findings,
    deviations,
    off_columns,
)

# The headings of a table's columns, the first of which is what the others predict.
_MEMORY = {
    "measured_peak_bytes": "memory, measured",
    "peak_bytes": "compiled here",
    "target_peak_bytes": "compiled absent",
    "estimated_peak_bytes": "estimated",
}
_TIME = {
    "step_s": "step, measured",
    "estimated_step_s": "estimated",
    "calibrated_step_s": "with measured rates",
}
_PREDICTED = {"estimate": "estimated", "compile": "compiled absent"}


def progress_line(name: str, record: Record) -> str:
    """For an item that has just ended."""
    took = f" ({record['seconds']:.0f} s)" if "seconds" in record else ""
    return f"{record['status']:8}{name}{took}"


def _item_table(findings: Findings) -> Table:
    """Cells and predictions have a table of their own, and are listed here if they went wrong."""
    rows = []
    for item in findings.items:
        record = findings.records[item.name]
        if item.is_prediction:
            is_shown = item.name in findings.failures
        else:
            is_shown = not item.name.startswith("cells/") or record["status"] != PASSED
        if is_shown:
            rows.append((item.name, record["status"], record.get("detail", "")))
    return Table(("item", "status", "what was seen"), rows)


def _figure(row: Row, column: str) -> str:
    if column not in row:
        return "-"
    text = (format_seconds if column.endswith("_s") else format_bytes)(row[column])
    if (deviation := deviations(row).get(column)) is None:
        return text
    return f"{text} {deviation:+.0%}{' !' if column in off_columns(row) else ''}"


def _cell_table(rows: list[Row], headings: dict[str, str]) -> Table:
    lines = [(row["cell"], *(_figure(row, column) for column in headings)) for row in rows]
    return Table(("cell", *headings.values()), lines)


def _target_notes(findings: Findings, rows: list[Row]) -> list[str]:
    """What the predictions are for."""
    if findings.device and findings.device.is_cpu:
        return ["The estimates model an accelerator, so they are not held against a CPU."]
    predicted = next((row for row in rows if "target" in row), None)
    if predicted is None:
        return []
    notes = [f"Predictions are for the target {predicted['target']}."]
    if (devices := predicted.get("target_devices", 1)) > 1:
        notes.append(
            f"Its smallest slice has {devices} devices, so predicted times include an exchange "
            "of gradients that the measured ones lack."
        )
    return notes


def _gap_notes(findings: Findings, rows: list[Row]) -> list[str]:
    """Why figures are missing, where no item went wrong."""
    unmeasured = [
        f"{row['cell']}: {row['detail']}."
        for row in rows
        if row["status"] == PASSED and "measured_peak_bytes" not in row
    ]
    skipped = Counter(
        (item.name.partition("/")[0], findings.records[item.name]["detail"])
        for item in findings.items
        if item.is_prediction and findings.records[item.name]["status"] == SKIPPED
    )
    return unmeasured + [
        f"Not {_PREDICTED[kind]} ({count_of(count, 'cell')}): {reason}."
        for (kind, reason), count in skipped.items()
    ]


def _cell_blocks(findings: Findings) -> list[Block]:
    rows = findings.cell_rows()
    if not rows:
        return []
    held = sum(len(deviations(row)) for row in rows)
    off = sum(len(off_columns(row)) for row in rows)
    count = (
        f"Off (!) by more than {MEMORY_TOLERANCE:.0%} in memory or {TIME_TOLERANCE:.0%} in time: "
        f"{off} of {count_of(held, 'prediction')}."
    )
    notes = [count, *_target_notes(findings, rows), *_gap_notes(findings, rows)]
    return [_cell_table(rows, _MEMORY), _cell_table(rows, _TIME), "\n".join(notes)]


def summary_blocks(findings: Findings, folder: Path) -> list[Block]:
    """The items, the cells, the entry for a config, and the verdict."""
    blocks = [_item_table(findings), *_cell_blocks(findings)]
    if entry := findings.records[RATES].get("target_entry"):
        is_cpu = findings.device and findings.device.is_cpu
        note = "This device, for a config"
        if is_cpu:
            note = "A CPU's rates on a GPU's base: only an example of the entry's form"
        blocks.append(f"# {note}\ntarget: {entry}")
    counts = Counter(
        findings.records[item.name]["status"]
        for item in findings.items
        if not item.is_prediction or item.name in findings.failures
    )
    verdict = ", ".join(f"{count} {status}" for status, count in counts.items())
    log = f"; see {LOG_FILE} there" if findings.failures else ""
    return [*blocks, f"{verdict}. Results are in {folder.absolute()}{log}"]
