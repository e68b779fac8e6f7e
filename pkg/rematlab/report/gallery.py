"""Which figures a report has."""

import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from rematlab.report import fits, growth, memory, modules, overhead, pareto, sizing
from rematlab.report.convergence import plot_convergence
from rematlab.report.rows import Groups, is_split, records_of, sized
from rematlab.results import files, schema
from rematlab.results.peak import are_estimates, peak_source
from rematlab.results.scenarios import scenario_places, scenarios
from rematlab.results.sizing import sizings
from rematlab.results.store import read_table, with_columns

PANELS_PER_FIGURE = 12
MAX_PAGES = 2


class Drawing(NamedTuple):
    """A figure to be drawn, by any process. `more` ones continue the last, and start folded."""

    name: str
    title: str
    caption: str
    draw: Callable[[], Figure]
    more: bool = False


def _first(summary: pd.DataFrame, count: int) -> tuple[Groups, str]:
    """So many scenarios, and a sentence about the rest."""
    groups, total = list(itertools.islice(scenarios(summary), count)), len(scenario_places(summary))
    rest = (
        f" Drawn: the first {count} of {total} scenarios; `rematlab report --where` picks others."
    )
    return groups, rest * (count < total)


def _pages(
    name: str, title: str, caption: str, draw: Callable[[Groups], Figure], groups: Groups, size: int
) -> Iterator[Drawing]:
    for page, start in enumerate(range(0, len(groups), size)):
        these = functools.partial(draw, groups[start : start + size])
        if page:
            heading = f"{title}: scenarios {start + 1} to {min(start + size, len(groups))}"
            yield Drawing(f"{name}_{page + 1}", heading, "", these, more=True)
        else:
            yield Drawing(name, title, caption, these)


def _by_scenario(
    summary: pd.DataFrame, timeline: pd.DataFrame | None, residuals: pd.DataFrame | None
) -> Iterator[Drawing]:
    def paged(
        name: str, title: str, caption: str, draw: Callable[..., Figure], **more: pd.DataFrame
    ) -> Iterator[Drawing]:
        draw = functools.partial(draw, summary=summary, **more)
        size = fits.ROWS if name == "fits" else PANELS_PER_FIGURE
        return _pages(name, title, caption + rest, draw, groups, size)

    groups, rest = _first(summary, MAX_PAGES * fits.ROWS)
    source = peak_source(summary)
    caption = f"Peak memory per device, {source}, against each scenario's limit."
    yield from paged("fits", "What fits", caption, fits.fits_map)
    groups, rest = pareto.frontier_groups(summary)[: MAX_PAGES * PANELS_PER_FIGURE], ""
    caption = "The planner's plan at each budget, over the named policies. Bars are 95% intervals."
    yield from paged("frontier", "The planner's frontier", caption, pareto.frontier_panels)
    groups, rest = _first(sized(summary), MAX_PAGES * PANELS_PER_FIGURE)
    caption = (
        "Lower and further left is better. Bars are 95% intervals. The front joins point "
        "values, so a step in it may be within the noise. Without an interval, FLOPs are drawn."
    )
    if source == "estimated":
        caption = "Lower and further left is better. Both axes are estimates, not measurements."
    yield from paged("pareto", "Memory against step time", caption, pareto.pareto_panels)
    caption = (
        f"The total is {source}. Parameters, optimizer and gradients are counted, and the last "
        "part is what remains."
    )
    if any(map(is_split, records_of(sized(summary)))):
        caption += " That includes the gradients of a step of your own that is split."
    yield from paged("memory_parts", "Where the memory goes", caption, memory.parts_panels)
    cells = [cell for _, rows in groups for cell in rows["cell"]]
    if timeline is not None and len(curves := timeline[timeline["cell"].isin(cells)]):
        caption = (
            "The tensors alive along the compiled program, with each loop's body shown once. The "
            "axis is order, not time. Padding and fragmentation are left out."
        )
        title = "Memory over a step"
        yield from paged("timeline", title, caption, fits.timeline_panels, timeline=curves)
    if residuals is not None and len(saved := modules.with_modules(residuals, cells)):
        groups = [
            (title, rows[[not is_split(row) for row in records_of(rows)]])
            for title, rows in groups
            if rows["cell"].isin(saved["cell"]).any()
        ]
        caption = (
            "What each policy holds when the forward pass ends, counted, by the module or function "
            "that made it. The compiler may store less. Numbered modules count as one. Steps "
            "under splits or microbatches are left out."
        )
        yield from paged("modules", "Memory by module", caption, modules.module_panels, saved=saved)


def _of_whole_runs(summary: pd.DataFrame) -> Iterator[Drawing]:
    models = sizings(records_of(summary))[:PANELS_PER_FIGURE]
    if not models:
        return
    caption = (
        "Lower and further left is better. Numbers are devices. Both axes follow from the step "
        "time, so its range is a line along the diagonal; the picks show theirs."
    )
    yield Drawing("cost", "Cost against days", caption, functools.partial(sizing.plot_cost, models))
    if estimated := [one for one in models if any(row["estimated_matmul_s"] for row in one.rows)]:
        caption = "Estimated. Transfers count where compute does not hide them."
        draw = functools.partial(sizing.plot_time_parts, estimated)
        yield Drawing("time_parts", "Where a step's time goes", caption, draw)


def drawings(
    summary: pd.DataFrame,
    timeline: pd.DataFrame | None,
    folder: Path,
    residuals: pd.DataFrame | None = None,
) -> Iterator[Drawing]:
    """Every figure that these results have the values for."""
    yield from (of_whole_runs := list(_of_whole_runs(summary)))
    if of_whole_runs and summary["policy"].nunique() == 1:
        # The other figures compare policies.
        return
    yield from _by_scenario(summary, timeline, residuals)
    rows = sized(summary)
    if len(rows):
        caption = "FLOPs are those of matmuls. Time is shown where the policy none was timed too."
        draw = functools.partial(overhead.plot_overhead, summary)
        yield Drawing("overhead", "Cost of recomputing", caption, draw)
    for axis in growth.growth_axes(summary):
        title = f"Growth with {'model size' if axis == 'params' else axis}"
        bars = "" if are_estimates(rows).all() else " Bars are 95% intervals."
        caption = f"Memory is {peak_source(rows)}.{bars} Titles give the other settings."
        if axis in ("params", "layers"):
            caption += " Lines join models that differ in depth alone."
        if axis not in ("params", "layers") and summary["model"].nunique() > growth.MAX_MODELS:
            caption += f" Drawn: the first {growth.MAX_MODELS} models."
        draw = functools.partial(growth.plot_growth, summary, axis)
        yield Drawing(f"growth_{axis}", title, caption, draw)
    if rows["measured_peak_bytes"].gt(0).any():
        caption = "Points in the grey band agree within 10%."
        draw = functools.partial(memory.plot_predicted_memory, summary)
        yield Drawing("predicted_memory", "Is the compiler right?", caption, draw)
    if (path := folder / files.CONVERGENCE).exists():
        caption = (
            "One model, trained once under each plan. No plan changes the curve against steps."
        )
        curves = with_columns(read_table(path), schema.CONVERGENCE).to_pandas()
        draw = functools.partial(plot_convergence, curves)
        yield Drawing("convergence", "Training", caption, draw)
