"""The figure of loss curves under several plans."""

from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from rematlab.report.canvas import add_legend, panels, policy_styles

POINTS = 150
MARKERS_PER_CURVE = 6


def plot_convergence(curves: pd.DataFrame) -> Figure:
    """Training loss against steps and against time, from convergence.parquet."""
    losses = curves[curves["metric"].eq("train/loss")]
    styles = policy_styles(losses["policy"])
    with panels(["Against steps", "Against time"]) as (figure, axes):
        for place, (policy, rows) in enumerate(losses.groupby("policy", sort=False)):
            bins = (rows["step"] - 1) // -(-len(rows) // POINTS)
            means = rows.groupby(bins)[["step", "seconds", "value"]].mean()
            gap = max(len(means) // MARKERS_PER_CURVE, 1)
            # Curves that coincide hide each other, so their markers take turns.
            marks: dict[str, Any] = {
                "markevery": (place * gap // len(styles), gap),
                "markersize": 5,
            }
            for ax, column in zip(axes, ("step", "seconds"), strict=True):
                ax.plot(means[column], means["value"], linewidth=1, **marks, **styles[policy])
        axes[0].set(xlabel="step", ylabel="training loss")
        axes[1].set(xlabel="training time, measured (s)", ylabel="training loss")
        add_legend(figure, styles)
    return figure
