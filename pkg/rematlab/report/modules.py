"""The figure of which of the user's modules hold the saved tensors."""

import functools

import pandas as pd
from matplotlib.axes import Axes

from rematlab.analysis.modules import module_groups
from rematlab.report.canvas import Legend, byte_unit
from rematlab.report.facets import Chart
from rematlab.report.marks import draw_points, policy_styles
from rematlab.report.rows import is_split, records_of, sized
from rematlab.report.scenario_grid import by_scenario, list_on_y_axis, longest

MAX_MODULES = 7
_NAME_LENGTH = 30
_TOTAL = "all modules"


def _draw(
    saved: pd.DataFrame, styles: Legend, ax: Axes, rows: pd.DataFrame, peers: pd.DataFrame
) -> Legend:
    # Each model has modules of its own.
    peers = peers[peers["model"].isin(rows["model"])]
    saved = saved[saved["cell"].isin(peers["cell"])]
    groups = module_groups(saved.groupby("module")["bytes"].sum().to_dict(), MAX_MODULES)
    sizes = saved.assign(module=saved["module"].map(groups))
    sizes = sizes.pivot_table("bytes", "cell", "module", "sum")
    sizes = sizes.reindex(peers["cell"].unique(), columns=list(dict.fromkeys(groups.values())))
    sizes = sizes.fillna(0)
    sizes.insert(0, _TOTAL, sizes.sum(axis=1), allow_duplicates=True)
    unit, scale = byte_unit(most := max(sizes.max().max(), 1))
    # The policies stand side by side in each module's line.
    policies = list(peers["policy"].unique())
    shifts = 0.6 * ((rows["policy"].map(policies.index) + 0.5) / len(policies) - 0.5)
    points = pd.concat(
        [
            rows.assign(x=rows["cell"].map(sizes.iloc[:, place]) / scale, y=place + shifts)
            for place in range(sizes.shape[1])
        ],
        ignore_index=True,
    )
    colors = [styles[policy]["color"] for policy in points["policy"]]
    ax.hlines(points["y"], 0, points["x"], colors, linewidth=0.8)
    list_on_y_axis(ax, list(sizes.columns), _NAME_LENGTH)
    where = " on all devices" if saved["part"].eq("all devices").any() else ""
    ax.set(xlim=(-0.04 * most / scale, 1.06 * most / scale))
    ax.set_xlabel(f"saved{where}, counted ({unit})")
    return draw_points(ax, points, points["x"], points["y"], styles)


def modules_chart(summary: pd.DataFrame, residuals: pd.DataFrame) -> Chart:
    """For each scenario, the bytes that each policy saves on the device, by module."""
    rows, styles = sized(summary), policy_styles(summary["policy"])
    saved = residuals.reindex(columns=["cell", "part", "module", "bytes", "memory"])
    saved = saved[saved["cell"].isin(rows["cell"]) & saved["memory"].eq("device")]
    if (saved := saved.dropna(subset="module")).empty:
        return Chart([])
    rows = rows[rows["model"].isin(rows.loc[rows["cell"].isin(saved["cell"]), "model"])]
    rows = rows[[not is_split(row) for row in records_of(rows)]]
    names = [_TOTAL, *saved["module"].unique()]
    lines = (min(len(names), MAX_MODULES + 2)) * min(max(0.5 * len(styles), 1.2), 3)
    panels = by_scenario(rows, functools.partial(_draw, saved, styles), lines)
    return Chart(panels, list(styles), longest(names, _NAME_LENGTH))
