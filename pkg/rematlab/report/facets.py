"""Lays panels out in rows and columns, at the width that was asked for, on pages that fit paper.

A figure's module says what each panel draws, and gives panels that should be compared the same
range. Here the labels that neighbours repeat are removed, and the legends are merged.
"""

import itertools
import math
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rematlab.report.canvas import (
    Legend,
    add_legend,
    em,
    house_style,
    legend_shape,
    print_width,
    text_width,
)

# All lengths are in inches.
PAGE_HEIGHT, SCREEN_HEIGHT, SCREEN_WIDTH = 9.0, 15.0, 12.0
_NARROWEST_IN_PRINT, _NARROWEST_ON_SCREEN = 1.2, 2.0


class Panel(NamedTuple):
    """One pair of axes.

    Attributes:
        draw: Returns what the legend must explain.
        column: The title of its column.
        row: The title of its row, if its y axis does not say enough.
        bars: For a list of bars, how many lines of text it is tall.
    """

    draw: Callable[[Axes], Legend]
    column: str = ""
    row: str = ""
    bars: float | None = None


Rows = list[list[Panel | None]]


def _wrapped(text: str, inches: float) -> str:
    characters = max(int(inches / text_width(1)), 12)
    # Settings are separated by commas, and a break there keeps each name with its value.
    lines: list[str] = []
    for part in text.replace(", ", ",\n").splitlines():
        if lines and lines[-1].endswith(",") and len(lines[-1]) + len(part) < characters:
            lines[-1] += f" {part}"
        else:
            lines += textwrap.wrap(part, characters)
    return "\n".join(lines)


def _turned(rows: Rows) -> Rows:
    return [
        [one and one._replace(column=one.row, row=one.column) for one in column]
        for column in zip(*rows, strict=True)
    ]


def _range(ax: Axes, name: str) -> tuple[object, ...]:
    """Equal for two axes that show the same scale."""
    axis = getattr(ax, f"{name}axis")
    ticks = axis.get_major_formatter().format_ticks(axis.get_majorticklocs())
    return axis.get_label_text(), axis.get_scale(), *axis.get_view_interval(), *ticks


def _label_once(figure: Figure, axes: dict[tuple[int, int], Axes], size: Sequence[float]) -> None:
    """Hide what a neighbour to the left or below says too. `size` is that of a panel."""
    for name, (down, right), room in (("x", (1, 0), size[0]), ("y", (0, -1), size[1])):
        ranges = {place: _range(ax, name) for place, ax in axes.items()}
        for (row, column), ax in axes.items():
            axis, own = getattr(ax, f"{name}axis"), ranges[row, column]
            other = ranges.get(place := (row + down, column + right))
            if other and name == "x" and axes[place].get_title():
                other = None
            if other == own:
                axis.set_tick_params(label1On=False)
            axis.label.set_visible(not (other and other[0] == own[0]))
        labels = [getattr(ax, f"{name}axis").label for ax in axes.values()]
        labels = [label for label in labels if label.get_visible()]
        is_common = len(labels) > 1 and len({label.get_text() for label in labels}) == 1
        if is_common and (text := labels[0].get_text()):
            whole = figure.get_size_inches()[int(name == "y")]
            getattr(figure, f"sup{name}label")(_wrapped(text, whole - 0.2))
        for label in labels:
            label.set(visible=not is_common, text=_wrapped(label.get_text(), room))


@dataclass(frozen=True)
class Chart:
    """A table of panels. Columns that do not fit beside each other go on below.

    Attributes:
        policies: Their order in the legend.
        label_length: In characters, of the longest label on a y axis.
        narrowest: A panel's least width, as a multiple of the usual one.
        note: A sentence above the legend.
    """

    rows: Rows
    policies: Sequence[str] = field(default_factory=list)
    label_length: int = 8
    narrowest: float = 1
    note: str = ""

    @property
    def _margin(self) -> float:
        has_row_titles = any(one and one.row for row in self.rows for one in row)
        return text_width(self.label_length) + (1 + 2 * has_row_titles) * em()

    def _bands(self) -> list[Rows]:
        """The table, cut into parts that are narrow enough."""
        least = self.narrowest * (_NARROWEST_IN_PRINT if print_width() else _NARROWEST_ON_SCREEN)
        most = max(int(((print_width() or SCREEN_WIDTH) - self._margin) / least), 1)
        rows = self.rows
        if len(rows) <= most < len(rows[0]) and any(one and one.row for one in rows[0]):
            rows = _turned(rows)
        count = len(rows[0])
        across = math.ceil(count / math.ceil(count / most))
        padded = [[*row, *[None] * (-count % across)] for row in rows]
        starts = range(0, count, across)
        bands = ([row[start : start + across] for row in padded] for start in starts)
        return [[row for row in band if any(row)] for band in bands]

    def _widths(self, columns: int) -> tuple[float, float]:
        """Of the figure, and of a panel."""
        usual = self._margin + max(5.8, 3.2 * self.narrowest, 4.2 * min(columns, 2), 3 * columns)
        width = print_width() or min(usual, SCREEN_WIDTH)
        return width, (width - self._margin) / columns - em()

    def _height(self, row: Sequence[Panel | None]) -> float:
        """Of a row's axes."""
        if bars := max(one.bars or 0 for one in row if one):
            return 1.6 * em() * max(bars, 3.5)
        return min(max(0.66 * self._widths(len(row))[1], 12 * em()), 23 * em())

    def _titles(self, rows: Rows) -> list[list[str]]:
        """Each panel's title, or nothing if the panel above has the same."""
        room = self._widths(len(rows[0]))[1]
        titles = [[_wrapped(one.column, room) if one else "" for one in row] for row in rows]
        return [
            [title if title != above else "" for above, title in zip(*pair, strict=True)]
            for pair in itertools.pairwise([[""] * len(rows[0]), *titles])
        ]

    def _total_height(self, rows: Rows) -> float:
        lines = [max(len(title.splitlines()) for title in row) for row in self._titles(rows)]
        return sum(map(self._height, rows)) + em() * (2.4 * len(rows) + 1.7 * sum(lines) + 2.5)

    def pages(self) -> list[Rows]:
        """The rows of each page. A band is divided only if it is taller than a page."""
        if not any(map(any, self.rows)):
            return []
        bands = self._bands()
        width = self._widths(len(bands[0][0]))[0]
        legend = legend_shape([*self.policies, *["a note of the usual length"] * 3], width)[1]
        room = (PAGE_HEIGHT if print_width() else SCREEN_HEIGHT) - legend
        pages: list[Rows] = []
        for band in bands:
            for part in [band] if self._total_height(band) <= room else [[row] for row in band]:
                if pages and self._total_height(pages[-1] + part) <= room:
                    pages[-1] += part
                else:
                    pages.append(part)
        return pages

    def whole(self) -> Figure:
        """All panels in one figure, however tall."""
        return self.draw([row for page in self.pages() for row in page])

    def draw(self, rows: Rows) -> Figure:
        """One of the `pages`."""
        with house_style():
            if not rows:
                figure = Figure(figsize=(self._widths(1)[0], 1))
                ax = figure.add_subplot(frame_on=False, xticks=[], yticks=[])
                ax.text(0.5, 0.5, "No cell has the values for this figure.", ha="center")
                return figure
            width, panel_width = self._widths(len(rows[0]))
            figure = Figure(figsize=(width, self._total_height(rows)), layout="constrained")
            heights, titles = list(map(self._height, rows)), self._titles(rows)
            grid = figure.add_gridspec(len(rows), len(rows[0]), height_ratios=heights)
            axes: dict[tuple[int, int], Axes] = {}
            legend: Legend = {}
            for i, row in enumerate(rows):
                for j, panel in ((j, one) for j, one in enumerate(row) if one):
                    ax = axes[i, j] = figure.add_subplot(grid[i, j], title=titles[i][j])
                    legend |= panel.draw(ax)
                    if panel.row and not any(row[j + 1 :]):
                        title = _wrapped(panel.row, heights[i] + 2 * em())
                        at = {"xycoords": "axes fraction", "textcoords": "offset points"}
                        ax.annotate(title, (1, 0.5), (4, 0), rotation=270, va="center", **at)  # type: ignore[arg-type]
            _label_once(figure, axes, (panel_width, min(heights) + em()))
            first = {name: legend[name] for name in self.policies if name in legend}
            add_legend(figure, first | legend, _wrapped(self.note, width - 0.2))
        return figure
