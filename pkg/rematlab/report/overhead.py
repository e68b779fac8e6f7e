"""The figure of what each policy adds to the policy `none`."""

import functools

import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rematlab.report.canvas import Legend
from rematlab.report.facets import Chart
from rematlab.report.intervals import draw_bars, limits_around, with_intervals
from rematlab.report.marks import DOES_NOT_FIT, draw_points, policy_styles, too_large
from rematlab.report.rows import sized
from rematlab.report.scenario_grid import MAX_BARS, by_scenario, list_on_y_axis, longest
from rematlab.results.scenarios import scenario_places
from rematlab.spec.plan import BASELINE

_RATIOS = ["relative_time", "relative_time_low", "relative_time_high"]
_BAR = "0.82"


def _over_none(rows: pd.DataFrame) -> pd.DataFrame:
    """Adds `flops` over those of `none`, and the time as `ratio`, `low`, `high` and `source`."""
    ratios, sources = np.full((len(rows), 3), np.nan), np.full(len(rows), "measured", object)
    raced = (rows["baseline"].eq(BASELINE) & rows["relative_time"].notna()).to_numpy()
    step_s, high_s, estimated_s = (
        rows[["step_s", "step_s_high", "estimated_step_s"]].to_numpy(float).T
    )
    is_none, reach = rows["policy"].eq(BASELINE).to_numpy(), np.log(high_s / step_s)
    for _, own in scenario_places(rows) if len(rows) else []:
        for none in own[is_none[own]][:1]:
            if np.isnan(step_s[own]).all():
                ratios[own, 0], sources[own] = estimated_s[own] / estimated_s[none], "estimated"
                continue
            # Where cells were timed apart, the ratio has the error of both times.
            half = np.where(own == none, 0, np.hypot(reach[own], reach[none]))
            ratios[own] = (step_s[own] / step_s[none] * np.exp([0 * half, -half, half])).T
    ratios[raced] = rows[_RATIOS].to_numpy()[raced]
    flops = (rows["executed_flops"] / rows["model_flops"]).astype(float)
    ratio, low, high = ratios.T
    return rows.assign(flops=flops, ratio=ratio, low=low, high=high, source=sources)


def _draw(
    styles: Legend,
    limits: tuple[float, float],
    ax: Axes,
    rows: pd.DataFrame,
    _: pd.DataFrame,
) -> Legend:
    order = list(styles)
    places, legend = rows["policy"].map(order.index), {}
    list_on_y_axis(ax, order)
    ax.set(xlim=(limits[0] - 1, limits[1] - 1), xlabel=f"added to the policy {BASELINE}")
    ax.xaxis.set_major_locator(ticker.MaxNLocator("auto", steps=[1, 2, 5, 10], min_n_ticks=2))
    ax.xaxis.set_major_formatter(ticker.PercentFormatter(1, decimals=0))
    ax.axvline(0, color="0.4", linewidth=0.8)
    if (counted := rows["flops"].notna()).any():
        is_hollow = too_large(rows)[counted]
        fills, edges = np.where(is_hollow, "white", _BAR), np.where(is_hollow, "0.3", _BAR)
        extra = rows["flops"][counted] - 1
        ax.barh(places[counted], extra, 0.7, color=fills, edgecolor=edges, linewidth=0.5)
        legend["bar: FLOPs, counted"] = {"marker": "s", "color": _BAR}
    if draw_points(ax, rows, rows["ratio"] - 1, places, styles):
        legend[f"marker: time, {rows['source'].iloc[0]}"] = {"marker": "o", "color": "0.3"}
    colors = [styles[policy]["color"] for policy in rows["policy"]]
    cut = draw_bars(ax, places, rows["low"] - 1, rows["high"] - 1, colors, upright=False)
    return legend | cut | (DOES_NOT_FIT if too_large(rows).any() else {})


def overhead_chart(summary: pd.DataFrame) -> Chart:
    """The panels of `plot_overhead`."""
    rows = _over_none(with_intervals(sized(summary))).dropna(subset=["flops", "ratio"], how="all")
    every = policy_styles(summary["policy"])
    styles = {name: every[name] for name in rows["policy"].unique()[:MAX_BARS]}
    note = f"The first {MAX_BARS} policies." if rows["policy"].nunique() > MAX_BARS else ""
    rows = rows[rows["policy"].isin(styles)]
    limits = limits_around(pd.concat([rows["ratio"], rows["flops"]]), rows["low"], rows["high"])
    panels = by_scenario(rows, functools.partial(_draw, styles, limits), len(styles))
    return Chart(panels, label_length=longest(list(styles)), narrowest=0.7, note=note)


def plot_overhead(summary: pd.DataFrame) -> Figure:
    """What each policy adds to the policy `none`, in FLOPs and in time; a panel per scenario."""
    return overhead_chart(summary).whole()
