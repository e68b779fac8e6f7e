"""Writes a results folder's figures and report.html."""

import base64
import functools
import io
import warnings
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import pandas as pd

from rematlab.report.canvas import house_style
from rematlab.report.gallery import Drawing, drawings
from rematlab.report.rows import records_of
from rematlab.results import files, sizing, stats
from rematlab.results.answer import answers, extra_time, host_noise, step_time
from rematlab.results.cost import cost_text, duration_text, three_digits
from rematlab.results.ownership import Output, check_folder
from rematlab.results.parallel import mapped
from rematlab.results.peak import are_estimates
from rematlab.results.ranking import Row
from rematlab.results.scenarios import NO_NEWS, describe, scenario_places, varying
from rematlab.results.schema import FITS, SCENARIO
from rematlab.runtime.files import names_in
from rematlab.spec.cell import KERNELS
from rematlab.spec.target import LOCAL
from rematlab.spec.units import count_of, format_bytes, format_seconds

DPI = 120
_FILTERED = b'<meta name="rematlab-filter"'


class Selection(NamedTuple):
    """The comparison that chose a report's cells, of how many, and the folder of their tables."""

    where: str
    total: int
    source: Path


def _file(drawing: Drawing, suffix: str) -> str:
    return f"{files.FIGURES}/{drawing.name}.{suffix}"


def check_report(folder: Path, wanted: Iterable[Drawing], image_format: str) -> None:
    """Refuse if something of the user's is in the way of the page, or of these figures."""
    figures = [_file(one, suffix) for one in wanted for suffix in ("png", image_format)]
    check_folder(folder / files.FIGURES)
    Output(folder).check([files.PAGE, *figures])


def _draw(suffixes: set[str], width: float | None, drawing: Drawing) -> dict[str, bytes]:
    """The content of a figure's file in each format."""
    with house_style(width), warnings.catch_warnings():
        figure, images = drawing.draw(), {}
        warnings.filterwarnings("ignore", "Glyph .* missing")
        # With a layout engine, saving would draw the figure twice.
        figure.set_dpi(DPI)
        if engine := figure.get_layout_engine():
            engine.execute(figure)
        figure.set_layout_engine(None)
        for suffix in suffixes:
            figure.savefig(buffer := io.BytesIO(), format=suffix, dpi=DPI)
            images[suffix] = buffer.getvalue()
    return images


def _caveats(summary: pd.DataFrame) -> list[str]:
    caveats = []
    if unfinished := summary["missing"].notna().sum():
        caveats.append(
            f"This run is unfinished: {unfinished} cells have jobs to come, listed below."
        )
    if wrong := summary["status"].eq("wrong").sum():
        caveats.append(f"Wrong gradients in {wrong} of the cells. They are left out of the advice.")
    if host_noise(summary[["round_spread", "other_load"]].to_dict("records")):
        were_raced = "relative_time" in summary and summary["relative_time"].notna().any()
        caveats.append(
            "The host was noisy. Ratios are from steps taken in turns, which cancels most of that; "
            "the times themselves are less sure."
            if were_raced
            else "The host was noisy, so the times and their ratios are less sure."
        )
    if summary["platform"].eq("cpu").any():
        caveats.append(
            "These numbers are a CPU's. A GPU or TPU lays out memory differently, and may rank the "
            "policies differently."
        )
    if summary["device_kind"].eq("cpu (virtual)").any():
        caveats.append("Several devices means virtual ones, which share the same cores.")
    estimates, has_time = are_estimates(summary), summary["estimated_step_s"].notna()
    if estimates.any():
        caveats.append(
            f"Not compiled: the memory and time of {count_of(estimates.sum(), 'cell')} are "
            "estimates, not the compiler's. Confirm a close fit with compile: true."
        )
    if (has_time & ~estimates).any():
        caveats.append(
            "Compiled cells with a target are for hardware that was not present, so their times "
            "are estimates."
        )
    if has_time.any() and summary["policy"].nunique() > 1:
        caveats.append(f"Estimated times within {stats.ESTIMATE_ERROR:.0%} of each other tie.")
    for_absent = summary[(estimates | has_time) & summary["family"].eq("transformer")]
    caveats += [
        f"With kernels {name}, the figures are for {code.replace('`', '')}."
        for name, code in KERNELS.items()
        if for_absent["kernels"].eq(name).any()
    ]
    caveats += [f"Compiled with {what}." for what in summary["substituted"].dropna().unique()]
    return caveats


def _warnings(records: list[Row]) -> dict[tuple[str, str], list[str]]:
    """The policies that have a warning, by scenario and that warning."""
    policies = defaultdict(list)
    for row in sorted(records, key=lambda row: row["scenario"]):
        for warning in filter(None, (row["warnings"] or "").split(" | ")):
            policies[row["scenario"], warning].append(row["policy"])
    return policies


def _context(summary: pd.DataFrame) -> dict[str, Any]:
    axes = varying(summary)
    fixed = [
        n for n in SCENARIO[2:-1] if n not in axes and summary[n].replace("", None).nunique() == 1
    ]
    settings = (describe(name, summary[name].dropna().iloc[0]) for name in fixed)
    rows = summary.assign(
        scenario=pd.Series({i: title for title, own in scenario_places(summary) for i in own}),
        extra_flops=summary["executed_flops"] / summary["model_flops"] - 1,
    )
    records = records_of(rows)
    hardware = summary.astype(object)[
        ["device_kind", "host", "cpu", "cores", "versions", "flags"]
    ].dropna(subset="device_kind")
    return {
        "answers": answers(summary),
        "sizings": sizing.sizings(records),
        "has_one_policy": summary["policy"].nunique() == 1,
        "caveats": _caveats(summary),
        "settings": [words for words in settings if words not in NO_NEWS],
        "rows": records,
        "split": [row for row in records if row["splits"]],
        "warnings": _warnings(records),
        "failed": [row for row in records if row["status"] not in FITS or row["missing"]],
        "statuses": summary["status"].value_counts().to_dict(),
        "hardware": hardware.drop_duplicates().fillna("").to_dict("records"),
        "stats": stats,
        "has_estimates": summary["estimated_step_s"].notna().any(),
        "runs_steps": summary["target"].eq(LOCAL).any() or summary["step_s"].notna().any(),
        "has_estimated_memory": are_estimates(summary).any(),
        "only_estimates": are_estimates(summary).any() and summary["peak_bytes"].isna().all(),
    }


def is_filtered(page: Path) -> bool:
    """Whether this is a report of only some of a run's cells."""
    with page.open("rb") as file:
        return _FILTERED in file.read(1024)


def write_report(
    summary: pd.DataFrame,
    folder: Path,
    image_format: str = "png",
    timeline: pd.DataFrame | None = None,
    selection: Selection | None = None,
    width: float | None = None,
    residuals: pd.DataFrame | None = None,
) -> Path:
    """Draw the figures into `folder/figures`, `width` inches wide, and write `report.html`."""
    summary = summary.reset_index(drop=True)
    wanted = list(drawings(summary, timeline, selection.source if selection else folder, residuals))
    suffixes = {"png", image_format}
    check_report(folder, wanted, image_format)
    images = mapped(functools.partial(_draw, suffixes, width), wanted, len(summary))
    drawn = list(zip(wanted, images, strict=True))
    pictures = [(one, base64.b64encode(own["png"]).decode()) for one, own in drawn]
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"bytes": format_bytes, "seconds": format_seconds}
    environment.filters |= {"step_time": step_time, "extra_time": extra_time}
    environment.filters |= {"cost": cost_text, "duration": duration_text, "rounded": three_digits}
    environment.filters |= {"layout": sizing.layout_of, "plan": sizing.plan_of}
    environment.filters |= {"config": sizing.training_config, "device_hours": sizing.device_hours}
    template = environment.get_template("page.html")
    page = template.render(pictures=pictures, selection=selection, **_context(summary))
    figures = {_file(one, suffix): own[suffix] for one, own in drawn for suffix in own}
    # A figure of ours that was not drawn again would show other data than the report.
    present = [f"{files.FIGURES}/{name}" for name in names_in(folder / files.FIGURES)]
    (folder / files.FIGURES).mkdir(parents=True, exist_ok=True)
    Output(folder).write({**figures, files.PAGE: page}, remove=present)
    return folder / files.PAGE
