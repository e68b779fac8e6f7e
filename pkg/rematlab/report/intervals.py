"""Error bars. A measured time is drawn only with its interval."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from rematlab.report.canvas import Legend

_CUT_OFF: Legend = {"the interval goes on": {"marker": "^", "color": "0.4"}}


def with_intervals(rows: pd.DataFrame) -> pd.DataFrame:
    """The rows, without the measured times that have no interval."""
    has_one = rows["step_s_low"].notna()
    return rows.assign(
        step_s=rows["step_s"].where(has_one),
        relative_time=rows["relative_time"].where(has_one & rows["relative_time_low"].notna()),
    )


def limits_around(values: pd.Series, lows: pd.Series, highs: pd.Series) -> tuple[float, float]:
    """An axis for ratios near 1. It cuts off an interval that would flatten all else."""
    least, most = min(values.min(), 1), max(values.max(), 1)
    reach = max(most - least, 0.15)
    low = max(np.fmin(lows.min(), least), least - reach)
    high = min(np.fmax(highs.max(), most), most + reach)
    margin = 0.1 * max(high - low, 0.1)
    return max(low - margin, 0), high + margin


def draw_bars(
    ax: Axes,
    places: pd.Series,
    lows: pd.Series,
    highs: pd.Series,
    colors: Sequence[str],
    *,
    upright: bool = True,
) -> Legend:
    """Draw intervals on axes whose limits are set. Returns what the legend must explain.

    A bar that reaches the edge ends in an arrowhead there.
    """
    least, most = ax.get_ylim() if upright else ax.get_xlim()
    known = lows.notna().to_numpy()
    if not known.any():
        return {}
    places, lows, highs, own = places[known], lows[known], highs[known], np.array(colors)[known]
    lines = ax.vlines if upright else ax.hlines
    lines(places, lows.clip(lower=least), highs.clip(upper=most), own.tolist(), linewidth=0.9)
    ends = ((lows < least, least, "v<"), (highs > most, most, "^>"))
    for is_cut, edge, markers in (end for end in ends if end[0].any()):
        points = places[is_cut], np.full(is_cut.sum(), edge)
        x, y = points if upright else reversed(points)
        marker = markers[0] if upright else markers[1]
        ax.scatter(x, y, 14, own[is_cut.to_numpy()].tolist(), marker=marker, clip_on=False)
    return _CUT_OFF if any(is_cut.any() for is_cut, _, _ in ends) else {}
