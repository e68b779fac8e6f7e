"""`rematlab verify`: a fixed suite of checks on the accelerator that is here."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from rematlab.cli.flags import option
from rematlab.verify.suite import DEFAULT_LIMIT_S, TOPICS


def verify(
    output: Annotated[Path, typer.Option("--output", "-o", help="A folder for tables and log.")],
    only: Annotated[
        list[str] | None, option(f"{', '.join(TOPICS)}. May be repeated; by default, all.")
    ] = None,
    time_limit: Annotated[
        int, option("For the whole suite; one item may take a quarter of it.", "SECONDS")
    ] = DEFAULT_LIMIT_S,
) -> None:
    """Hold our results and predictions against the accelerator here. Exits 1 if an item fails."""
    from rematlab.display import as_text
    from rematlab.verify.session import run_suite
    from rematlab.verify.text import summary_blocks

    findings = run_suite(output, only or [], time_limit, lambda line: print(line, file=sys.stderr))
    print(as_text(summary_blocks(findings, output)))
    raise typer.Exit(1 if findings.failures else 0)
