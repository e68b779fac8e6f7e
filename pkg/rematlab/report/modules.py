"""The figure of which of the user's modules hold the saved tensors."""

from collections.abc import Sequence

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.transforms import offset_copy

from rematlab.analysis.modules import OTHERS, module_groups
from rematlab.report.canvas import PALETTE, byte_unit, panels, short
from rematlab.report.memory import MAX_BARS
from rematlab.report.rows import Groups

MAX_MODULES = 7


def with_modules(residuals: pd.DataFrame, cells: Sequence[str]) -> pd.DataFrame:
    """Those of these cells' saved tensors that are on the device, and know their module."""
    rows = residuals.reindex(columns=["cell", "part", "module", "bytes", "memory"])
    return rows[rows["cell"].isin(cells) & rows["module"].notna() & rows["memory"].eq("device")]


def module_panels(groups: Groups, summary: pd.DataFrame, saved: pd.DataFrame) -> Figure:
    """For each scenario, each policy's saved bytes by module. `saved` is from `with_modules`."""
    bars = min(max((len(rows) for _, rows in groups), default=1), MAX_BARS)
    with panels([title for title, _ in groups], 2.4 + 0.24 * bars) as (figure, axes):
        for ax, (_, every) in zip(axes, groups, strict=True):
            rows = every.nsmallest(MAX_BARS, "peak_bytes")
            own = saved[saved["cell"].isin(rows["cell"])]
            names = module_groups(own.groupby("module")["bytes"].sum().to_dict(), MAX_MODULES)
            sizes = own.assign(module=own["module"].map(names)).pivot_table(
                "bytes", "cell", "module", "sum"
            )
            sizes = sizes.reindex(rows["cell"]).fillna(0)
            unit, scale = byte_unit(sizes.sum(axis=1).max())
            left, places = 0 * sizes.sum(axis=1), range(len(rows))
            handles = {}
            for name, color in zip(dict.fromkeys(names.values()), PALETTE, strict=False):
                fill = "0.75" if name == OTHERS else color
                widths = sizes[name] / scale
                handles[name] = ax.barh(places, widths, left=left, color=fill, linewidth=0)
                left = left + widths
            for place, total in zip(places, left, strict=True):
                text = f" {total:,.{0 if total >= 100 else 1}f}"
                ax.text(total, place, text, va="center", size=8)
            ax.set_yticks(places, [short(name, 26) for name in rows["policy"]])
            ax.set(xlim=(0, 1.18 * max(left.max(), 1e-6)), ylim=(len(rows) - 0.4, -0.6))
            where = " on all devices" if own["part"].eq("all devices").any() else ""
            ax.set_xlabel(f"saved{where} ({unit})")
            ax.grid(False, axis="y")
            # Each model has modules of its own, so each panel has a legend.
            labels = [f" {short(name, 52)}" for name in handles]
            below = offset_copy(ax.transAxes, figure, y=-0.45)
            ax.legend(
                handles.values(),
                labels,
                loc="upper left",
                frameon=False,
                bbox_to_anchor=(0, 0),
                bbox_transform=below,
            )
    return figure
