"""What the figures share: style, panels, colours and axis labels."""

import math
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib as mpl
import seaborn as sns
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from rematlab.spec.catalog import POLICIES

PALETTE = sns.color_palette("colorblind")
MARKERS = "osD^vP"
MAX_LEGEND = 40
# Names are the user's text, so a dollar sign is no formula.
_STYLE: Any = sns.axes_style("whitegrid") | {
    "text.parse_math": False,
    "font.family": "DejaVu Sans",
    "font.size": 9,
    "axes.titlesize": 10,
    "grid.color": "0.92",
}


def short(name: object, width: int = 32) -> str:
    """A name cut to fit a label, in the middle, since names tend to differ at the end."""
    text = str(name)
    return text if len(text) <= width else f"{text[: width - 11]}…{text[-10:]}"


@contextmanager
def panels(
    titles: Sequence[str], height: float = 3.3, across: int = 1
) -> Iterator[tuple[Figure, list[Axes]]]:
    """A figure with one titled panel each, in rows of `across` if that is above 1."""
    count = max(len(titles), 1)
    columns = across if across > 1 else 1 if count == 1 else 2 if count <= 4 else 3
    rows = math.ceil(count / columns)
    with mpl.rc_context(_STYLE):
        size = (8.5, height + 1.5) if count == 1 else (4.6 * columns, height * rows + 0.5)
        figure = Figure(figsize=size, layout="constrained")
        axes = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
        for ax, title in zip(axes, titles, strict=False):
            ax.set_title(textwrap.fill(title, 80 if count == 1 else 48))
        if not titles:
            axes[0].text(0.5, 0.5, "No cell has the values for this figure.", ha="center")
            axes[0].set_axis_off()
        yield figure, axes[: len(titles)]


def policy_styles(policies: Iterable[str]) -> dict[str, dict[str, Any]]:
    """A colour and a marker for each policy. `auto` and the first built-in ones keep theirs."""
    names = list(dict.fromkeys(policies))
    fixed = list(POLICIES)[:4]
    others = [name for name in names if name not in (*fixed, "auto")]
    styles: dict[str, dict[str, Any]] = {"auto": {"color": "0.1", "marker": "*"}} | {
        name: {
            "color": PALETTE[i % len(PALETTE)],
            "marker": MARKERS[(i + i // len(PALETTE)) % len(MARKERS)],
        }
        for i, name in enumerate(fixed + others)
    }
    return {name: styles[name] for name in names}


def add_legend(figure: Figure, entries: dict[str, dict[str, Any]]) -> None:
    """One legend under all panels, from each label's Line2D properties."""
    shown = list(entries)[:MAX_LEGEND]
    unjoined: dict[str, Any] = {"linestyle": ""}
    if shown:
        figure.set_figheight(figure.get_figheight() + 0.06 * max(len(shown) - 6, 0))
        figure.legend(
            [Line2D([], [], **(unjoined | entries[name])) for name in shown],
            [short(name, 40) for name in shown],
            loc="outside lower center",
            ncols=min(len(shown), 4 if figure.get_figwidth() > 9 else 3),
            frameon=False,
            title=f"and {len(entries) - len(shown)} more" if len(entries) > len(shown) else None,
        )


def byte_unit(largest: float) -> tuple[str, int]:
    """The unit for an axis that goes up to this many bytes."""
    return ("GiB", 2**30) if largest >= 4 * 2**30 else ("MiB", 2**20)


def plain_log_ticks(axis: Axis, span: float) -> None:
    """Plain numbers on a log axis whose ends differ by the factor `span`."""
    if span < 8:
        axis.set_major_locator(ticker.MaxNLocator(5))
    else:
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if span < 300 else (1,)))
    axis.set_major_formatter(ticker.FuncFormatter(lambda value, _: f"{value:,.6g}"))
    axis.set_minor_locator(ticker.NullLocator())
