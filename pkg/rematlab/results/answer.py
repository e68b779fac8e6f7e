"""From a summary to the answer: for each scenario, which policy to use at what memory."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from rematlab.results.schema import FITS, SCENARIO
from rematlab.results.stats import ESTIMATE_ERROR, is_faster
from rematlab.spec.plan import Plan
from rematlab.spec.units import count_of, format_bytes, format_seconds

Row = dict[str, Any]
_IGNORABLE = ("dtype", "param_dtype", "optimizer", "kernels")
_NO_NEWS = ("tensor_parallel 1", "no devices_per_host")
# What a step costs: the first of these columns that a scenario has.
COSTS = ("step_s", "estimated_step_s", "executed_flops")


def varying(summary: pd.DataFrame) -> list[str]:
    """The settings, other than model, devices and policy, that tell scenarios apart."""

    def varies(name: str) -> bool:
        if name == "batch_size" and summary["per_device_batch_size"].nunique() == 1:
            return False
        # A failed cell has no device, and some models have no sequence: neither is a choice.
        return summary[name].nunique(dropna=name in ("seq_len", "device_kind")) > 1

    names = [name for name in SCENARIO[2:] if name != "device_kind" and varies(name)]
    kinds = summary.groupby(["devices", "target", "run"], dropna=False)["device_kind"].nunique()
    processors = (
        summary[summary["platform"].eq("cpu")].groupby("run", dropna=False)["cpu"].nunique()
    )
    return names + ["device_kind"] * bool(kinds.max() > 1) + ["cpu"] * bool(processors.gt(1).any())


def describe(name: str, value: Any) -> str:
    """One setting, for a title."""
    if name == "model":
        return str(value)
    if name == "devices":
        return count_of(int(value), "device")
    if pd.isna(value) or value == "":
        return f"{'its own' if name in _IGNORABLE else 'no'} {name}"
    if name == "memory_limit":
        return f"limit {format_bytes(value)}"
    if name in ("batch_size", "per_device_batch_size", "devices_per_host", "seq_len", "layers"):
        return f"{name} {int(value)}"
    return str(value) if name in ("dtype", "optimizer", "sharding") else f"{name} {value}"


def _title(names: list[str], values: Sequence[Any]) -> str:
    words = map(describe, names, values)
    return ", ".join([next(words), *(word for word in words if word not in _NO_NEWS)])


def scenario_places(summary: pd.DataFrame) -> list[tuple[str, Any]]:
    """Each set of rows that differ in policy alone: its title, and the rows' positions."""
    names = ["model", "devices", *varying(summary)]
    keys = summary[names].reset_index(drop=True)
    places = keys.groupby(keys.groupby(names, dropna=False, sort=False).ngroup()).indices.values()
    values = keys.astype(object).to_numpy()
    return [(_title(names, values[own[0]]), own) for own in places]


def scenarios(summary: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """The same with the rows themselves, which takes a millisecond each."""
    return ((title, summary.iloc[own]) for title, own in scenario_places(summary))


def cost_column(rows: Sequence[Row]) -> str:
    """The best evidence that these rows have of what a step costs."""
    known = (name for name in COSTS if any(pd.notna(row[name]) for row in rows))
    return next(known, "peak_bytes")


def candidates(rows: Sequence[Row]) -> tuple[list[Row], str]:
    """The rows that could be recommended, by rising memory, and the column that is their cost."""
    usable = [row for row in rows if row["status"] in FITS and row["comparable"] is not False]
    cost = cost_column(usable)
    known = (row for row in usable if pd.notna(row[cost]))
    return sorted(known, key=lambda row: (row["peak_bytes"], row[cost])), cost


def pareto_front(rows: pd.DataFrame) -> pd.DataFrame:
    """The rows that no other beats in both memory and cost, going by point values."""
    usable, cost = candidates(rows.assign(place=range(len(rows))).to_dict("records"))
    ordered = rows.iloc[[row["place"] for row in usable]]
    return ordered[~(ordered[cost] >= ordered[cost].cummin().shift())]


@dataclass(frozen=True)
class Rung:
    """Use `row`'s policy from its `peak_bytes` up to the next rung's."""

    row: Row
    cost: str


@dataclass(frozen=True)
class Answer:
    """One scenario's advice. `winner` is set only if it beats every other policy that fits."""

    title: str
    rungs: Sequence[Rung]
    winner: str | None
    verdict: str


def _is_cheaper(a: Row, b: Row, cost: str) -> bool:
    if cost == "step_s":
        return is_faster(a, b)
    return a[cost] * (1 + (ESTIMATE_ERROR if cost == "estimated_step_s" else 0.005)) < b[cost]


def _cost(row: Row, best: Row, cost: str) -> str:
    flops = "FLOPs unknown"
    if pd.notna(row["executed_flops"]):
        extra = row["executed_flops"] / row["model_flops"] - 1
        flops = f"{extra:+.0%} FLOPs" if extra > 0.005 else "no extra FLOPs"
    if cost == "estimated_step_s":
        return f"about {format_seconds(row[cost])} (estimated); {flops}"
    if cost != "step_s":
        return f"{flops} (counted, not timed)"
    text = format_seconds(row["step_s"])
    if row["rounds"] > 1:
        text += f" ({format_seconds(row['step_s_low'])} to {format_seconds(row['step_s_high'])})"
    if row is not best:
        text += f", {row['step_s'] / best['step_s'] - 1:.0%} slower than {best['policy']}"
    return f"{text}; {flops}"


def _found(row: Row) -> str:
    is_planned = row["policy"].partition(" ")[0] == "auto"
    return f". The plan: {Plan.from_dict(json.loads(row['plan'])).describe()}" if is_planned else ""


def _listing(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def _nothing_fits(rows: Sequence[Row]) -> str:
    if sized := [row for row in rows if row["status"] == "oom" and pd.notna(row["peak_bytes"])]:
        least = min(sized, key=lambda row: row["peak_bytes"])
        return f"Nothing fits. The smallest is {least['policy']}: {least['reason']}."
    if reasons := [row["reason"] for row in rows if pd.notna(row["reason"])]:
        return f"No usable result: {reasons[0]}."
    return "No usable result: these plans cannot show their saving on this backend."


def _answer(title: str, rows: Sequence[Row]) -> Answer:
    options, cost = candidates(rows)
    if not options:
        return Answer(title, [], None, _nothing_fits(rows))
    ladder = options[:1]
    for row in options[1:]:
        # More memory is advised only for a gain that the data support.
        if _is_cheaper(row, ladder[-1], cost):
            ladder.append(row)
    rungs = [Rung(row, _cost(row, ladder[-1], cost) + _found(row)) for row in ladder]
    if len(options) == 1:
        return Answer(title, rungs, None, "No other policy to compare with.")
    if cost not in COSTS[:2]:
        basis = "FLOPs" if cost in COSTS else "memory"
        return Answer(title, rungs, None, f"Not timed, so ranked by {basis}.")
    best = min(options, key=lambda row: row[cost])
    tied = [row["policy"] for row in options if row is best or not _is_cheaper(best, row, cost)]
    if cost == "estimated_step_s" and len(tied) > 1:
        return Answer(title, rungs, None, f"Tied within the estimate's error: {_listing(tied)}.")
    if len(tied) == 1:
        label = "Fastest" if cost == "step_s" else "Fastest, by estimate"
        return Answer(title, rungs, best["policy"], f"{label}: {best['policy']}.")
    return Answer(title, rungs, None, f"No clear fastest among {_listing(tied)}.")


def answers(summary: pd.DataFrame) -> list[Answer]:
    """The advice for every scenario."""
    rows: list[Row] = summary.to_dict("records")
    return [_answer(title, [rows[i] for i in own]) for title, own in scenario_places(summary)]
