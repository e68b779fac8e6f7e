"""`rematlab report`: the page, and a short table of the answer."""

import ast
from pathlib import Path

import pandas as pd

from rematlab.cli.terminal import print_table
from rematlab.report.page import FORMATS, write_report
from rematlab.results import files
from rematlab.results.answer import answers
from rematlab.results.collect import write_tables
from rematlab.results.runs import Tables, merged, read_run
from rematlab.spec.errors import InputError, located, quote, unknown
from rematlab.spec.units import format_bytes

MAX_PRINTED = 12


def select(summary: pd.DataFrame, where: str) -> pd.DataFrame:
    """The rows for which a comparison of columns holds. Calls and attributes are refused."""
    remedy = "Compare columns, as in \"model == 'vit_t' and devices > 1\""
    try:
        for node in ast.walk(ast.parse(where.strip(), mode="eval")):
            if isinstance(node, ast.Call | ast.Attribute | ast.Subscript):
                raise InputError(f"{quote(where)} is more than a comparison. {remedy}")
            if isinstance(node, ast.Name) and node.id not in summary:
                raise InputError(f"{quote(node.id)} is not a column; text needs quotes. {remedy}")
        chosen = summary.eval(where.strip(), engine="python")
    except InputError:
        raise
    except (SyntaxError, TypeError, ValueError, NotImplementedError) as error:
        raise InputError(f"{quote(where)}: {error}. {remedy}") from None
    if not pd.api.types.is_bool_dtype(chosen):
        raise InputError(f"{quote(where)} is not true or false for each cell. {remedy}")
    if not chosen.any():
        raise InputError(f"{quote(where)} matches none of the {len(summary)} cells. Loosen it")
    return summary[chosen]


def _tables(folders: list[Path], output: Path | None) -> Tables:
    if len(folders) > 1 and output is None:
        raise InputError("-o: missing. Name a folder for the merged report")
    if output is None or (len(folders) == 1 and output.resolve() == folders[0].resolve()):
        return read_run(folders[0])
    if (output / files.STATE).exists() or output.resolve() in map(Path.resolve, folders):
        raise InputError(f"-o: {output} holds a run of its own. Name another folder")
    tables = merged(folders) if len(folders) > 1 else read_run(folders[0])
    write_tables(tables, output)
    return tables


def report_folders(
    folders: list[Path], output: Path | None, where: str | None, image_format: str
) -> None:
    """Write the report, and print the answer and the report's path."""
    if image_format.lower() not in FORMATS:
        raise InputError(f"--format: {unknown('format', image_format, FORMATS)}")
    tables, folder = _tables(folders, output), output or folders[0]
    summary = tables["summary"].to_pandas()
    if summary.empty:
        raise InputError(f"{folder}: the summary has no cells. Run a grid first")
    if where:
        with located("--where"):
            summary = select(summary, where)
    timeline = tables["timeline"].to_pandas() if "timeline" in tables else None
    path = write_report(summary, folder, image_format.lower(), timeline)
    advice = answers(summary)
    rows = []
    for answer in advice[:MAX_PRINTED]:
        lines = [(format_bytes(r.row["peak_bytes"]), r.row["policy"], r.cost) for r in answer.rungs]
        lines.append(("", "", answer.verdict))
        rows += [("" if index else answer.title, *line) for index, line in enumerate(lines)]
    print()
    print_table(("scenario", "from memory", "use", "a step costs"), rows)
    if len(advice) > MAX_PRINTED:
        print(f"... and {len(advice) - MAX_PRINTED} more scenarios.")
    counts = ", ".join(f"{n} {status}" for status, n in summary["status"].value_counts().items())
    kinds = ", ".join(summary["device_kind"].dropna().unique()) or "no device"
    print(f"\nCells: {counts}; on {kinds}; {summary['warnings'].notna().sum()} with warnings.")
    if unfinished := summary["missing"].notna().sum():
        print(f"The run is unfinished: {unfinished} cells have jobs to come.")
    print(f"Report: {path.absolute()}")
