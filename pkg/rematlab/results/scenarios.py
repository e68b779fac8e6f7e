"""A summary's scenarios: its sets of rows that differ in policy alone, and their titles."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from rematlab.results.schema import SCENARIO
from rematlab.spec.layout import PARALLEL_KEYS
from rematlab.spec.units import count_of, format_bytes

# Settings that a user's model may not take.
_IGNORABLE = ("dtype", "param_dtype", "optimizer", "kernels")
_COUNTS = ("batch_size", "per_device_batch_size", "devices_per_host", "seq_len", "layers", "tokens")
NO_NEWS = (
    *(f"{key} 1" for key in PARALLEL_KEYS),
    *(f"no {key}" for key in (*PARALLEL_KEYS, "devices_per_host", "chosen")),
)


def _has_one_value(column: pd.Series) -> bool:
    return bool(column.notna().all()) and column.nunique() == 1


def varying(summary: pd.DataFrame) -> list[str]:
    """The settings, other than model, devices and policy, that tell scenarios apart."""

    def varies(name: str) -> bool:
        if name not in summary:
            return False
        if name == "batch_size" and _has_one_value(summary["per_device_batch_size"]):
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
        return "devices auto" if pd.isna(value) else count_of(int(value), "device")
    if pd.isna(value) or value == "":
        return f"{'its own' if name in _IGNORABLE else 'no'} {name}"
    if name == "chosen":
        return f"{value.replace(', ', ' and ')} chosen by the planner"
    if name == "memory_limit":
        return f"limit {format_bytes(value)}"
    if name in (*_COUNTS, *PARALLEL_KEYS):
        return f"{name} {int(value)}"
    return str(value) if name in ("dtype", "optimizer", "sharding") else f"{name} {value}"


def fixed_settings(summary: pd.DataFrame) -> list[str]:
    """The settings that all rows share, in words."""
    axes = varying(summary)
    names = (name for name in SCENARIO[2:-1] if name in summary and name not in axes)
    known = {name: summary[name].replace("", None).dropna().unique() for name in names}
    words = (describe(name, values[0]) for name, values in known.items() if len(values) == 1)
    return [word for word in words if word not in NO_NEWS]


def title_of(names: Sequence[str], values: Sequence[Any]) -> str:
    """These settings in words, without those that say nothing. The first is the model."""
    words = map(describe, names, values)
    return ", ".join([next(words), *(word for word in words if word not in NO_NEWS)])


def scenario_places(summary: pd.DataFrame) -> list[tuple[str, np.ndarray]]:
    """Each set of rows that differ in policy alone: its title, and the rows' positions."""
    names = ["model", "devices", *varying(summary)]
    keys = summary[names].reset_index(drop=True)
    places = keys.groupby(keys.groupby(names, dropna=False, sort=False).ngroup()).indices.values()
    values = keys.astype(object).to_numpy()
    return [(title_of(names, values[own[0]]), own) for own in places]


def scenarios(summary: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """Each scenario's title and rows. Taking the rows costs a millisecond for each."""
    return ((title, summary.iloc[own]) for title, own in scenario_places(summary))
