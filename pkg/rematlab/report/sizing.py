"""The figures of a whole run: its cost against its days, and where a step's time goes."""

from collections.abc import Sequence

from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rematlab.report.canvas import (
    MARKERS,
    PALETTE,
    Style,
    add_legend,
    panels,
    plain_log_ticks,
    short,
)
from rematlab.results.cost import HOURS_PER_DAY
from rematlab.results.schema import TIME_PARTS
from rematlab.results.sizing import Sizing, device_hours
from rematlab.spec.units import format_seconds
from rematlab.spec.values import Row

MAX_BARS = 40
_FRONT: Style = {"color": "0.55", "linestyle": "-"}
_PICK: Style = {"marker": "o", "markersize": 15, "markerfacecolor": "none", "color": "0.1"}
_PART_COLORS = dict(zip(TIME_PARTS, (*PALETTE[:4], "#bbbbbb"), strict=True))


def front(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """Those that no other beats in both values, from the quickest to the cheapest."""
    found: list[tuple[float, float]] = []
    for point in sorted(points):
        if not found or point[1] < found[-1][1]:
            found.append(point)
    return found


def _draw_cost(ax: Axes, sizing: Sizing, styles: dict[str, Style]) -> None:
    has_prices = any(row["cost"] for row in sizing.rows)
    rows = [row for row in sizing.rows if row["cost"] or not has_prices]

    def point(row: Row, end: str = "") -> tuple[float, float]:
        factor = (row[f"train_hours{end}"] or row["train_hours"]) / row["train_hours"]
        cost = row["cost"] if has_prices else device_hours(row)
        return factor * row["train_hours"] / HOURS_PER_DAY, factor * cost

    if sizing.cheapest:
        ax.step(*zip(*front(list(map(point, rows))), strict=True), where="post", zorder=1, **_FRONT)
    for row in rows:
        ax.plot(*point(row), markersize=7, **styles[row["target"]])
        ax.annotate(f"{row['devices']:.0f}", point(row), (7, 5), textcoords="offset points", size=8)
    for row in (row for _, row in sizing.picks() if row in rows):
        ax.plot(*point(row), **_PICK)
        ax.plot(*zip(point(row, "_low"), point(row, "_high"), strict=True), color="0.1", lw=0.8)
    source = "measured" if all(row["step_s"] for row in rows) else "estimated"
    unpriced = "; targets with no price are left out" if len(rows) < len(sizing.rows) else ""
    ax.set(xscale="log", yscale="log", xlabel=f"days, {source}{unpriced}")
    ax.set_ylabel("cost, at your prices" if has_prices else "device-hours")
    ax.margins(0.08)
    for axis, (low, high) in ((ax.xaxis, ax.get_xlim()), (ax.yaxis, ax.get_ylim())):
        plain_log_ticks(axis, high / low)
        axis.set_major_formatter(ticker.StrMethodFormatter("{x:,.10g}"))


def plot_cost(sizings: Sequence[Sizing]) -> Figure:
    """Each way to train a model, with the front of those that none beats in both."""
    targets = sorted({row["target"] for one in sizings for row in one.rows})
    styles: dict[str, Style] = {
        name: {"color": PALETTE[index % len(PALETTE)], "marker": MARKERS[index % len(MARKERS)]}
        for index, name in enumerate(targets)
    }
    with panels([one.model for one in sizings]) as (figure, axes):
        for ax, sizing in zip(axes, sizings, strict=True):
            _draw_cost(ax, sizing, styles)
        marks = {"front": _FRONT} if any(one.cheapest for one in sizings) else {}
        add_legend(figure, styles | marks | {"cheapest, quickest": _PICK | {"markersize": 11}})
    return figure


def _draw_parts(ax: Axes, every: list[Row]) -> None:
    rows = sorted(every[:MAX_BARS], key=lambda row: (row["target"], row["devices"]))
    places, left = range(len(rows)), [0.0] * len(rows)
    for name, color in _PART_COLORS.items():
        shares = [row[f"estimated_{name}_s"] / row["estimated_step_s"] for row in rows]
        bars = ax.barh(places, shares, left=left, color=color, linewidth=0)
        left = [start + share for start, share in zip(left, shares, strict=True)]
    ax.bar_label(bars, [format_seconds(row["estimated_step_s"]) for row in rows], padding=4, size=8)
    has_policies = len({row["policy"] for row in rows}) > 1
    labels = [
        f"{row['devices']:.0f} × {short(row['target'], 20)}"
        + (f", {short(row['policy'], 20)}" if has_policies else "")
        for row in rows
    ]
    ax.set_yticks(places, labels)
    ax.set(xlim=(0, 1.14), ylim=(len(rows) - 0.4, -0.6), xticks=[0, 0.25, 0.5, 0.75, 1])
    ax.xaxis.set_major_formatter(ticker.PercentFormatter(1))
    cut = f"; the {MAX_BARS} cheapest" if len(every) > MAX_BARS else ""
    ax.set_xlabel(f"share of a step, estimated{cut}")
    ax.grid(False, axis="y")


def plot_time_parts(sizings: Sequence[Sizing]) -> Figure:
    """For each way to train a model, the shares of a step's estimated time."""
    groups = [[row for row in one.rows if row["estimated_matmul_s"]] for one in sizings]
    height = 0.6 + 0.22 * min(max(map(len, groups)), MAX_BARS)
    with panels([one.model for one in sizings], height) as (figure, axes):
        for ax, rows in zip(axes, groups, strict=True):
            _draw_parts(ax, rows)
        entries = {
            TIME_PARTS[name]: {"marker": "s", "color": c} for name, c in _PART_COLORS.items()
        }
        add_legend(figure, entries)
    return figure
