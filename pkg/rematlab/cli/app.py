"""The commands and their flags. Each imports its work only when it runs, to start quickly."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import rematlab
from rematlab.cli.flags import Json, Model, cell_from_flags, option, with_cell_flags
from rematlab.spec.catalog import POLICIES
from rematlab.spec.errors import InputError, Unsupported

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(asked: bool) -> None:
    if asked:
        print(rematlab.__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Choose what to keep and what to recompute when training in JAX."""


@app.command()
def run(
    config: Annotated[Path, typer.Argument(help="A YAML file that describes the grid.")],
    snakemake_args: Annotated[
        list[str] | None, typer.Argument(help="After --, arguments for Snakemake.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Results folder; overrides the config's.")
    ] = None,
) -> None:
    """Measure a grid and write its report."""
    from rematlab.cli.run import run_grid

    run_grid(config, output, snakemake_args or [])


@app.command()
def report(
    folder: Annotated[Path, typer.Argument(help="A results folder.")],
    where: Annotated[
        str | None, option("""Only some cells: "model == 'vit_t' and devices > 1".""", "EXPR")
    ] = None,
    image_format: Annotated[
        str, typer.Option("--format", help="png, svg or pdf; PNG files are always written.")
    ] = "png",
) -> None:
    """Make figures and report from a results folder. Measures nothing."""
    from rematlab.cli.report import report_folder

    report_folder(folder, where, image_format)


@app.command()
@with_cell_flags
def inspect(
    model: Model,
    policy: Annotated[
        str, option(f"{', '.join(POLICIES)}; a plan file; or a plan in braces.")
    ] = "full",
    jaxpr: Annotated[
        bool, typer.Option("--jaxpr", help="Also print the jaxpr, with and without recomputation.")
    ] = False,
    as_json: Json = False,
    **flags: str | None,
) -> None:
    """Show what a policy saves and recomputes, and where the memory goes. Only compiles."""
    from rematlab.cli.inspect import inspect_cell

    inspect_cell(cell_from_flags(model, policy, flags), jaxpr, as_json)


def main() -> None:
    """Bad input exits 2 with one message."""
    try:
        app(prog_name="rematlab")
    except (InputError, Unsupported) as error:
        print(error, file=sys.stderr)
        sys.exit(2)
    except OSError as error:
        if error.filename is None:
            raise
        print(f"{error.filename}: {error.strerror}. Check the path and its rights", file=sys.stderr)
        sys.exit(2)
