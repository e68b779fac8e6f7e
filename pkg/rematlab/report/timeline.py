"""The figure of when in a step the memory is needed."""

import functools

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rematlab.report.canvas import Legend, Style, byte_unit
from rematlab.report.facets import Chart
from rematlab.report.marks import (
    DOES_NOT_FIT,
    HOLLOW,
    draw_limit,
    memory_span,
    policy_styles,
    too_large,
)
from rematlab.report.rows import sized
from rematlab.report.scenario_grid import by_scenario

MAX_CURVES = 8
_DOTTED: Style = HOLLOW | {"linestyle": ":"}


def _draw(
    timeline: pd.DataFrame, styles: Legend, ax: Axes, every: pd.DataFrame, peers: pd.DataFrame
) -> Legend:
    count = min(len(every), MAX_CURVES)
    places = [i * (len(every) - 1) // max(count - 1, 1) for i in range(count)]
    rows = every.sort_values("peak_bytes").iloc[places]
    highest = timeline.loc[timeline["cell"].isin(peers["cell"]), "live_bytes"].max()
    most = max(memory_span(peers)[1], highest)
    unit, scale = byte_unit(most)
    legend: Legend = {}
    for cell, policy, is_hollow in zip(rows["cell"], rows["policy"], too_large(rows), strict=True):
        curve = timeline[timeline["cell"].eq(cell)]
        # The compiler moves a little of the backward pass to the very start.
        lead = curve["phase"].map({"forward": 1, "backward": -1}).fillna(0).cumsum()
        style = styles[policy] | (_DOTTED if is_hollow else {})
        turn = [int(lead.to_numpy().argmax())]
        ax.plot(curve["position"], curve["live_bytes"] / scale, markevery=turn, **style)
        legend |= {policy: styles[policy]} | (DOES_NOT_FIT if is_hollow else {})
    some = f"; {count} of {len(every)} policies" if count < len(every) else ""
    ax.set(xlim=(0, 1), xticks=[], xlabel=f"one step; marker: backward starts{some}")
    ax.set(ylim=(0, 1.05 * most / scale), ylabel=f"live tensors per device, counted ({unit})")
    return legend | draw_limit(ax, rows, scale, upright=False)


def timeline_chart(summary: pd.DataFrame, timeline: pd.DataFrame) -> Chart:
    """The panels of `plot_timeline`."""
    styles, rows = policy_styles(summary["policy"]), sized(summary)
    rows = rows[rows["cell"].isin(timeline["cell"])]
    curves = timeline[timeline["cell"].isin(rows["cell"])]
    return Chart(by_scenario(rows, functools.partial(_draw, curves, styles)), list(styles))


def plot_timeline(summary: pd.DataFrame, timeline: pd.DataFrame) -> Figure:
    """Memory over the course of a step, from timeline.parquet; a panel per scenario."""
    return timeline_chart(summary, timeline).whole()
