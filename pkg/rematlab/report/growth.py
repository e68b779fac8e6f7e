"""The figure of memory and time along one axis of the grid."""

from typing import Any

import pandas as pd
import seaborn as sns
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rematlab.report.canvas import (
    add_legend,
    byte_unit,
    panels,
    plain_log_ticks,
    policy_styles,
    short,
)
from rematlab.report.figures import sized
from rematlab.results.answer import describe, varying
from rematlab.results.schema import SCENARIO
from rematlab.spec.errors import unknown

MAX_MODELS = 6
METRICS = {
    "peak_bytes": "peak memory per device",
    "activation_bytes": "temp(2 × batch) − temp(batch)",
    "step_s": "step time",
    "estimated_step_s": "step time, estimated",
}


def with_activation_bytes(summary: pd.DataFrame) -> pd.DataFrame:
    """Adds how much the temporaries grow when the batch doubles, where the grid has both cells."""
    keys = [*SCENARIO, "policy"]
    doubled = summary[[*keys, "temp_bytes"]].assign(batch_size=summary["batch_size"] / 2)
    doubled = doubled[doubled["batch_size"] % 1 == 0].astype({"batch_size": "int64"})
    both = summary.merge(doubled.drop_duplicates(keys), "left", keys, suffixes=("", "_doubled"))
    growth = both.pop("temp_bytes_doubled") - both["temp_bytes"]
    return both.assign(activation_bytes=growth.where(growth > 0))


def growth_axes(summary: pd.DataFrame) -> list[str]:
    """The columns that there is growth to show along."""
    rows = sized(summary)
    # Models that differ in depth alone are better told apart by it.
    size = "layers" if len(rows[["family", "width", "mlp"]].drop_duplicates()) == 1 else "params"
    axes = [size] if rows[size].nunique() > 1 else []
    return axes + (["devices"] if rows["devices"].nunique() > 1 else []) + varying(rows)


def _same_otherwise(rows: pd.DataFrame, axis: str) -> tuple[pd.DataFrame, list[str]]:
    """The rows at the best-covered values of the other settings, and those values in words."""
    names = [name for name in ("devices", *varying(rows)) if name != axis]
    if axis == "devices" and rows["per_device_batch_size"].nunique() < rows["batch_size"].nunique():
        names = ["per_device_batch_size" if name == "batch_size" else name for name in names]
    if not names:
        return rows, []
    groups = rows.groupby(names, dropna=False, sort=False)
    key, best = max(groups, key=lambda group: (group[1][axis].nunique(), len(group[1])))
    return best, list(map(describe, names, key))


def plot_growth(summary: pd.DataFrame, axis: str = "params") -> Figure:
    """Memory and step time along one column: `params`, `layers`, `devices` or any setting.

    Other settings are held at one value each, which the titles give.
    """
    if axis not in summary:
        raise unknown("column", axis, summary.columns)
    rows = with_activation_bytes(sized(summary))
    across_models = axis in ("params", "layers")
    models = [(None, rows)] if across_models else rows.groupby("model", sort=False)
    lines = [(name, *_same_otherwise(group, axis)) for name, group in models if len(group)]
    lines = [line for line in lines if line[1][axis].nunique(dropna=False) > 1][:MAX_MODELS]
    metrics = [
        metric
        for metric in METRICS
        if any(group[metric].notna().any() for _, group, _ in lines)
        and (across_models or metric != "activation_bytes")
    ]
    plots = [
        (", ".join(filter(None, [name, *held])), group, metric)
        for name, group, held in lines
        for metric in metrics
    ]
    styles = policy_styles(summary["policy"])
    with panels([title for title, *_ in plots], 2.9, len(metrics)) as (figure, axes):
        for ax, (_, group, metric) in zip(axes, plots, strict=True):
            _draw_growth(ax, group, axis, metric, styles)
        add_legend(
            figure, {name: styles[name] for _, group, _ in plots for name in group["policy"]}
        )
    return figure


def _draw_growth(ax: Axes, rows: pd.DataFrame, axis: str, metric: str, styles: Any) -> None:
    numeric = pd.api.types.is_numeric_dtype(rows[axis]) and rows[axis].gt(0).all()
    unit, scale = ("s", 1) if metric.endswith("_s") else byte_unit(rows[metric].max())
    words = [short(describe(axis, value).removeprefix(f"{axis} "), 20) for value in rows[axis]]
    x, label = rows[axis] if numeric else words, "parameters" if axis == "params" else axis
    if numeric and axis == "memory_limit":
        x_unit, x_scale = byte_unit(rows[axis].max())
        x, label = rows[axis] / x_scale, f"{axis} ({x_unit})"
    rows = rows.assign(x=x, y=rows[metric] / scale).dropna(subset="y")
    if rows.empty:
        ax.text(0.5, 0.5, "not timed", ha="center")
        return
    for policy, line in rows.groupby("policy", sort=False):
        joined = {"linestyle": "-" if numeric else "", "linewidth": 1.2, "estimator": None}
        sns.lineplot(line, x="x", y="y", ax=ax, **joined, **styles[policy])
    if numeric:
        ax.set_xscale("log")
        plain_log_ticks(ax.xaxis, rows["x"].max() / rows["x"].min())
        if axis == "params":
            ax.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
        elif rows["x"].nunique() <= 10 and axis != "memory_limit":
            ax.set_xticks(sorted(rows["x"].unique()))
    if rows["y"].max() / rows["y"].min() > 10:
        ax.set_yscale("log")
        plain_log_ticks(ax.yaxis, rows["y"].max() / rows["y"].min())
    else:
        ax.set_ylim(0, 1.08 * rows["y"].max())
    ax.set(xlabel=label, ylabel=f"{METRICS[metric]} ({unit})")
