"""The figures of memory against step time."""

import functools

import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rematlab.report.canvas import (
    BEHIND_TEXT,
    Legend,
    Style,
    byte_unit,
    plain_log_ticks,
    short,
    time_unit,
)
from rematlab.report.facets import Chart
from rematlab.report.intervals import draw_bars, limits_around, with_intervals
from rematlab.report.labels import PointLabels
from rematlab.report.marks import draw_limit, draw_points, memory_span, policy_styles
from rematlab.report.rows import sized
from rematlab.report.scenario_grid import by_scenario
from rematlab.results.answer import step_time
from rematlab.results.peak import peak_source, peaks
from rematlab.results.ranking import cost_column, pareto_front
from rematlab.results.scenarios import scenario_places, scenarios
from rematlab.results.schema import FITS
from rematlab.spec.units import format_seconds

# Among more points than this, those of the front are named where they stand.
MAX_UNNAMED = 10
_FRONT: Style = {"color": "0.55", "linestyle": "-"}
_CROSSED: Style = {"marker": "x", "color": "0.1", "markersize": 9, "linestyle": ""}
_SECONDS = "step time, measured"


def _with_costs(rows: pd.DataFrame) -> pd.DataFrame:
    """One scenario's rows, with the `y`, `low` and `high` to draw, their `label` and a `note`.

    Costs are ratios where they can be, so that all scenarios fit one scale.
    """
    shown = with_intervals(rows)
    cost = cost_column(shown.to_dict("records"))
    y = low = high = float("nan")
    label = note = ""
    if cost in ("relative_time", "step_s"):
        y, low, high = (shown[f"{cost}{end}"] for end in ("", "_low", "_high"))
        label = _SECONDS
        if cost == "relative_time":
            label = f"step time ÷ that of {short(rows['baseline'].dropna().iloc[0], 16)}, measured"
        is_baseline = rows["policy"].eq(rows["baseline"]) & (cost == "relative_time")
        for row in rows[is_baseline].to_dict("records"):
            note = f"1 = {step_time(row)}".replace(" (", "\n(")
    elif cost == "estimated_step_s":
        y, label = rows[cost] / rows[cost].min(), "step time ÷ the least, estimated"
        note = f"1 = {format_seconds(rows[cost].min())}"
    elif cost == "executed_flops":
        y, label = rows[cost] / rows["model_flops"], "FLOPs ÷ those of none, counted"
    return rows.assign(y=y, low=low, high=high, label=label, note=note)


def _cost_axis(ax: Axes, label: str, peers: pd.DataFrame) -> float:
    """Set the y axis's label and range. Returns what to divide the costs by."""
    peers = peers[peers["label"].eq(label)]
    ax.yaxis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10]))
    if label != _SECONDS:
        low, high = limits_around(peers["y"], peers["low"], peers["high"])
        # The note needs room above the points.
        ax.set(ylabel=label, ylim=(low, high + 0.1 * (high - low) * peers["note"].ne("").any()))
        return 1
    unit, scale = time_unit(peers["y"].max())
    # A wide interval is cut off rather than allowed to flatten everything else.
    most = min(peers["high"].max(), 1.6 * peers["y"].max())
    ax.set(ylabel=f"{label} ({unit})", ylim=(0, 1.08 * most / scale))
    return scale


def _draw(
    styles: Legend,
    front_of: str | None,
    every: pd.DataFrame,
    ax: Axes,
    rows: pd.DataFrame,
    peers: pd.DataFrame,
) -> Legend:
    """Draw one scenario. The front is that of the policy `front_of`, or else that of all."""
    label = rows["label"].iloc[0]
    per_unit = _cost_axis(ax, label, peers if label == _SECONDS else every)
    least, most = memory_span(peers)
    unit, scale = byte_unit(most)
    margin = max(most / least, 4) ** 0.1
    ax.set(xscale="log", xlim=(least / scale / margin, most / scale * margin))
    ax.set_xlabel(f"peak memory per device, {peak_source(peers)} ({unit})")
    plain_log_ticks(ax.xaxis, most / least)
    xs, ys = peaks(rows) / scale, rows["y"] / per_unit
    front = pareto_front(rows[rows["policy"].eq(front_of)] if front_of else rows).index
    legend: Legend = {}
    if len(front) and len(rows) > 1:
        # The last policy stays the one to use up to the limit.
        end = min(ax.get_xlim()[1], rows["budget_bytes"].astype(float).max() / scale)
        corners = [*xs[front], end], [*ys[front], ys[front[-1]]]
        ax.step(*corners, where="post", zorder=2, **_FRONT)
        legend["the planner's frontier" if front_of else "Pareto front"] = _FRONT
    legend |= draw_points(ax, rows, xs, ys, styles) | draw_limit(ax, rows, scale, upright=True)
    if (in_vain := rows["comparable"].eq(False)).any():
        ax.plot(xs[in_vain], ys[in_vain], zorder=4, **_CROSSED)
        legend["cannot save memory here"] = _CROSSED
    if len(rows) > MAX_UNNAMED and not front_of:
        names = [(short(rows["policy"][i], 24), (xs[i], ys[i])) for i in front]
        PointLabels(ax, names, list(zip(xs, ys, strict=True)))
    if note := rows["note"].iloc[0]:
        corner = {"transform": ax.transAxes, "ha": "right", "va": "top", "bbox": BEHIND_TEXT}
        ax.text(0.98, 0.97, note, size="small", color="0.35", **corner)  # type: ignore[arg-type]
    colors = [styles[policy]["color"] for policy in rows["policy"]]
    return legend | draw_bars(ax, xs, rows["low"] / per_unit, rows["high"] / per_unit, colors)


def _chart(rows: pd.DataFrame, styles: Legend, front_of: str | None = None) -> Chart:
    if (rows := rows[peaks(rows).notna()]).empty:
        return Chart([])
    rows = pd.concat(_with_costs(own) for _, own in scenarios(rows)).dropna(subset="y")
    draw = functools.partial(_draw, styles, front_of, rows)
    return Chart(by_scenario(rows, draw), list(styles))


def pareto_chart(summary: pd.DataFrame) -> Chart:
    """The panels of `plot_pareto`."""
    return _chart(sized(summary), policy_styles(summary["policy"]))


def plot_pareto(summary: pd.DataFrame) -> Figure:
    """Memory against step time, with 95% intervals and the Pareto front; a panel per scenario.

    Time is over that of the scenario's baseline, where the policies were raced. A scenario that was
    not timed, or in one round only, shows estimated time over the least, or else counted FLOPs.
    """
    return pareto_chart(summary).whole()


def frontier_rows(summary: pd.DataFrame) -> pd.DataFrame:
    """The scenarios that have plans of the planner's, with all their memory limits together."""
    # Each limit had a race and a baseline of its own, so only the times themselves compare.
    rows = sized(summary).assign(memory_limit=None, budget_bytes=None, relative_time=float("nan"))
    rows = rows[rows["status"].isin(FITS)].assign(
        policy=lambda r: r["policy"].str.replace(r"^auto \d+$", "auto", regex=True)
    )
    is_auto = rows["policy"].eq("auto").to_numpy()
    groups = (
        rows.iloc[own].drop_duplicates(["policy", "plan"])
        for _, own in scenario_places(rows)
        if is_auto[own].sum() > 1
    )
    return pd.concat([rows[:0], *(one for one in groups if one["policy"].eq("auto").sum() > 1)])


def frontier_chart(rows: pd.DataFrame) -> Chart:
    """The planner's plans as one curve, over the named policies. `rows` are `frontier_rows`."""
    return _chart(rows, policy_styles(rows["policy"]), front_of="auto")
