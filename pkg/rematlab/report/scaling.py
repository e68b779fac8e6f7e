"""The figure of throughput and parallel efficiency against the number of devices."""

import functools
from collections.abc import Sequence

import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rematlab.report.canvas import Legend, Style, plain_log_ticks, short_count
from rematlab.report.facets import Chart, Panel
from rematlab.report.growth import PEAK, draw_growth, join_policies, place_along, side_by_side
from rematlab.report.intervals import draw_bars, limits_around
from rematlab.report.marks import draw_points, policy_styles, too_large
from rematlab.results.peak import peaks
from rematlab.results.scaling import Sweep, sweeps

_IDEAL: Style = {"color": "0.35", "linestyle": ":"}
# The cells that do not fit are listed under the throughput, in a lane for each policy. These are
# shares of the axis.
_LANE, _ALL_LANES = 0.05, 0.3


def _draw_curves(
    ax: Axes, rows: pd.DataFrame, xs: pd.Series, column: str, styles: Legend
) -> Legend:
    join_policies(ax, rows, xs, rows[column], styles)
    colors = [styles[policy]["color"] for policy in rows["policy"]]
    cut = draw_bars(ax, xs, rows[f"{column}_low"], rows[f"{column}_high"], colors)
    return draw_points(ax, rows, xs, rows[column], styles) | cut


def _draw_throughput(sweep: Sweep, peers: Sequence[Sweep], styles: Legend, ax: Axes) -> Legend:
    """`peers` are the sweeps of the same model, which share the scale."""
    rows, every = sweep.rows, pd.concat(one.rows for one in peers)
    place_along(ax, "devices", every)
    shown = pd.concat([every["throughput"], every["ideal"]])
    low, high = shown.min() / 1.25, shown.max() * 1.25
    lanes = [name for name in styles if name in set(every.loc[too_large(every), "policy"])]
    strip = min(_LANE * (len(lanes) + 1), _ALL_LANES) if lanes else 0
    floor = low / (high / low) ** (strip / (1 - strip))
    ax.set(yscale="log", ylim=(floor, high), ylabel=f"{sweep.unit} per second, {sweep.source}")
    plain_log_ticks(ax.yaxis, high / low)
    ax.set_yticks([tick for tick in ax.get_yticks() if low <= tick <= high])
    ax.yaxis.set_major_formatter(ticker.FuncFormatter(lambda value, _: short_count(value)))
    ideal = rows.drop_duplicates("devices")
    ax.plot(ideal["devices"], ideal["ideal"], **_IDEAL)
    legend = _draw_curves(ax, rows, rows["devices"], "throughput", styles)
    if lanes:
        ax.axhspan(floor, low, color="0.94", linewidth=0, zorder=1.6)
        failed = rows[too_large(rows)]
        depths = (failed["policy"].map(lanes.index).astype(float) + 1) / (len(lanes) + 1)
        legend |= draw_points(ax, failed, failed["devices"], low * (floor / low) ** depths, styles)
    return legend | {"ideal scaling": _IDEAL}


def _draw_efficiency(sweep: Sweep, peers: Sequence[Sweep], styles: Legend, ax: Axes) -> Legend:
    """`peers` are all sweeps, which share the scale."""
    every = pd.concat(one.rows for one in peers)
    place_along(ax, "devices", every[every["model"].eq(sweep.model)])
    low, high = limits_around(*(every[f"efficiency{end}"] for end in ("", "_low", "_high")))
    ax.set(ylim=(min(low, 0.78), high), ylabel="parallel efficiency")
    ax.yaxis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]))
    ax.yaxis.set_major_formatter(ticker.PercentFormatter(1, decimals=0))
    ax.axhline(1, **_IDEAL)
    xs = sweep.rows["devices"]
    if sweep.source == "measured":
        xs = side_by_side(ax, xs, sweep.rows["policy"], list(styles))
    return _draw_curves(ax, sweep.rows, xs, "efficiency", styles)


def scaling_chart(found: Sequence[Sweep], policies: Sequence[str]) -> Chart:
    """A column for each sweep. One that has no throughput shows its memory instead."""
    styles = policy_styles(policies)
    timed = [one for one in found if one.has_throughput]
    sizes = [one.rows.assign(**{PEAK: peaks}) for one in found if not one.has_throughput]
    with_memory = pd.concat(sizes).dropna(subset=PEAK) if sizes else pd.DataFrame()
    columns: list[tuple[Panel, Panel | None]] = []
    for sweep in found:
        title = f"{sweep.title}, {sweep.kind}"
        if sweep.has_throughput:
            peers = [one for one in timed if one.model == sweep.model]
            throughput = functools.partial(_draw_throughput, sweep, peers, styles)
            efficiency = functools.partial(_draw_efficiency, sweep, timed, styles)
            columns.append((Panel(throughput, title), Panel(efficiency, title)))
        elif len(rows := with_memory[with_memory.index.isin(sweep.rows.index)]):
            memory = functools.partial(draw_growth, rows, with_memory, "devices", PEAK, styles)
            columns.append((Panel(memory, title), None))
    note = "Only memory scales on virtual CPU devices." * any(one.is_virtual for one in found)
    return Chart([list(row) for row in zip(*columns, strict=True)], list(styles), note=note)


def plot_scaling(summary: pd.DataFrame) -> Figure:
    """Throughput and parallel efficiency against devices, by policy and model, beside the ideal.

    The ideal line starts from the fastest policy at the smallest count that fits, and efficiency is
    throughput over that line. Where there is no throughput, as on virtual CPU devices, memory is
    drawn.
    """
    return scaling_chart(sweeps(summary), list(summary["policy"])).whole()
