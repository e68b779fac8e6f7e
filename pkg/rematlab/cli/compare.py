"""`rematlab compare`: what changed between two results folders."""

import json
from collections.abc import Iterator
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
    if column == "relative_time":
        sizes = " → ".join(f"{value:.3f}" for value in values)
    else:
        words = format_bytes if column.endswith("_bytes") else format_seconds
        sizes = " → ".join(map(words, values))
    return f"{sizes} ({values[1] / values[0] - 1:+.1%})" if values[0] else sizes


def _remarks(found: dict[str, Any]) -> Iterator[str]:
    """What was compared, and how to read the changes of time."""
    changes = [change for one in found["changed"] for change in one["changes"]]
    yield f"{len(found['changed'])} of {count_of(found['compared'], 'cell')} changed."
    if found["unresolved"]:
        yield (
            "An unresolved change is within the noise of the two runs, so it is not called a "
            "regression. More rounds or a quieter host would tell."
        )
    slower = [c for c in changes if c["column"] == "step_s" and c["after"] > c["before"]]
    ratios_held = not any(c["column"] == "relative_time" and c["resolved"] for c in changes)
    if ratios_held and 1 < len(slower) == found["compared"] - found["without_times"]:
        yield (
            "Every timed cell became slower, so the cause is code that they share, or the machine "
            "itself. Repeat the first run to tell which."
        )
    for key, words in (
        ("without_times", "Without an interval or an estimate of time in both runs"),
        ("only_before", "Only in the first run"),
        ("only_after", "Only in the second run"),
    ):
        if found[key]:
            yield f"{words}: {count_of(found[key], 'cell')}."
    if found["estimated"]:
        yield (
            f"Not compiled in one run or both: {count_of(found['estimated'], 'cell')}. Estimates "
            f"are compared only with estimates; {found['unlike_memory']} had no memory to compare."
        )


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
            "REGRESSION" if change["regression"] else "" if change["resolved"] else "unresolved",
        )
        for one in found["changed"]
        for change in one["changes"]
    ]
    if rows:
        print(Table(("cell", "what", "change", ""), rows).text())
        differed = dict.fromkeys(line for one in found["changed"] for line in one["environment"])
        print(f"\nWhat differed around them: {'; '.join(differed) or 'nothing that is recorded'}.")
    print("\n".join(_remarks(found)))
    return found["regression"]
