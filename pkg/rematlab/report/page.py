"""Writes a results folder's figures and report.html."""

import base64
import functools
import warnings
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from rematlab.report.gallery import KINDS, Drawing, drawings
from rematlab.results import files, stats
from rematlab.results.answer import answers, describe, scenario_places, varying
from rematlab.results.parallel import mapped
from rematlab.results.schema import FITS, SCENARIO
from rematlab.spec.units import format_bytes, format_seconds

FORMATS = ("png", "svg", "pdf")
DPI = 120


def _save(folder: Path, suffixes: set[str], drawing: Drawing) -> None:
    figure = drawing.draw()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        # With a layout engine, saving would draw the figure twice.
        figure.set_dpi(DPI)
        if engine := figure.get_layout_engine():
            engine.execute(figure)
        figure.set_layout_engine(None)
        for suffix in suffixes:
            with files.replacing(folder / f"{drawing.name}.{suffix}") as scratch:
                figure.savefig(scratch, format=suffix, dpi=DPI)


def _write_figures(wanted: list[Drawing], folder: Path, image_format: str, cells: int) -> list[Any]:
    """Returns each drawing with its PNG, as text."""
    folder.mkdir(exist_ok=True)
    suffixes = {"png", image_format}
    mapped(functools.partial(_save, folder, suffixes), wanted, cells)
    written = {f"{drawing.name}.{suffix}" for drawing in wanted for suffix in suffixes}
    # A figure of ours that was not drawn again would show other data than the report.
    for path in folder.iterdir():
        if path.name.startswith(KINDS) and path.suffix[1:] in FORMATS and path.name not in written:
            path.unlink()
    images = ((folder / f"{drawing.name}.png").read_bytes() for drawing in wanted)
    return [(one, base64.b64encode(png).decode()) for one, png in zip(wanted, images, strict=True)]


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
        scenario=pd.Series({i: title for title, own in scenario_places(summary) for i in own}),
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
    wanted = list(drawings(summary, timeline, folder))
    pictures = _write_figures(wanted, folder / "figures", image_format, len(summary))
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
