"""`rematlab compare`: what changed between two results folders."""

import json
from pathlib import Path
from typing import Any

from rematlab.display import Table
from rematlab.results.compare import IDENTITY, METRICS, compare
from rematlab.results.scenarios import describe, varying
from rematlab.results.schema import SUMMARY
from rematlab.results.store import read_summary, read_table
from rematlab.spec.errors import InputError, quote, unknown
from rematlab.spec.plan import Plan
from rematlab.spec.units import count_of, format_bytes, format_seconds


def _share(text: str) -> float:
    try:
        share = float(text.strip().removesuffix("%")) / (100 if text.strip().endswith("%") else 1)
    except ValueError:
        share = -1
    if not (0 <= share < 1 or (share >= 1 and text.strip().endswith("%"))):
        raise InputError(f"--tolerance: {quote(text)} is not a share. Write it like 5% or 0.05")
    return share


def _words(change: dict[str, Any]) -> str:
    column, values = change["column"], (change["before"], change["after"])
    if column == "status":
        return " → ".join(values)
    if column == "plan":
        return " → ".join(Plan.from_dict(plan).describe() for plan in values)
    sizes = " → ".join(map(format_bytes if column.endswith("_bytes") else format_seconds, values))
    return f"{sizes} ({values[1] / values[0] - 1:+.0%})" if values[0] else sizes


def compare_folders(before: Path, after: Path, metric: str, tolerance: str, as_json: bool) -> bool:
    """Print the changes. Returns whether one is a regression."""
    if metric.lower() not in (*METRICS, "all"):
        raise InputError(f"--metric: {unknown('metric', metric, (*METRICS, 'all'))}")
    first, second = read_summary(before), read_summary(after)
    stored = [read_table(folder / "summary.parquet").column_names for folder in (before, after)]
    unrecorded = [name for name in SUMMARY if not all(name in names for names in stored)]
    found = compare(first, second, metric.lower(), _share(tolerance), unrecorded)
    if as_json:
        print(json.dumps(found, indent=2))
        return found["regression"]
    names = ["model", "devices", *(name for name in varying(first) if name in IDENTITY)]
    rows = [
        (
            ", ".join(
                [*(describe(name, one["cell"][name]) for name in names), one["cell"]["policy"]]
            ),
            change["column"],
            _words(change),
            "REGRESSION" if change["regression"] else "",
        )
        for one in found["changed"]
        for change in one["changes"]
    ]
    if rows:
        print(Table(("cell", "what", "change", ""), rows).text())
        differed = dict.fromkeys(line for one in found["changed"] for line in one["environment"])
        print(f"\nWhat differed around them: {'; '.join(differed) or 'nothing that is recorded'}.")
    print(
        f"{len(found['changed'])} of {count_of(found['compared'], 'cell')} changed; "
        f"{found['without_times']} had no times to compare. Only in the first run: "
        f"{found['only_before']}; only in the second: {found['only_after']}."
    )
    if found["estimated"]:
        print(
            f"Not compiled in one run or both: {count_of(found['estimated'], 'cell')}. Estimates "
            f"are compared only with estimates; {found['unlike_memory']} had no memory to compare."
        )
    return found["regression"]
