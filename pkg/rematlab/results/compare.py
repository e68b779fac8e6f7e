"""What changed between two runs, and which of it they can tell from noise."""

import json
import math
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

import pandas as pd

from rematlab.results.peak import is_estimate
from rematlab.results.schema import FITS, SCENARIO
from rematlab.results.stats import resolves_ratios, resolves_times
from rematlab.spec.errors import InputError
from rematlab.spec.layout import PARALLEL_KEYS
from rematlab.spec.values import Row

# The hardware is no part of what pairs two cells: it is one of the things that may have changed.
IDENTITY = [*(name for name in SCENARIO if name not in ("run", "device_kind")), "policy"]
ENVIRONMENT = (
    "device_kind",
    "cpu",
    "cores",
    "host",
    "flags",
    "allocator",
    "model_spec",
    "target_spec",
)
METRICS = {"memory": ("peak_bytes", "host_bytes"), "time": ("step_s", "estimated_step_s")}
# The column that stands for one of the compiler's, where a cell was not compiled.
_ESTIMATES = {"peak_bytes": "estimated_peak_bytes", "host_bytes": "estimated_host_bytes"}


def _finished(summary: pd.DataFrame) -> list[Row]:
    rows = summary.astype(object).where(summary.notna(), None).to_dict("records")
    return [row for row in rows if row["status"] != "pending"]


def _ignored_by_model(rows: list[Row]) -> dict[str, list[str]]:
    """The settings that each model does not take. Only a cell that was compiled can tell."""
    compiled = (row for row in rows if row["ignored"] or row["params"] is not None)
    return {row["model"]: (row["ignored"] or "").split(", ") for row in compiled}


def _by_identity(
    rows: list[Row], other_run: list[Row], left_out: Collection[str]
) -> dict[tuple[object, ...], Row]:
    """The rows by their values of IDENTITY, and then a count.

    Cells that differ only in a setting which their model ignores are alike in all those values,
    and are paired in order.
    """
    ignored = _ignored_by_model(other_run) | _ignored_by_model(rows)
    keyed: dict[tuple[object, ...], Row] = {}
    seen: Counter[tuple[object, ...]] = Counter()
    for row in rows:
        unused = {*left_out, *ignored.get(row["model"], ())}
        identity = tuple(None if name in unused else row[name] for name in IDENTITY)
        first = keyed.get((*identity, 0), row)
        kinds = {first["device_kind"], row["device_kind"]} - {None}
        if first["run"] != row["run"] or len(kinds) > 1:
            raise InputError(
                "a summary has one cell on several kinds of hardware. Compare single runs"
            )
        keyed[*identity, seen[identity]] = row
        seen[identity] += 1
    return keyed


def _differences(a: Row, b: Row, unrecorded: Collection[str]) -> Iterator[str]:
    old, new = (
        dict(item.split(" ", 1) for item in (row["versions"] or "").split(", ") if item)
        | {name: row[name] for name in ENVIRONMENT if name not in unrecorded}
        | {"compile": "false" if is_estimate(row) else "true"}
        for row in (a, b)
    )
    for name in (name for name in old | new if old.get(name) != new.get(name)):
        if not name.endswith("_spec"):
            yield f"{name} {old.get(name) or 'none'} → {new.get(name) or 'none'}"
        else:
            yield f"{name} changed"


def _is_unlike(a: Row, b: Row) -> bool:
    """Whether one row has only an estimate of its memory, and the other only the compiler's."""
    return any(
        is_estimate(one) and other["peak_bytes"] and not other["estimated_peak_bytes"]
        for one, other in ((a, b), (b, a))
    )


def _gap(a: Row, b: Row, column: str, tolerance: float) -> float:
    """The log of a time's change; 0 if it is within the tolerance, or cannot be taken."""
    if not (a[column] and b[column]):
        return 0
    if column == "relative_time" and a["baseline"] != b["baseline"]:
        return 0
    gap = math.log(b[column] / a[column])
    return gap if abs(gap) > math.log1p(tolerance) else 0


def _time_changes(a: Row, b: Row, tolerance: float) -> Iterator[tuple[str, bool, bool]]:
    """Each measured column that changed, whether the runs resolve that, and if it is a regression.

    A machine's speed drifts, which widens the intervals of `step_s` but cancels in the ratio to the
    baseline. So a ratio that moved the same way resolves a change that the times alone do not. A
    ratio that rose by itself is no regression, since the baseline may have become faster.
    """
    step, ratio = (_gap(a, b, column, tolerance) for column in ("step_s", "relative_time"))
    ratio_is_resolved = bool(ratio) and resolves_ratios(a, b, abs(ratio))
    is_confirmed = ratio_is_resolved and step * ratio > 0
    if step:
        is_resolved = is_confirmed or resolves_times(a, b, abs(step))
        yield "step_s", is_resolved, is_resolved and step > 0
    if ratio:
        yield "relative_time", ratio_is_resolved, is_confirmed and ratio > 0


def _changes(a: Row, b: Row, columns: list[str], tolerance: float) -> Iterator[Row]:
    def change(column: str, regression: bool, resolved: bool = True) -> Row:
        values = {"column": column, "before": a[column], "after": b[column]}
        return values | {"regression": regression, "resolved": resolved}

    if (a["status"] in FITS) != (b["status"] in FITS) or b["status"] == "wrong" != a["status"]:
        yield change("status", b["status"] not in FITS)
    if a["plan"] != b["plan"]:
        yield change("plan", False) | {
            "before": json.loads(a["plan"]),
            "after": json.loads(b["plan"]),
        }
    if is_estimate(a) or is_estimate(b):
        # An estimate is never held against the compiler's figure.
        columns = [_ESTIMATES.get(name, name) for name in columns]
    for column in (name for name in columns if a[name] is not None and b[name] is not None):
        if column == "step_s":
            for name, is_resolved, is_worse in _time_changes(a, b, tolerance):
                yield change(name, is_worse, is_resolved)
            continue
        low, high = sorted((a[column], b[column]))
        # The planner may use all of its budget, so more memory within that is no loss.
        spends = a["policy"] == "auto" and column.endswith("_bytes") and a["plan"] != b["plan"]
        if high > low * (1 + tolerance):
            yield change(column, b[column] > a[column] and not spends and a["status"] in FITS)


def compare(
    before: pd.DataFrame,
    after: pd.DataFrame,
    metric: str,
    tolerance: float,
    unrecorded: Collection[str] = (),
) -> Row:
    """The changed cells, and counts of the rest.

    Args:
        before: The earlier run's summary.
        after: The later run's.
        metric: memory, time or all.
        tolerance: The share by which a value may change unremarked.
        unrecorded: The columns that one of the stored summaries lacks. Such a setting keeps no
            cells apart, unless the other run varies it.
    """
    # A release without one of these settings ran every cell with it at 1.
    unsplit = dict.fromkeys(PARALLEL_KEYS, 1)
    before, after = before.fillna(unsplit), after.fillna(unsplit)
    left_out = [
        name
        for name in set(unrecorded) - set(unsplit)
        if all(run[name].nunique(dropna=False) <= 1 for run in (before, after))
    ]
    first, second = _finished(before), _finished(after)
    old, new = _by_identity(first, second, left_out), _by_identity(second, first, left_out)
    common = [key for key in old if key in new]
    if not common:
        raise InputError("the two runs have no cell in common. Run the same config in both")
    columns = [name for kind, names in METRICS.items() if metric in (kind, "all") for name in names]
    cells: list[Row] = [
        {
            "cell": dict(zip(IDENTITY, key[:-1], strict=True)),
            "changes": own,
            "environment": list(_differences(old[key], new[key], unrecorded)),
        }
        for key in common
        if (own := list(_changes(old[key], new[key], columns, tolerance)))
    ]

    def has_times(key: Any) -> bool:
        pair = old[key], new[key]
        return all((row["rounds"] or 0) > 1 for row in pair) or all(
            row["estimated_step_s"] for row in pair
        )

    untimed = sum(not has_times(key) for key in common)
    changes = [change for cell in cells for change in cell["changes"]]
    if metric == "time" and untimed == len(common) and not any(c["resolved"] for c in changes):
        raise InputError("no cell has a time in both runs. Measure each with at least 2 rounds")
    unlike = sum(_is_unlike(old[key], new[key]) for key in common)
    if metric == "memory" and unlike == len(common) and not cells:
        raise InputError(
            "one run's memory is estimated, and the other's is the compiler's. "
            "Run both with the same `compile`"
        )
    return {
        "regression": any(change["regression"] for change in changes),
        "unresolved": sum(not change["resolved"] for change in changes),
        "changed": cells,
        "compared": len(common),
        "without_times": untimed,
        "estimated": sum(is_estimate(old[key]) or is_estimate(new[key]) for key in common),
        "unlike_memory": unlike,
        "only_before": len(old) - len(common),
        "only_after": len(new) - len(common),
    }
