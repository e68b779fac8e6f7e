"""What the figures share: style, size, the legend and axis labels."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import matplotlib as mpl
import numpy as np
import seaborn as sns
from matplotlib import ticker
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

Style = dict[str, Any]
"""Properties of a Matplotlib line or marker."""
Legend = dict[str, Style]

# They differ in lightness as well as hue. The first three are from Okabe and Ito's palette.
PALETTE = (
    *("#0072b2", "#e69f00", "#009e73", "#cc3399", "#66ccee"),
    *("#7a3b0a", "#b39ddb", "#e41a1c", "#aacc22", "#777777"),
)
MARKERS = "osDPXphd"
MAX_LEGEND = 40
BEHIND_TEXT = {"facecolor": "white", "pad": 0.8, "linewidth": 0}
_width: ContextVar[float | None] = ContextVar("width", default=None)
# Names are the user's text, so a dollar sign is no formula.
_STYLE: Any = sns.axes_style("whitegrid") | {
    "text.parse_math": False,
    "font.family": "DejaVu Sans",
    "font.size": 9,
    "axes.titlesize": "medium",
    "figure.labelsize": "medium",
    "grid.color": "0.92",
    "lines.linewidth": 1.3,
    "lines.markersize": 6,
    "lines.markeredgewidth": 0.8,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "legend.frameon": False,
    "legend.handlelength": 1.6,
    "legend.handletextpad": 0.4,
    "legend.columnspacing": 1.2,
    "legend.labelspacing": 0.35,
    # Publishers refuse the default, which is Type 3.
    "pdf.fonttype": 42,
}
_IN_PRINT = {"font.size": 7, "lines.linewidth": 1, "lines.markersize": 4.5, "axes.linewidth": 0.6}


def short(name: object, width: int = 32) -> str:
    """A name cut to fit a label, in the middle, since names tend to differ at the end."""
    text = str(name)
    return text if len(text) <= width else f"{text[: width - 11]}…{text[-10:]}"


@contextmanager
def house_style(width: float | None = None) -> Iterator[None]:
    """Within this, figures are drawn and saved in our style, and so many inches wide."""
    token = _width.set(width or _width.get())
    try:
        with mpl.rc_context(_STYLE | (_IN_PRINT if _width.get() else {})):
            yield
    finally:
        _width.reset(token)


def print_width() -> float | None:
    """The width in inches that was asked for. None is for a screen."""
    return _width.get()


def em() -> float:
    """The size of the font in inches."""
    return (_IN_PRINT if print_width() else _STYLE)["font.size"] / 72


def text_width(characters: int) -> float:
    """About how many inches so many characters take."""
    return 0.58 * em() * characters


def legend_shape(labels: Sequence[str], width: float) -> tuple[int, float]:
    """The number of columns and the height in inches of a legend in a figure of this width."""
    lengths = np.array([len(short(label, 48)) for label in labels[:MAX_LEGEND]])
    for rows in range(1, len(lengths) + 1):
        columns = np.array_split(lengths, math.ceil(len(lengths) / rows))
        needed = sum(text_width(int(one.max())) + 3 * em() for one in columns)
        if needed <= width or len(columns) == 1:
            return len(columns), (1.45 * rows + 1) * em()
    return 0, 0


def add_legend(figure: Figure, entries: Legend, title: str = "") -> None:
    """One legend above all panels, from each label's Line2D properties. The figure grows by it."""
    if not (shown := list(entries)):
        return
    if len(shown) > MAX_LEGEND:
        # The last entries explain the marks that are no policies.
        del shown[MAX_LEGEND - 5 : -5]
        title = f"{title}\n{MAX_LEGEND} of {len(entries)} entries:".strip()
    columns, height = legend_shape(shown, figure.get_figwidth())
    figure.set_figheight(figure.get_figheight() + height + 1.4 * em() * len(title.splitlines()))
    unjoined: Style = {"linestyle": ""}
    figure.legend(
        [Line2D([], [], **(unjoined | entries[name])) for name in shown],
        [short(name, 48) for name in shown],
        loc="outside upper center",
        ncols=columns,
        title=title or None,
    )


def byte_unit(largest: float) -> tuple[str, int]:
    """The unit for an axis that goes up to this many bytes."""
    return ("GiB", 2**30) if largest >= 4 * 2**30 else ("MiB", 2**20)


def time_unit(largest: float) -> tuple[str, float]:
    """The unit for an axis that goes up to this many seconds."""
    return ("ms", 1e-3) if largest < 1 else ("s", 1)


def short_count(number: float) -> str:
    """A count as model sizes are written: 125M, 1.5B, 8B or 70.6B."""
    rounded = float(f"{number:.3g}")
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if rounded >= size:
            return f"{round(rounded / size, 1):g}{suffix}"
    return f"{rounded:g}"


def plain_log_ticks(axis: Axis, span: float) -> None:
    """Plain numbers on a log axis whose ends differ by the factor `span`."""
    if span < 6:
        axis.set_major_locator(ticker.MaxNLocator(4, steps=[1, 2, 5, 10]))
    else:
        subs = (1, 2, 5) if span < 25 else (1, 3) if span < 300 else (1,)
        axis.set_major_locator(ticker.LogLocator(subs=subs, numticks=12))
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:,.10g}"))
    axis.set_minor_locator(ticker.NullLocator())
