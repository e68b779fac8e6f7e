"""Writes a results folder's figures and report.html."""

import base64
import functools
import io
import itertools
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
from matplotlib.figure import Figure

from rematlab.report import figures, fits, growth
from rematlab.report.convergence import plot_convergence
from rematlab.results import files, stats
from rematlab.results.answer import answers, describe, scenarios, varying
from rematlab.results.schema import FITS, SCENARIO
from rematlab.results.store import read_table
from rematlab.spec.units import format_bytes, format_seconds

FORMATS = ("png", "svg", "pdf")
PANELS_PER_FIGURE = 12
MAX_PAGES = 2
_KINDS = (
    "pareto",
    "memory_parts",
    "overhead",
    "growth",
    "predicted_memory",
    "fits",
    "timeline",
    "frontier",
    "convergence",
)


@dataclass(frozen=True)
class Picture:
    """A figure in the page. `more` ones continue the one before, and start folded."""

    title: str
    caption: str
    more: bool
    png: str


def _drawings(
    summary: pd.DataFrame, timeline: pd.DataFrame | None
) -> Iterator[tuple[str, str, str, bool, Figure]]:
    """File name, title, caption, whether it continues the last one, and the figure."""
    groups = list(scenarios(figures.sized(summary)))
    shown = min(len(groups), PANELS_PER_FIGURE * MAX_PAGES)
    rest = (
        f" Drawn: the first {shown} of {len(groups)} scenarios; "
        "`rematlab report --where` picks others."
    )
    paged: list[Any] = [
        (
            "pareto",
            "Memory against step time",
            "Lower and further left is better. Bars are 95% intervals. The front joins point "
            "values, so a step in it may be within the noise.",
            figures.pareto_panels,
        ),
        (
            "memory_parts",
            "Where the memory goes",
            "The total is the compiler's. The first three parts are counted, and the last is what "
            "remains.",
            figures.parts_panels,
        ),
    ]
    if timeline is not None and timeline["cell"].isin(summary["cell"]).any():
        caption = (
            "The tensors alive along the compiled program, with each loop's body shown once. The "
            "axis is order, not time. Padding and fragmentation are left out."
        )
        draw = functools.partial(fits.timeline_panels, timeline=timeline)
        paged.append(("timeline", "Memory over a step", caption, draw))
    every = list(scenarios(summary))
    for page, start in enumerate(range(0, min(len(every), MAX_PAGES * fits.ROWS), fits.ROWS)):
        caption = "Peak memory per device, from the compiler, against each scenario's limit."
        title = f"What fits: scenarios from {start + 1}" if page else "What fits"
        figure = fits.fits_map(every[start : start + fits.ROWS], summary)
        yield f"fits_{page + 1}" if page else "fits", title, caption, bool(page), figure
    if curves := figures.frontier_groups(summary)[:PANELS_PER_FIGURE]:
        caption = "The plan that the planner chose at each budget, beside the named policies."
        yield (
            "frontier",
            "The planner's frontier",
            caption,
            False,
            figures.frontier_panels(curves, summary),
        )
    for name, title, caption, draw in paged:
        for page, start in enumerate(range(0, shown, PANELS_PER_FIGURE)):
            these = groups[start : start + PANELS_PER_FIGURE]
            if page:
                heading = f"{title}: scenarios {start + 1} to {start + len(these)}"
                yield f"{name}_{page + 1}", heading, "", True, draw(these, summary)
            else:
                text = caption + (rest if shown < len(groups) else "")
                yield name, title, text, False, draw(these, summary)
    if groups:
        caption = "FLOPs are those of matmuls. Time is shown where the policy none was timed too."
        yield "overhead", "Cost of recomputing", caption, False, figures.plot_overhead(summary)
    for axis in growth.growth_axes(summary):
        title = f"Growth with {'model size' if axis == 'params' else axis}"
        caption = "Memory is the compiler's; time is measured unless marked. Titles give the rest."
        if axis not in ("params", "layers") and summary["model"].nunique() > growth.MAX_MODELS:
            caption += f" Drawn: the first {growth.MAX_MODELS} models."
        yield f"growth_{axis}", title, caption, False, growth.plot_growth(summary, axis)
    if figures.sized(summary)["measured_peak_bytes"].gt(0).any():
        caption = "Points in the grey band agree within 10%."
        figure = figures.plot_predicted_memory(summary)
        yield "predicted_memory", "Is the compiler right?", caption, False, figure


def _loss_curves(folder: Path) -> Iterator[tuple[str, str, str, bool, Figure]]:
    if (path := folder / files.CONVERGENCE).exists():
        caption = "One model, trained under each plan. No plan changes the curve against steps."
        yield (
            "convergence",
            "Training",
            caption,
            False,
            plot_convergence(read_table(path).to_pandas()),
        )


def _write_figures(drawings: Iterable[Any], folder: Path, image_format: str) -> list[Picture]:
    folder.mkdir(exist_ok=True)
    pictures, written = [], set()
    for name, title, caption, more, figure in drawings:
        for suffix in dict.fromkeys(("png", image_format)):
            data = io.BytesIO()
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Glyph .* missing")
                figure.savefig(data, format=suffix, dpi=120)
            with files.replacing(folder / f"{name}.{suffix}") as scratch:
                scratch.write_bytes(data.getvalue())
            written.add(f"{name}.{suffix}")
            if suffix == "png":
                png = base64.b64encode(data.getvalue()).decode()
                pictures.append(Picture(title, caption, more, png))
    # A figure of ours that was not drawn again would show other data than the report.
    for path in folder.iterdir():
        if path.name.startswith(_KINDS) and path.suffix[1:] in FORMATS and path.name not in written:
            path.unlink()
    return pictures


def _caveats(summary: pd.DataFrame) -> list[str]:
    caveats = []
    if unfinished := summary["missing"].notna().sum():
        caveats.append(
            f"This run is unfinished: {unfinished} cells have jobs to come, listed below."
        )
    if wrong := summary["status"].eq("wrong").sum():
        caveats.append(f"Wrong gradients in {wrong} of the cells. They are left out of the advice.")
    if summary["platform"].eq("cpu").any():
        caveats.append(
            "These numbers are a CPU's. A GPU or TPU lays out memory differently, and may rank the "
            "policies differently."
        )
    if summary["device_kind"].eq("cpu (virtual)").any():
        caveats.append("Several devices means virtual ones, which share the same cores.")
    if summary["estimated_step_s"].notna().any():
        caveats.append(
            "Cells with a target were compiled for hardware that was not present. Their times are "
            f"estimates, and plans within {stats.ESTIMATE_ERROR:.0%} of each other are a tie."
        )
    caveats += [f"Compiled with {what}." for what in summary["substituted"].dropna().unique()]
    return caveats


def _context(summary: pd.DataFrame) -> dict[str, Any]:
    axes = varying(summary)
    fixed = [
        n for n in SCENARIO[2:-1] if n not in axes and summary[n].replace("", None).nunique() == 1
    ]
    rows = summary.assign(
        scenario=pd.concat(pd.Series(title, group.index) for title, group in scenarios(summary)),
        extra_flops=summary["executed_flops"] / summary["model_flops"] - 1,
    )
    records = rows.astype(object).where(rows.notna(), None).to_dict("records")
    hardware = summary.astype(object)[
        ["device_kind", "host", "cpu", "cores", "versions", "flags"]
    ].dropna(subset="device_kind")
    return {
        "answers": answers(summary),
        "caveats": _caveats(summary),
        "settings": [describe(name, summary[name].dropna().iloc[0]) for name in fixed],
        "rows": records,
        "failed": [row for row in records if row["status"] not in FITS or row["missing"]],
        "statuses": summary["status"].value_counts().to_dict(),
        "hardware": hardware.drop_duplicates().fillna("").to_dict("records"),
        "stats": stats,
        "has_estimates": summary["estimated_step_s"].notna().any(),
    }


def write_report(
    summary: pd.DataFrame,
    folder: Path,
    image_format: str = "png",
    timeline: pd.DataFrame | None = None,
) -> Path:
    """Draw the figures into `folder/figures`, and write `folder/report.html`."""
    summary = summary.reset_index(drop=True)
    drawings = itertools.chain(_drawings(summary, timeline), _loss_curves(folder))
    pictures = _write_figures(drawings, folder / "figures", image_format)
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"bytes": format_bytes, "seconds": format_seconds}
    page = environment.get_template("page.html").render(pictures=pictures, **_context(summary))
    files.write_text(folder / "report.html", page)
    return folder / "report.html"
