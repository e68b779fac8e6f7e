"""The figure of what fits."""

import functools
import math
import textwrap

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from rematlab.report.canvas import Legend, print_width, short, text_width
from rematlab.report.facets import SCREEN_WIDTH, Chart, Panel
from rematlab.report.marks import DOES_NOT_FIT
from rematlab.report.scenario_grid import NAME_LENGTH, policies_by_memory
from rematlab.results.peak import is_estimate, peak
from rematlab.results.scenarios import scenarios
from rematlab.results.schema import FITS
from rematlab.spec.units import format_bytes
from rematlab.spec.values import Row

TIGHT = 0.9
# In lines of text, the tallest table that fits a page under its headings.
MAX_LINES = 42
# In characters, the width of a tile whose text takes one line, and two.
_ONE_LINE, _TWO_LINES = 11, 6
_FITS, _TIGHT, _FAILED = "fits", f"fits, above {TIGHT:.0%} of the limit", "no result"
(_TOO_LARGE,) = DOES_NOT_FIT
_LIMIT = "the limit"
_FILLS = {_FITS: "#c6dbef", _TIGHT: "#6baed6", _TOO_LARGE: "white", _FAILED: "0.88"}
_Tile = tuple[str, str]
"""A verdict and a text."""


def _tile(row: Row) -> _Tile:
    size = ("≈" if is_estimate(row) else "") + format_bytes(peak(row))
    if row["status"] in FITS:
        return _TIGHT if peak(row) > TIGHT * row["budget_bytes"] else _FITS, size
    if row["status"] == "oom":
        return _TOO_LARGE, "oom" if pd.isna(peak(row)) else size
    return _FAILED, row["status"]


def _longest_line(labels: pd.Index) -> int:
    return max(len(line) for label in labels for line in label.splitlines())


def _draw(tiles: pd.DataFrame, room: float, ax: Axes) -> Legend:
    """`tiles` is a table of `_Tile`s, each `room` characters wide."""
    verdicts, has_estimates = set(), False
    for y, line in enumerate(tiles.to_numpy()):
        for x, (verdict, text) in (one for one in enumerate(line) if isinstance(one[1], tuple)):
            if verdict in _FILLS:
                edge = "0.3" if verdict == _TOO_LARGE else "none"
                corner, fill = (x - 0.47, y - 0.43), _FILLS[verdict]
                ax.add_patch(Rectangle(corner, 0.94, 0.86, fc=fill, ec=edge, linewidth=0.5))
            words = (
                textwrap.fill(text, _TWO_LINES, break_long_words=False)
                if room < _ONE_LINE
                else text
            )
            weight = "bold" if verdict == _LIMIT else "normal"
            ax.text(x, y, words, ha="center", va="center", size="small", weight=weight)
            verdicts.add(verdict)
            has_estimates |= text.startswith("≈")
    down, across = tiles.shape
    ax.set_xticks(range(across), tiles.columns)
    ax.set_yticks(range(down), tiles.index)
    ax.xaxis.tick_top()
    for label in ax.get_xticklabels() if _longest_line(tiles.columns) >= room else []:
        label.set(rotation=40, ha="left", rotation_mode="anchor")
    ax.set(xlim=(-0.5, across - 0.5), ylim=(down - 0.5, -0.5), frame_on=False)
    ax.grid(False)
    legend: Legend = {
        verdict: {"marker": "s", "color": fill, "markeredgecolor": "0.3", "markeredgewidth": 0.5}
        for verdict, fill in _FILLS.items()
        if verdict in verdicts
    }
    return legend | ({"≈ estimated, not compiled": {}} if has_estimates else {})


def _even_parts(count: int, most: int) -> list[slice]:
    size = math.ceil(count / math.ceil(count / most))
    return [slice(start, start + size) for start in range(0, count, size)]


def fits_chart(summary: pd.DataFrame) -> Chart:
    """The table of `plot_fits`, in blocks that fit a page."""
    if summary.empty:
        return Chart([])
    found, width = {}, print_width() or SCREEN_WIDTH
    for title, rows in scenarios(summary):
        limit = rows["budget_bytes"].min()
        tiles = {row["policy"]: _tile(row) for row in rows.to_dict("records")}
        found[title] = tiles | {"": (_LIMIT, "unknown" if pd.isna(limit) else format_bytes(limit))}
    policies = policies_by_memory(summary)
    table = pd.DataFrame(list(found.values()), columns=[*policies, ""])
    table.index = pd.Index([textwrap.fill(title, max(int(7 * width), 24)) for title in found])
    table.columns = pd.Index([*(short(name, NAME_LENGTH) for name in policies), _LIMIT])
    characters = int(width / text_width(1)) - 4
    # Policies are the columns, unless there are more of them than fit and fewer scenarios.
    if len(policies) >= max(len(found), (characters - _longest_line(table.index)) // _TWO_LINES):
        table = table.T.rename(columns=lambda title: textwrap.fill(title, NAME_LENGTH))
    length, heading = _longest_line(table.index), _longest_line(table.columns)
    across = _even_parts(table.shape[1], max((characters - length) // _TWO_LINES, 1))
    room = min((characters - length) / len(table.columns[across[0]]), 16)
    text_lines = max(1 + (room < _ONE_LINE), *(label.count("\n") + 1 for label in table.index))
    lines, above = 0.6 + 0.7 * text_lines, 0.25 * heading if heading >= room else 0
    blocks = [
        table.iloc[rows, columns]
        for rows in _even_parts(len(table), max(int((MAX_LINES - above) / lines), 1))
        for columns in across
    ]
    panels = [
        Panel(functools.partial(_draw, one, room), bars=lines * len(one) + above - 1)
        for one in blocks
    ]
    return Chart([[one] for one in panels], label_length=length, narrowest=table.shape[1] / 3)


def plot_fits(summary: pd.DataFrame) -> Figure:
    """A map of what fits: a row for each combination of the settings that vary, by policy."""
    return fits_chart(summary).whole()
