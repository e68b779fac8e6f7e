"""The figures. Each takes rows of the summary and returns a Matplotlib figure."""

from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rematlab.report.canvas import (
    PALETTE,
    add_legend,
    byte_unit,
    panels,
    plain_log_ticks,
    policy_styles,
    short,
)
from rematlab.results.answer import cost_column, pareto_front, scenario_places, scenarios
from rematlab.results.schema import FITS

PARTS = {
    "parameters": "param_bytes",
    "optimizer": "optimizer_bytes",
    "gradients": "gradient_bytes",
    "activations and workspace": "rest_bytes",
}
MAX_BARS = 40
_HOLLOW: dict[str, Any] = {"marker": "o", "color": "0.4", "markerfacecolor": "none"}


def sized(summary: pd.DataFrame) -> pd.DataFrame:
    """The rows that have the compiler's memory, and whose gradient was not found wrong."""
    known = summary["params"].notna() & summary["status"].ne("wrong")
    return summary[known].reset_index(drop=True)


def _draw_pareto(ax: Axes, rows: pd.DataFrame, styles: dict[str, Any], curve: Any = None) -> bool:
    """Joins the front of `curve`, or of all rows. Returns whether some point is hollow."""
    cost = cost_column(rows.to_dict("records"))
    if cost == "peak_bytes":
        ax.text(0.5, 0.5, "no time and no FLOPs are known", ha="center")
        return False
    timed, rows = cost != "executed_flops", rows.dropna(subset=cost)
    unit, scale = byte_unit(rows["peak_bytes"].max())
    per_unit = 1e-3 if timed and rows[cost].max() < 1 else 1
    xs = rows["peak_bytes"] / scale
    ys = rows[cost] / (per_unit if timed else rows["model_flops"])
    front = pareto_front(rows if curve is None else curve).index
    ax.step(xs[front], ys[front], where="post", color="0.55", linewidth=1, zorder=1)
    hollow = rows["status"].eq("oom") | rows["comparable"].eq(False)
    for index, row in rows.iterrows():
        style = styles[row["policy"]] | ({"markerfacecolor": "none"} if hollow[index] else {})
        if pd.notna(row["step_s_low"]):
            ends = row["step_s_low"] / per_unit, row["step_s_high"] / per_unit
            ax.vlines(xs[index], *ends, color=style["color"], linewidth=1.2, alpha=0.7)
        ax.plot(xs[index], ys[index], markersize=7, **style)
    if len(rows) > 6 and curve is None:
        for place, index in enumerate(front[:12]):
            offset = (4, -14 - 10 * (place % 3))
            name, point = short(rows.loc[index, "policy"], 24), (xs[index], ys[index])
            line = {"arrowstyle": "-", "color": "0.7", "linewidth": 0.6, "relpos": (0, 1)}
            ax.annotate(name, point, offset, textcoords="offset points", size=7.5, arrowprops=line)
    if xs.max() / xs.min() > 8:
        ax.set_xscale("log")
        plain_log_ticks(ax.xaxis, xs.max() / xs.min())
    else:
        ax.set_xlim(0, 1.12 * xs.max())
    # A wide interval is cut off rather than allowed to flatten everything else.
    top = max(ys.max(), min(rows["step_s_high"].fillna(0).max() / per_unit, 1.6 * ys.max()))
    ax.set_ylim(0, 1.08 * top)
    source = "measured" if cost == "step_s" else "estimated"
    time_label = f"step time, {source} ({'s' if per_unit == 1 else 'ms'})"
    ax.set_xlabel(f"peak memory per device, from the compiler ({unit})")
    ax.set_ylabel(time_label if timed else "FLOPs ÷ FLOPs of none, counted")
    return bool(hollow.any())


def plot_pareto(summary: pd.DataFrame) -> Figure:
    """Memory against step time, with 95% intervals and the Pareto front; a panel per scenario.

    A scenario that was not timed shows estimated time, or else counted FLOPs.
    """
    return pareto_panels(list(scenarios(sized(summary))), summary)


def pareto_panels(groups: list[tuple[str, pd.DataFrame]], summary: pd.DataFrame) -> Figure:
    """`plot_pareto` for some of a summary's scenarios."""
    styles = policy_styles(summary["policy"])
    with panels([title for title, _ in groups]) as (figure, axes):
        hollow = [
            _draw_pareto(ax, rows, styles) for ax, (_, rows) in zip(axes, groups, strict=True)
        ]
        shown = {name: styles[name] for _, rows in groups for name in rows["policy"]}
        front = {"Pareto front": {"color": "0.55", "linestyle": "-"}} if groups else {}
        note = {"too large, or saves nothing here": _HOLLOW} if any(hollow) else {}
        add_legend(figure, front | note | shown)
    return figure


def frontier_groups(summary: pd.DataFrame) -> list[tuple[str, pd.DataFrame]]:
    """The scenarios that have plans of the planner's, with all their memory limits together."""
    rows = sized(summary).assign(memory_limit=None)
    rows = rows[rows["status"].isin(FITS)].assign(
        policy=lambda r: r["policy"].str.replace(r"^auto \d+$", "auto", regex=True)
    )
    is_auto = rows["policy"].eq("auto").to_numpy()
    groups = (
        (title, rows.iloc[own].drop_duplicates(["policy", "plan"]))
        for title, own in scenario_places(rows)
        if is_auto[own].sum() > 1
    )
    return [(title, group) for title, group in groups if group["policy"].eq("auto").sum() > 1]


def frontier_panels(groups: list[tuple[str, pd.DataFrame]], summary: pd.DataFrame) -> Figure:
    """The planner's plans as one curve, over the named policies."""
    styles = policy_styles([*summary["policy"], "auto"])
    with panels([title for title, _ in groups]) as (figure, axes):
        for ax, (_, rows) in zip(axes, groups, strict=True):
            _draw_pareto(ax, rows, styles, rows[rows["policy"].eq("auto")])
        shown = {name: styles[name] for _, rows in groups for name in rows["policy"]}
        add_legend(figure, {"the planner's frontier": {"color": "0.55", "linestyle": "-"}} | shown)
    return figure


def plot_memory_parts(summary: pd.DataFrame) -> Figure:
    """Each policy's peak memory, split into parameters, optimizer, gradients and the rest."""
    return parts_panels(list(scenarios(sized(summary))), summary)


def parts_panels(groups: list[tuple[str, pd.DataFrame]], summary: pd.DataFrame) -> Figure:
    """`plot_memory_parts` for some of a summary's scenarios."""
    bars = min(max((len(rows) for _, rows in groups), default=1), MAX_BARS)
    colors = dict(zip(PARTS, (PALETTE[i] for i in (7, 4, 8, 9)), strict=True))
    with panels([title for title, _ in groups], 1 + 0.24 * bars) as (figure, axes):
        for ax, (_, every) in zip(axes, groups, strict=True):
            rows = every.nsmallest(MAX_BARS, "peak_bytes").assign(rest_bytes=float("inf"))
            unit, scale = byte_unit(rows["peak_bytes"].max())
            peaks, places = rows["peak_bytes"] / scale, range(len(rows))
            left = 0 * peaks
            for label, column in PARTS.items():
                right = (left + rows[column] / scale).clip(upper=peaks)
                drawn = ax.barh(places, right - left, left=left, color=colors[label], linewidth=0)
                left = right
            totals = [f"{peak:,.{0 if peak >= 100 else 1}f}" for peak in peaks]
            ax.bar_label(drawn, totals, padding=3, size=8)
            ax.set_yticks(places, [short(name, 26) for name in rows["policy"]])
            ax.set(xlim=(0, 1.18 * peaks.max()), ylim=(len(rows) - 0.4, -0.6))
            cut = f"; the {MAX_BARS} smallest" if len(every) > MAX_BARS else ""
            ax.set_xlabel(f"peak memory per device ({unit}){cut}")
            ax.grid(False, axis="y")
        add_legend(figure, {name: {"marker": "s", "color": c} for name, c in colors.items()})
    return figure


def plot_overhead(summary: pd.DataFrame) -> Figure:
    """What each policy adds to the policy `none`: counted FLOPs, and measured time."""
    rows = sized(summary)
    policies = list(rows["policy"].unique())[:MAX_BARS]
    step_s, is_plain = rows["step_s"].to_numpy(), rows["policy"].eq("none").to_numpy()
    extra = np.full(len(rows), np.nan)
    for _, own in scenario_places(rows):
        for plain_s in step_s[own][is_plain[own]][:1]:
            extra[own] = step_s[own] / plain_s - 1
    rows = rows.assign(flops=rows["executed_flops"] / rows["model_flops"] - 1, time=extra)
    drawn = {"Extra FLOPs, counted": ("flops", rows)} if rows["flops"].notna().any() else {}
    kinds = rows["device_kind"].replace("cpu (virtual)", "cpu")
    hardware = list(
        rows.dropna(subset="time").groupby([kinds, "run", "cpu"], dropna=False, sort=False)
    )
    for key, group in hardware[:5]:
        where = f": {', '.join(filter(pd.notna, key))}" if len(hardware) > 1 else ""
        drawn[f"Extra time over none, measured{where}"] = ("time", group)
    colors = {name: style["color"] for name, style in policy_styles(summary["policy"]).items()}
    with panels(list(drawn), 1.2 + 0.26 * len(policies)) as (figure, axes):
        for ax, (column, group) in zip(axes, drawn.values(), strict=True):
            common = {"x": column, "y": "policy", "order": policies, "ax": ax}
            bars = {"estimator": "median", "errorbar": None, "alpha": 0.6, "legend": False}
            sns.barplot(group, hue="policy", palette=colors, **bars, **common)
            sns.stripplot(group, color="0.2", size=3.5, alpha=0.6, jitter=False, **common)
            ax.set_yticks(
                range(len(policies)),
                [short(p) if ax.get_subplotspec().is_first_col() else "" for p in policies],  # type: ignore[union-attr]
            )
            ax.xaxis.set_major_locator(ticker.MaxNLocator(5))
            ax.xaxis.set_major_formatter(ticker.PercentFormatter(1))
            ax.set(xlabel="bar: median; dot: one cell", ylabel="")
            ax.axvline(0, color="0.4", linewidth=0.8)
    return figure


def plot_predicted_memory(summary: pd.DataFrame) -> Figure:
    """Measured peak memory against the compiler's prediction of it."""
    rows = sized(summary)
    rows = rows[rows["measured_peak_bytes"] > 0]
    with panels(["Predicted and measured peak memory per device"] if len(rows) else []) as drawn:
        figure, axes = drawn
        for ax in axes:
            unit, scale = byte_unit(rows["peak_bytes"].max())
            x, y = rows["peak_bytes"] / scale, rows["measured_peak_bytes"] / scale
            low, high = 0.8 * min(x.min(), y.min()), 1.25 * max(x.max(), y.max())
            ax.fill_between(
                [low, high], [0.9 * low, 0.9 * high], [1.1 * low, 1.1 * high], color="0.9"
            )
            ax.plot([low, high], [low, high], color="0.5", linewidth=0.8)
            styles = policy_styles(summary["policy"])
            for policy, group in rows.groupby("policy", sort=False):
                sns.scatterplot(x=x[group.index], y=y[group.index], ax=ax, s=45, **styles[policy])
            ax.set(xscale="log", yscale="log", xlim=(low, high), ylim=(low, high))
            ax.set(xlabel=f"from the compiler ({unit})", ylabel=f"measured ({unit})")
            for axis in (ax.xaxis, ax.yaxis):
                plain_log_ticks(axis, high / low)
            band = {"within 10%": {"marker": "s", "color": "0.85"}}
            add_legend(figure, band | {name: styles[name] for name in rows["policy"]})
    return figure
