"""Marks that mean the same in every figure: a policy, a cell that does not fit, and the limit."""

import itertools
import zlib
from collections.abc import Iterable

import pandas as pd
from matplotlib.axes import Axes

from rematlab.report.canvas import PALETTE, Legend, Style
from rematlab.results.peak import peaks
from rematlab.spec.catalog import POLICIES

HOLLOW: Style = {"markerfacecolor": "white"}
DOES_NOT_FIT: Legend = {"hollow: does not fit": {"marker": "o", "color": "0.3"} | HOLLOW}
LIMIT: Style = {"color": "#b2182b", "linestyle": "--", "linewidth": 0.9}
# An axis reaches out to a memory limit of up to so many times its largest peak.
LIMIT_REACH = 2

# There are more built-in policies than colours, so those that are compared most choose first.
_FIRST = (
    *("none", "full", "dots_with_no_batch_dims", "streamed"),
    *("sqrt", "save_qkv_proj", "mid_attention", "fused_update"),
)
# Each round through the colours starts one shape later, so that no two policies look the same.
_SHAPES = "osDPXDoXsP"
_LOOKS: list[Style] = [
    {"color": color, "marker": _SHAPES[(place + turn) % len(_SHAPES)]}
    for turn in range(3)
    for place, color in enumerate(PALETTE)
]
_BUILT_IN: Legend = dict(zip(dict.fromkeys([*_FIRST, *POLICIES]), _LOOKS, strict=False))
_BUILT_IN["auto"] = {"color": "0.1", "marker": "*"}
# For the user's own policies: other markers, and never the colours of `none` and `full`.
_OTHERS: list[Style] = [
    {"color": color, "marker": marker}
    for marker, color in itertools.product((*"phd", (4, 1, 0), (6, 1, 0)), PALETTE[2:])
]


def policy_styles(policies: Iterable[str]) -> Legend:
    """A colour and a marker for each policy, which follow from its name alone.

    Only if two of the user's names hash alike does the later in the alphabet move to a free style.
    """
    names = list(dict.fromkeys(policies))
    wanted = {name: zlib.crc32(name.encode()) % len(_OTHERS) for name in {*names} - {*_BUILT_IN}}
    taken: dict[str, int] = {}
    for name, place in sorted(wanted.items()):
        if place in taken.values():
            free = set(range(len(_OTHERS))) - {*wanted.values(), *taken.values()}
            place = min(free, default=place)
        taken[name] = place
    return {name: _BUILT_IN.get(name) or _OTHERS[taken[name]] for name in names}


def too_large(rows: pd.DataFrame) -> pd.Series:
    """Whether each cell does not fit."""
    return rows["status"].eq("oom")


def draw_points(
    ax: Axes, rows: pd.DataFrame, xs: pd.Series, ys: pd.Series, styles: Legend
) -> Legend:
    """Draw each cell with its policy's marker, which is hollow if the cell does not fit."""
    legend: Legend = {}
    rows = rows[(xs.notna() & ys.notna())[rows.index]]
    places = rows.groupby([rows["policy"], too_large(rows)], sort=False).indices
    for (policy, is_hollow), own in places.items():  # type: ignore[misc]
        index, style = rows.index[own], styles[policy] | (HOLLOW if is_hollow else {})
        ax.plot(xs[index], ys[index], linestyle="", zorder=3, **style)
        legend |= {policy: styles[policy]} | (DOES_NOT_FIT if is_hollow else {})
    return legend


def memory_span(rows: pd.DataFrame) -> tuple[float, float]:
    """The least and the most bytes that an axis must show: the peaks, and the limits near them."""
    sizes, limits = peaks(rows), rows["budget_bytes"].astype(float)
    shown = pd.concat([sizes, limits[limits <= LIMIT_REACH * sizes.max()]])
    return shown.min(), shown.max()


def draw_limit(ax: Axes, rows: pd.DataFrame, scale: float, *, upright: bool) -> Legend:
    """Draw the cells' memory limit, if they share one, on axes whose range is set."""
    if len(limits := rows["budget_bytes"].dropna().unique()) != 1:
        return {}
    (ax.axvline if upright else ax.axhline)(limits[0] / scale, zorder=2.5, **LIMIT)
    return limit_legend(limits[0] / scale, (ax.get_xlim() if upright else ax.get_ylim())[1])


def limit_legend(limit: float, end_of_axis: float) -> Legend:
    """The limit's entry in the legend."""
    return {"memory limit": LIMIT} if limit <= end_of_axis else {"limit: off the scale": {}}
