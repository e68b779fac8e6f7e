"""The figure of memory and time along one axis of the grid."""

import functools
import json
from collections.abc import Callable, Sequence

import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rematlab.report.canvas import Legend, byte_unit, plain_log_ticks, short, short_count, time_unit
from rematlab.report.facets import Chart, Panel
from rematlab.report.intervals import draw_bars, with_intervals
from rematlab.report.marks import (
    LIMIT,
    draw_limit,
    draw_points,
    limit_legend,
    memory_span,
    policy_styles,
    too_large,
)
from rematlab.report.rows import sized
from rematlab.report.scenario_grid import peers_by_model
from rematlab.results.peak import peak_source, peaks
from rematlab.results.scaling import VIRTUAL, slices
from rematlab.results.scenarios import describe, varying
from rematlab.results.schema import SCENARIO
from rematlab.spec.errors import unknown

SIZES = ("params", "layers")
# The share of the x axis over which one value's policies are spread, so that all can be seen.
SPREAD = 0.08
MAX_TICKS = 6
PEAK = "peak"
METRICS = {
    PEAK: "peak memory per device",
    "activation_bytes": "temp(2 × batch) − temp(batch)",
    "step_s": "step time, measured",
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


def _but_for_depth(model_spec: str) -> str:
    fields = json.loads(model_spec).items()
    return json.dumps({key: value for key, value in fields if key not in ("name", "layers")})


def place_along(ax: Axes, axis: str, peers: pd.DataFrame) -> Callable[[pd.DataFrame], pd.Series]:
    """Set up an x axis for all the peers. Returns what gives the places of some of them.

    Numbers get a log scale.
    """
    values = peers[axis]
    ax.set_xlabel("parameters" if axis == "params" else axis)
    if not (pd.api.types.is_numeric_dtype(values) and values.gt(0).all()):
        words = values.map(lambda value: describe(axis, value).removeprefix(f"{axis} "))
        places, names = pd.factorize(words)
        labels = [short(name, 20) for name in names]
        if len(names) * max(map(len, labels)) > 20:
            ax.set_xticks(range(len(names)), labels, rotation=30, ha="right")
        else:
            ax.set_xticks(range(len(names)), labels)
        ax.set_xlim(-0.5, len(names) - 0.5)
        return lambda rows: pd.Series(places, peers.index)[rows.index]
    unit, scale = byte_unit(values.max()) if axis == "memory_limit" else ("", 1)
    if unit:
        ax.set_xlabel(f"{axis} ({unit})")
    ticks = sorted(values.unique() / scale)
    span = max(ticks[-1] / ticks[0], 1.1)
    margin = span ** (0.25 if len(ticks) < 3 else 0.1)
    ax.set(xscale="log", xlim=(ticks[0] / margin, ticks[-1] * margin))
    plain_log_ticks(ax.xaxis, span)
    # Each value gets a tick, unless it is so near the last that their labels would touch.
    apart = ticks[:1]
    for tick in ticks[1:]:
        apart += [tick] if tick / apart[-1] >= span ** (1 / MAX_TICKS) else []
    ax.set_xticks(apart)
    if axis == "params":
        ax.xaxis.set_major_formatter(ticker.FuncFormatter(lambda value, _: short_count(value)))
    elif unit:
        ax.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,.4g}"))
    return lambda rows: rows[axis] / scale


def side_by_side(ax: Axes, xs: pd.Series, policies: pd.Series, order: Sequence[str]) -> pd.Series:
    """The places, each moved a little by its policy, so that no mark hides another."""
    shift = SPREAD * ((policies.map(order.index) + 0.5) / len(order) - 0.5) * min(len(order) / 3, 2)
    low, high = ax.get_xlim()
    return xs * (high / low) ** shift if ax.get_xscale() == "log" else xs + shift * (high - low)


def join_policies(
    ax: Axes, rows: pd.DataFrame, xs: pd.Series, ys: pd.Series, styles: Legend
) -> None:
    """A line for each policy and kind of model. It breaks at a cell that does not fit."""
    like, ys = rows["model_spec"].map(_but_for_depth), ys.mask(too_large(rows))
    for (policy, _), line in xs.groupby([rows["policy"], like], sort=False):
        line = line.sort_values()
        ax.plot(line, ys[line.index], color=styles[str(policy)]["color"])


def draw_growth(
    rows: pd.DataFrame, peers: pd.DataFrame, axis: str, metric: str, styles: Legend, ax: Axes
) -> Legend:
    """One metric of these rows along an axis, on scales that hold all the peers."""
    label, is_measured = METRICS[metric], metric == "step_s"
    least, most = peers[metric].min(), peers[metric].max()
    if metric == PEAK:
        label, (least, most) = f"{label}, {peak_source(peers)}", memory_span(peers)
    unit, scale = time_unit(most) if metric.endswith("_s") else byte_unit(most)
    ax.set_ylabel(f"{label} ({unit})")
    if most / least > 10:
        ax.set(yscale="log", ylim=(least / scale / 1.4, most / scale * 1.4))
        plain_log_ticks(ax.yaxis, most / least)
    else:
        reach = min(peers["step_s_high"].max(), 1.5 * most) if is_measured else most
        ax.set_ylim(0, 1.08 * reach / scale)
    places, ys = place_along(ax, axis, peers)(rows), rows[metric] / scale
    is_numeric, xs = ax.get_xscale() == "log", places
    if is_measured or axis == "params" or not is_numeric:
        xs = side_by_side(ax, places, rows["policy"], list(styles))
    if is_numeric:
        join_policies(ax, rows, xs, ys, styles)
    legend = draw_points(ax, rows, xs, ys, styles)
    if is_measured:
        colors = [styles[policy]["color"] for policy in rows["policy"]]
        legend |= draw_bars(ax, xs, rows["step_s_low"] / scale, rows["step_s_high"] / scale, colors)
    if metric == PEAK and rows["budget_bytes"].nunique() > 1:
        limits = rows["budget_bytes"].groupby(places).min() / scale
        ax.plot(limits.index, limits, drawstyle="steps-mid", **LIMIT)
        return legend | limit_legend(limits.min(), ax.get_ylim()[1])
    return legend | (draw_limit(ax, rows, scale, upright=False) if metric == PEAK else {})


def growth_slices(summary: pd.DataFrame, axis: str) -> list[tuple[str, pd.DataFrame]]:
    """The cells that differ only in their policy and along this axis, with the `METRICS`."""
    if axis not in summary:
        raise unknown("column", axis, summary.columns)
    if (rows := sized(summary)).empty:
        return []
    rows = with_activation_bytes(with_intervals(rows)).assign(**{PEAK: peaks})
    # A cell that does not fit never runs, and more virtual devices are no more hardware.
    no_time = too_large(rows) | (axis == "devices" and rows["device_kind"].eq(VIRTUAL).any())
    for column in ("step_s", "step_s_low", "estimated_step_s"):
        rows[column] = rows[column].mask(no_time)
    if axis not in SIZES:
        rows["activation_bytes"] = float("nan")
    free = ["model"] if axis in SIZES else [axis]
    if axis == "per_device_batch_size":
        free.append("batch_size")
    return [one for one in slices(rows, *free) if one[1][axis].nunique(dropna=False) > 1]


def growth_chart(found: Sequence[tuple[str, pd.DataFrame]], axis: str) -> Chart:
    """A column for each of some `growth_slices`, and a row for each metric."""
    if not found:
        return Chart([])
    every = pd.concat(rows for _, rows in found)
    styles, by_model = policy_styles(every["policy"]), peers_by_model(every)

    def panel(title: str, rows: pd.DataFrame, metric: str) -> Panel | None:
        peers = every if axis in SIZES else by_model[rows["model"].iloc[0]]
        draw = functools.partial(draw_growth, rows, peers, axis, metric, styles)
        return Panel(draw, title) if rows[metric].notna().any() else None

    return Chart([[panel(*one, metric) for one in found] for metric in METRICS], list(styles))


def plot_growth(summary: pd.DataFrame, axis: str = "params") -> Figure:
    """Memory and step time along one column: `params`, `layers`, `devices` or any setting.

    Each combination of the other settings has a column of panels. A line joins the cells that fit
    of one model, or of models that differ in depth alone.
    """
    return growth_chart(growth_slices(summary, axis), axis).whole()
