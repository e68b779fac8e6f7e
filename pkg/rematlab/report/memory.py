"""The figures of what peak memory is made of, and of how well the compiler predicts it."""

import functools

import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rematlab.report.canvas import BEHIND_TEXT, Legend, byte_unit, plain_log_ticks
from rematlab.report.facets import Chart, Panel
from rematlab.report.marks import (
    DOES_NOT_FIT,
    draw_limit,
    draw_points,
    memory_span,
    policy_styles,
    too_large,
)
from rematlab.report.rows import sized
from rematlab.report.scenario_grid import (
    MAX_BARS,
    by_scenario,
    list_on_y_axis,
    longest,
    policies_by_memory,
)
from rematlab.results.peak import by_peak, peak_source, peaks

# Each part's column and colour. They are none of the policies' colours.
PARTS = {
    "arguments": ("own_argument_bytes", "#999999"),
    "parameters": ("param_bytes", "#2b3a55"),
    "optimizer": ("optimizer_bytes", "#6b8cae"),
    "gradients": ("gradient_bytes", "#b5d0dd"),
    "activations and workspace": ("rest_bytes", "#d9a58b"),
}
# A bar is cut off at so many times the limit, or it would leave no room for those that fit.
CUT_AT = 2


def _draw_parts(order: list[str], ax: Axes, every: pd.DataFrame, peers: pd.DataFrame) -> Legend:
    rows = by_peak(every[every["policy"].isin(order)]).assign(rest_bytes=float("inf"))
    # Of a user's own step, nothing tells which arguments are parameters.
    rows["own_argument_bytes"] = rows["argument_bytes"].where(rows["param_bytes"].isna())
    most = min(memory_span(peers)[1], CUT_AT * peers["budget_bytes"].astype(float).max())
    unit, scale = byte_unit(most)
    totals, places, fits = peaks(rows) / scale, rows["policy"].map(order.index), ~too_large(rows)
    left, legend = 0 * totals, {}
    for part, (column, color) in PARTS.items():
        if rows.loc[fits, column].gt(0).any():
            right = (left + rows[column].astype(float).fillna(0) / scale).clip(upper=totals)
            ax.barh(places[fits], (right - left)[fits], left=left[fits], color=color, linewidth=0)
            left, legend[part] = right, {"marker": "s", "color": color}
    ends = totals.clip(upper=most / scale)
    if not fits.all():
        ax.barh(places[~fits], ends[~fits], color="white", edgecolor="0.3", linewidth=0.5)
        legend |= {name: style | {"marker": "s"} for name, style in DOES_NOT_FIT.items()}
    for place, total, end in zip(places, totals, ends, strict=True):
        text = f"{total:,.{0 if total >= 100 else 1}f}"
        # A long number has more room inside a bar that was cut off than after it.
        text, side, gap = (f"{text} →", "right", -1) if total > end else (text, "left", 2)
        label = ax.annotate(text, (end, place), (gap, 0), textcoords="offset points", ha=side)
        label.set(va="center", size="small", bbox=BEHIND_TEXT)
    list_on_y_axis(ax, order)
    ax.set_xlim(0, 1.4 * most / scale)
    ax.xaxis.set_major_locator(ticker.MaxNLocator("auto", steps=[1, 2, 5, 10], prune="upper"))
    ax.set_xlabel(f"peak per device, {peak_source(peers)} ({unit})")
    return legend | draw_limit(ax, rows, scale, upright=True)


def parts_chart(summary: pd.DataFrame) -> Chart:
    """The panels of `plot_memory_parts`."""
    rows = sized(summary)
    rows = rows[peaks(rows).notna()]
    every = policies_by_memory(rows)
    order = every[:MAX_BARS]
    note = f"The {MAX_BARS} smallest policies." if len(every) > MAX_BARS else ""
    panels = by_scenario(rows, functools.partial(_draw_parts, order), len(order))
    return Chart(panels, list(PARTS), longest(order), narrowest=0.7, note=note)


def plot_memory_parts(summary: pd.DataFrame) -> Figure:
    """Each policy's peak memory, split into parameters, optimizer, gradients and the rest."""
    return parts_chart(summary).whole()


def _draw_predicted(rows: pd.DataFrame, styles: Legend, ax: Axes) -> Legend:
    unit, scale = byte_unit(rows["peak_bytes"].max())
    x, y = rows["peak_bytes"] / scale, rows["measured_peak_bytes"] / scale
    low, high = 0.8 * min(x.min(), y.min()), 1.25 * max(x.max(), y.max())
    ax.fill_between([low, high], [0.9 * low, 0.9 * high], [1.1 * low, 1.1 * high], color="0.9")
    ax.plot([low, high], [low, high], color="0.5", linewidth=0.8)
    ax.set(xscale="log", yscale="log", xlim=(low, high), ylim=(low, high))
    ax.set_xlabel(f"peak per device, from the compiler ({unit})")
    ax.set_ylabel(f"measured ({unit})")
    for axis in (ax.xaxis, ax.yaxis):
        plain_log_ticks(axis, high / low)
    return draw_points(ax, rows, x, y, styles) | {"within 10%": {"marker": "s", "color": "0.85"}}


def predicted_chart(summary: pd.DataFrame) -> Chart:
    """The panel of `plot_predicted_memory`."""
    rows, styles = sized(summary), policy_styles(summary["policy"])
    rows = rows[rows["measured_peak_bytes"] > 0]
    panel = Panel(functools.partial(_draw_predicted, rows, styles))
    return Chart([[panel]] if len(rows) else [], list(styles))


def plot_predicted_memory(summary: pd.DataFrame) -> Figure:
    """Measured peak memory against the compiler's prediction of it."""
    return predicted_chart(summary).whole()
