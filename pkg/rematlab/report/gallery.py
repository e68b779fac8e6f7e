"""Which figures a report has."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from rematlab.report import growth, memory, pareto, sizing
from rematlab.report.canvas import house_style
from rematlab.report.convergence import convergence_chart
from rematlab.report.facets import Chart
from rematlab.report.fits import fits_chart
from rematlab.report.modules import modules_chart
from rematlab.report.overhead import overhead_chart
from rematlab.report.rows import is_split, records_of, sized
from rematlab.report.scaling import scaling_chart
from rematlab.report.timeline import timeline_chart
from rematlab.results import files, schema
from rematlab.results.peak import peak_source
from rematlab.results.scaling import sweeps
from rematlab.results.scenarios import scenario_places
from rematlab.results.sizing import sizings
from rematlab.results.store import read_table, with_columns

# Of a large grid, a figure shows so many scenarios, or so many columns of several panels each.
MAX_SHOWN = 24
MAX_COLUMNS = 12
MAX_IN_MAP = 60
_OTHERS = "`rematlab report --where` picks others."


class Drawing(NamedTuple):
    """A figure to be drawn, by any process. `more` ones continue the last, and start folded."""

    name: str
    title: str
    caption: str
    draw: Callable[[], Figure]
    more: bool = False


class _Entry(NamedTuple):
    """A figure before it is split into pages."""

    name: str
    title: str
    caption: str
    chart: Chart


def _rest(total: int, noun: str, count: int = MAX_SHOWN) -> str:
    return f" Drawn: the first {count} of {total} {noun}; {_OTHERS}" if count < total else ""


def _first(summary: pd.DataFrame, count: int = MAX_SHOWN) -> tuple[pd.DataFrame, str]:
    """The rows of so many scenarios, and a sentence about the rest."""
    if summary.empty:
        return summary, ""
    places = [own for _, own in scenario_places(summary)]
    rows = summary.iloc[np.sort(np.concatenate(places[:count]))]
    return rows, _rest(len(places), "scenarios", count)


def _of_whole_runs(summary: pd.DataFrame) -> Iterator[_Entry]:
    if not (models := sizings(records_of(summary))):
        return
    shown, rest = models[:MAX_SHOWN], _rest(len(models), "trainings")
    caption = (
        "The ways that fit; lower and further left is better. A line joins one policy's device "
        "counts; each is named at its quickest policy. Both axes follow from the step time, so its "
        "range is a line along the diagonal; the picks show theirs."
    )
    yield _Entry("cost", "Cost against days", caption + rest, sizing.cost_chart(shown))
    caption = "Estimated, for the ways that fit. Transfers count where compute does not hide them."
    chart = sizing.time_parts_chart(shown)
    yield _Entry("time_parts", "Where a step's time goes", caption + rest, chart)


def _scaling(summary: pd.DataFrame) -> Iterator[_Entry]:
    found = sweeps(summary)
    shown, sentences = found[:MAX_COLUMNS], []
    if any(one.has_throughput for one in shown):
        sentences.append(
            "The ideal line starts from the fastest policy at the smallest count that fits, and "
            "parallel efficiency is throughput over that line. Strong scaling keeps the global "
            "batch, and weak scaling each device's."
        )
    if any(one.has_throughput and one.source == "measured" for one in shown):
        sentences.append("Bars are 95% intervals.")
    if not all(one.has_throughput for one in shown):
        sentences.append("Where there is no throughput to compare, memory per device is drawn.")
    caption = " ".join(sentences) + _rest(len(found), "sweeps", MAX_COLUMNS)
    yield _Entry("scaling", "Scaling", caption, scaling_chart(shown, list(summary["policy"])))


def _by_scenario(
    summary: pd.DataFrame, timeline: pd.DataFrame | None, residuals: pd.DataFrame | None
) -> Iterator[_Entry]:
    source, (rows, rest) = peak_source(summary), _first(summary, MAX_IN_MAP)
    caption = f"Peak memory per device, {source}, against each scenario's limit."
    yield _Entry("fits", "What fits", caption + rest, fits_chart(rows))
    rows, rest = _first(pareto.frontier_rows(summary))
    caption = "The planner's plan at each budget, over the named policies. Bars are 95% intervals."
    yield _Entry("frontier", "The planner's frontier", caption + rest, pareto.frontier_chart(rows))
    rows, rest = _first(sized(summary))
    caption = (
        "Lower and further left is better. The front joins the policies of the answer, for which "
        "a difference within the error is a tie. A panel's corner gives the time that is 1. "
    ) + (
        "Both axes are estimates, not measurements."
        if source == "estimated"
        else "Bars are 95% intervals. For a time without one, FLOPs are drawn."
    )
    yield _Entry("pareto", "Memory against step time", caption + rest, pareto.pareto_chart(rows))
    caption = (
        f"The total is {source}. Parameters, optimizer and gradients are counted, and the last "
        "part is what remains."
    )
    if any(map(is_split, records_of(rows))):
        caption += " That includes the gradients of a step of your own that is split."
    yield _Entry("memory_parts", "Where the memory goes", caption + rest, memory.parts_chart(rows))
    if timeline is not None:
        caption = (
            "The tensors alive along the compiled program, with each loop's body shown once. The "
            "axis is order, not time. Padding and fragmentation are left out."
        )
        chart = timeline_chart(rows, timeline)
        yield _Entry("timeline", "Memory over a step", caption + rest, chart)
    if residuals is not None:
        caption = (
            "What each policy holds when the forward pass ends, counted, by the module or function "
            "that made it. The compiler may store less. Numbered modules count as one. Steps "
            "under splits or microbatches are left out."
        )
        yield _Entry("modules", "Memory by module", caption + rest, modules_chart(rows, residuals))
    caption = (
        "FLOPs are those of matmuls. Time is shown where the policy none has one too, and a "
        "measured time has its 95% interval."
    )
    yield _Entry("overhead", "Cost of recomputing", caption + rest, overhead_chart(rows))


def _growth(summary: pd.DataFrame) -> Iterator[_Entry]:
    for axis in growth.growth_axes(summary):
        found = growth.growth_slices(summary, axis)
        times = [rows[["step_s", "estimated_step_s"]].notna().any() for _, rows in found]
        if axis == "devices" and not any(one.any() for one in times):
            # The figure of scaling shows the same.
            continue
        caption = "Memory is per device. A cell that does not fit has no time, and is on no line."
        if any(one["step_s"] for one in times):
            caption += " Bars are 95% intervals."
        if axis in growth.SIZES:
            caption += " Lines join models that differ in depth alone."
        title = f"Growth with {'model size' if axis == 'params' else axis}"
        chart = growth.growth_chart(found[:MAX_COLUMNS], axis)
        rest = _rest(len(found), "slices", MAX_COLUMNS)
        yield _Entry(f"growth_{axis}", title, caption + rest, chart)


def _entries(
    summary: pd.DataFrame,
    timeline: pd.DataFrame | None,
    folder: Path,
    residuals: pd.DataFrame | None,
) -> Iterator[_Entry]:
    yield from (of_whole_runs := list(_of_whole_runs(summary)))
    yield from _scaling(summary)
    if of_whole_runs and summary["policy"].nunique() == 1:
        # The other figures compare policies.
        return
    yield from _by_scenario(summary, timeline, residuals)
    yield from _growth(summary)
    caption, chart = "Points in the grey band agree within 10%.", memory.predicted_chart(summary)
    yield _Entry("predicted_memory", "Is the compiler right?", caption, chart)
    if (path := folder / files.CONVERGENCE).exists():
        caption = (
            "One model, trained once under each plan. No plan changes the curve against steps."
        )
        curves = with_columns(read_table(path), schema.CONVERGENCE).to_pandas()
        yield _Entry("convergence", "Training", caption, convergence_chart(curves))


def _pages(name: str, title: str, caption: str, chart: Chart) -> Iterator[Drawing]:
    pages = chart.pages()
    for number, page in enumerate(pages[: files.MAX_PAGES], 1):
        draw = functools.partial(chart.draw, page)
        if number == 1:
            yield Drawing(name, title, caption + _rest(len(pages), "parts", files.MAX_PAGES), draw)
        else:
            heading = f"{title}: part {number} of {len(pages)}"
            yield Drawing(f"{name}_{number}", heading, "", draw, more=True)


def drawings(
    summary: pd.DataFrame,
    timeline: pd.DataFrame | None,
    folder: Path,
    residuals: pd.DataFrame | None = None,
    width: float | None = None,
) -> list[Drawing]:
    """Every figure that these results have the values for, split into pages of this width."""
    with house_style(width):
        entries = _entries(summary, timeline, folder, residuals)
        return [drawing for entry in entries for drawing in _pages(*entry)]
