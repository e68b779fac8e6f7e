"""Throughput and parallel efficiency against the number of devices, and where scaling stops paying.

Throughput counts the whole global batch, so the same arithmetic serves strong scaling, where that
batch is fixed, and weak scaling, where it grows with the devices.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from rematlab.results.scenarios import NO_NEWS, describe, varying
from rematlab.results.schema import FITS, SUMMARY
from rematlab.results.stats import is_informative
from rematlab.spec.layout import PARALLEL_KEYS

# Below this parallel efficiency, more devices are said not to pay.
PAYING_EFFICIENCY = 0.7
VIRTUAL = "cpu (virtual)"
ONLY_MEMORY_SCALES = (
    "Virtual CPU devices share the same cores, so only memory scales with their number; "
    "their step times say nothing about throughput on real devices."
)


class Sweep(NamedTuple):
    """The cells of one model that differ only in their policy and their number of devices.

    Attributes:
        rows: With `ideal`, and with `throughput` and `efficiency` and their `_low` and `_high`.
            Those are null for a cell that does not fit or has no time, and on virtual devices.
        unit: What throughput counts in a second: tokens or examples.
        source: How the times were obtained: measured or estimated.
    """

    title: str
    rows: pd.DataFrame
    unit: str
    source: str

    @property
    def model(self) -> str:
        """The model's name."""
        return self.rows["model"].iloc[0]

    @property
    def is_virtual(self) -> bool:
        """Whether the devices share one CPU."""
        return bool(self.rows["device_kind"].eq(VIRTUAL).any())

    @property
    def has_throughput(self) -> bool:
        """Whether any cell has one."""
        return bool(self.rows["throughput"].notna().any())

    @property
    def kind(self) -> str:
        """Strong scaling has one global batch, and weak scaling one batch for each device."""
        return "strong scaling" if self.rows["batch_size"].nunique() == 1 else "weak scaling"


def slices(rows: pd.DataFrame, *free: str) -> Iterator[tuple[str, pd.DataFrame]]:
    """The sets of rows that differ only in policy and in the `free` settings, with their titles.

    What follows from those settings may differ too: the layout that the planner chose, and either
    the global batch or each device's.
    """
    if rows.empty:
        return
    asked = rows.copy()
    for word, keys in (("sharding", ("sharding", *PARALLEL_KEYS)), ("devices", ("devices",))):
        is_chosen = rows["chosen"].map(str).str.contains(word) & (word not in free)
        for key in keys:
            asked[key] = rows[key].mask(is_chosen, "sharding auto" if key == "sharding" else np.nan)
    names = ["model", *(["devices"] if rows["devices"].nunique() > 1 else []), *varying(asked)]
    # Each device's batch is null where the global one does not divide.
    is_divided = rows["per_device_batch_size"].notna().all()
    if "batch_size" in names and "batch_size" not in free and is_divided:
        batches = ("batch_size", "per_device_batch_size")
        counts = {key: len(rows[["model", key]].drop_duplicates()) for key in batches}
        names[names.index("batch_size")] = min(batches, key=counts.__getitem__)
    if not (names := [name for name in names if name not in free]):
        yield "", rows
        return
    for values, own in asked.groupby(names, dropna=False, sort=False):
        words = (word for word in map(describe, names, values) if word not in NO_NEWS)
        yield ", ".join(words), rows.loc[own.index]


def _fastest(rows: pd.DataFrame) -> pd.DataFrame:
    """The row with the highest throughput at each count that has one, by rising count."""
    timed = rows.dropna(subset="throughput")
    return timed.loc[timed.groupby("devices")["throughput"].idxmax()]


def _with_efficiency(rows: pd.DataFrame) -> pd.DataFrame:
    """Adds the `ideal` throughput at each row's count, and the share of it that the row reaches."""
    first = _fastest(rows).head(1)
    ideal = rows["devices"] * (first["throughput"] / first["devices"]).max()
    efficiency = rows["throughput"] / ideal
    # The counts are timed apart, so the ratio has the error of both times.
    errors = np.log(rows["throughput_high"] / rows["throughput"])
    reach = np.exp(np.hypot(errors, errors[first.index].max()) * ~rows.index.isin(first.index))
    return rows.assign(
        ideal=ideal.where(rows["devices"] >= first["devices"].max()),
        efficiency=efficiency,
        efficiency_low=efficiency / reach,
        efficiency_high=efficiency * reach,
    )


def _sweep(title: str, rows: pd.DataFrame) -> Sweep:
    has_tokens = rows["seq_len"].notna().any()
    work = (rows["batch_size"] * (rows["seq_len"] if has_tokens else 1)).astype(float)
    work = work.where(rows["status"].isin(FITS) & (not rows["device_kind"].eq(VIRTUAL).any()))
    # A measured time counts only with its interval, and never shares a curve with an estimate.
    is_measured = rows["step_s_low"].notna()
    seconds = rows["step_s"].where(is_measured) if is_measured.any() else rows["estimated_step_s"]
    rows = rows.assign(
        throughput=work / seconds.astype(float),
        throughput_low=work / rows["step_s_high"].astype(float),
        throughput_high=work / rows["step_s_low"].astype(float),
    )
    rows = _with_efficiency(rows.sort_values("devices", kind="stable"))
    source = "measured" if is_measured.any() else "estimated"
    return Sweep(title, rows, "tokens" if has_tokens else "examples", source)


def sweeps(summary: pd.DataFrame) -> list[Sweep]:
    """Each model and combination of settings that was tried on several numbers of devices.

    Efficiency is 1 for the fastest policy at the smallest count at which any fits. All policies
    share that baseline: against its own, one that fits only on many devices would seem perfect.
    """
    if summary["devices"].nunique() < 2:
        return []
    rows = summary.reindex(columns=list(SUMMARY)).dropna(subset="devices").reset_index(drop=True)
    # Counts that the planner chose are its answers, not a sweep.
    found = slices(rows[~rows["chosen"].map(str).str.contains("devices")], "devices")
    return [_sweep(title, own) for title, own in found if own["devices"].nunique() > 1]


def _remark(sweep: Sweep) -> str:
    if len(fastest := _fastest(sweep.rows)) < 2:
        counts = sweep.rows.loc[sweep.rows["status"].isin(FITS), "devices"].unique()
        if len(counts) > 1:
            return f"How {sweep.title} scales is unknown: that takes times from two rounds or more."
        where = f"only on {describe('devices', counts[0])}" if len(counts) else "on no count"
        return f"How {sweep.title} scales is unknown: it has a result that fits {where}."
    points = fastest.to_dict("records")
    below = [i for i, one in enumerate(points) if one["efficiency"] < PAYING_EFFICIENCY]
    first, last = points[0], points[below[0] if below else -1]
    how, low, high = sweep.source, last["efficiency_low"], last["efficiency_high"]
    if sweep.source == "measured":
        how += f", {low:.0%} to {high:.0%}" if is_informative(low, high) else ", interval unknown"
    if fastest["policy"].nunique() > 1:
        how += ", with the fastest policy that fits at each count"
    evidence = (
        f"{describe('devices', last['devices'])} give "
        f"{last['throughput'] / first['throughput']:.1f} times the throughput of "
        f"{first['devices']:,.0f}, a parallel efficiency of {last['efficiency']:.0%} ({how})."
    )
    if low < PAYING_EFFICIENCY < high:
        return f"For {sweep.title}, the times are too noisy to say whether scaling pays: {evidence}"
    if below:
        enough = describe("devices", points[below[0] - 1]["devices"])
        return f"For {sweep.title}, scaling stops paying beyond {enough}: {evidence}"
    return f"For {sweep.title}, scaling pays up to the largest count that was tried: {evidence}"


def scaling_remarks(summary: pd.DataFrame) -> list[str]:
    """For each sweep, a sentence on where its parallel efficiency first falls below 70%."""
    found = sweeps(summary)
    remarks = [_remark(sweep) for sweep in found if not sweep.is_virtual]
    return remarks + [ONLY_MEMORY_SCALES] * any(sweep.is_virtual for sweep in found)
