"""The figure of loss curves under several plans."""

import functools

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rematlab.report.canvas import Legend
from rematlab.report.facets import Chart, Panel
from rematlab.report.marks import policy_styles

POINTS = 150
MARKERS_PER_CURVE = 6
_AXES = {"step": "step", "seconds": "training time, measured (s)"}


def _draw(losses: pd.DataFrame, column: str, ax: Axes) -> Legend:
    styles = policy_styles(losses["policy"])
    for place, (policy, rows) in enumerate(losses.groupby("policy", sort=False)):
        bins = (rows["step"] - 1) // -(-len(rows) // POINTS)
        means = rows.groupby(bins)[[column, "value"]].mean()
        gap = max(len(means) // MARKERS_PER_CURVE, 1)
        # Curves that coincide hide each other, so their markers take turns.
        marks = (place * gap // len(styles), gap)
        ax.plot(means[column], means["value"], markevery=marks, **styles[str(policy)])
    ax.set(xlabel=_AXES[column], ylabel="training loss")
    return styles


def convergence_chart(curves: pd.DataFrame) -> Chart:
    """The panels of `plot_convergence`."""
    losses = curves[curves["metric"].eq("train/loss")]
    return Chart([[Panel(functools.partial(_draw, losses, column)) for column in _AXES]])


def plot_convergence(curves: pd.DataFrame) -> Figure:
    """Training loss against steps and against time, from convergence.parquet."""
    return convergence_chart(curves).whole()
