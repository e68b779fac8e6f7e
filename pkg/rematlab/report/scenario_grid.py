"""Places a panel for each scenario: one axis of the grid in columns, and the others in rows."""

import functools
from collections.abc import Callable, Hashable

import pandas as pd
from matplotlib.axes import Axes

from rematlab.report.canvas import Legend, short
from rematlab.report.facets import Panel, Rows
from rematlab.results.peak import peaks
from rematlab.results.scaling import slices
from rematlab.results.scenarios import describe, scenarios, varying

Draw = Callable[[Axes, pd.DataFrame, pd.DataFrame], Legend]
"""Draws a scenario's cells, on scales that hold the second set of cells: its peers."""

MAX_BARS = 40
NAME_LENGTH = 24
# Models whose memory differs by more than this factor get scales of their own.
SHARED_SPAN = 10
_Table = dict[str, dict[str, pd.DataFrame]]


def _table(cells: pd.DataFrame, across: str) -> _Table | None:
    """The scenarios by row and column, if they fill more than half of such a table."""
    table = {
        title: {describe(across, value): one for value, one in own.groupby(across, dropna=False)}
        for title, own in slices(cells, across)
    }
    filled = sum(map(len, table.values()))
    columns = {column for row in table.values() for column in row}
    is_table = len(table) > 1 and len(columns) > 1 and 2 * filled > len(table) * len(columns)
    return table if is_table and filled == len(list(scenarios(cells))) else None


def peers_by_model(cells: pd.DataFrame) -> dict[Hashable, pd.DataFrame]:
    """The cells that share a scale with each model's: all, unless their sizes are far apart."""
    largest = peaks(cells).groupby(cells["model"]).max()
    is_shared = largest.max() <= SHARED_SPAN * largest.min()
    return {name: cells if is_shared else own for name, own in cells.groupby("model")}


def by_scenario(cells: pd.DataFrame, draw: Draw, bars: float | None = None) -> Rows:
    """The panels, with the device counts in columns if they vary, or else another setting."""
    peers = peers_by_model(cells)

    def panel(own: pd.DataFrame, column: str, row: str = "") -> Panel:
        drawn = functools.partial(_draw, draw, own, peers[own["model"].iloc[0]])
        return Panel(drawn, column, row, bars)

    if cells.empty:
        return []
    for across in ("devices", *varying(cells)):
        if table := _table(cells, across):
            values = cells[across].drop_duplicates().sort_values()
            columns = dict.fromkeys(describe(across, value) for value in values)
            return [
                [panel(row[name], name, title) if name in row else None for name in columns]
                for title, row in table.items()
            ]
    return [[panel(own, title) for title, own in scenarios(cells)]]


def _draw(draw: Draw, own: pd.DataFrame, peers: pd.DataFrame, ax: Axes) -> Legend:
    return draw(ax, own, peers)


def policies_by_memory(cells: pd.DataFrame) -> list[str]:
    """The order of the policies on an axis: by their median peak."""
    usual = peaks(cells).groupby(cells["policy"].to_numpy(), sort=False).median()
    return list(usual.sort_values(kind="stable").index)


def list_on_y_axis(ax: Axes, names: list[str], length: int = NAME_LENGTH) -> None:
    """Name the places 0, 1, ... from the top down."""
    ax.set_yticks(range(len(names)), [short(name, length) for name in names])
    ax.set_ylim(len(names) - 0.4, -0.6)
    ax.grid(False, axis="y")


def longest(names: list[str], length: int = NAME_LENGTH) -> int:
    """The characters of the longest label that `list_on_y_axis` gives these names."""
    return min(max(map(len, names), default=0), length)
