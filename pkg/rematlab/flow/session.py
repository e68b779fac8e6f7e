"""What happens when the Snakefile is read: validate the config, and claim the results folder."""

import logging
import os
import sys
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rematlab.flow.grid import Grid
from rematlab.measure import host
from rematlab.results import files
from rematlab.spec.config import Config, Source, load_config, load_options
from rematlab.spec.errors import InputError, quote

_READ_ONLY = ("dryrun", "lint", "report", "dag", "rulegraph", "summary", "list_rules", "unlock")
# Held until the process ends, however it ends.
_LOCKS: dict[Path, FileLock] = {}


def _sources(workflow: Any) -> list[Source]:
    """The config's layers, read again: Snakemake drops duplicate keys, and guesses types."""
    given = [Path(path) for path in workflow.overwrite_configfiles]
    named = [Path(path) for path in workflow.configfiles[len(given) :]]
    if workflow.config_settings.replace_workflow_config and given:
        named = []
    typed = {key.lower(): value for key, value in workflow.config_settings.config.items()}
    return [*map(Source.file, named + given), *([Source("--config", typed)] if typed else [])]


def claim(output: Path) -> None:
    """Refuse to run if another run is using this results folder."""
    path = (output / files.STATE / "lock").absolute()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _LOCKS.setdefault(path, FileLock(path)).acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"{output}: another run is using it. Wait, or name another output"
        ) from None
    except OSError as error:
        raise InputError(f"{output}: cannot write there: {error.strerror}. Name another") from None


def _is_news(record: logging.LogRecord) -> bool:
    """Drops the lines about each job that say less than the job's own line and the step count."""
    return not str(record.msg).startswith(("Select jobs", "Execute ", "Finished jobid", "Touching"))


def _open(workflow: Any) -> Grid:
    sources = _sources(workflow)
    command = _command_line()
    only_figures = command.get("targets") == ["figures"]
    config = Config((), load_options(sources, ["output"])) if only_figures else load_config(sources)
    if set("{}") & set(config.options.output):
        raise InputError(
            f"output: {quote(config.options.output)} has a brace, which Snakemake reads as a "
            "wildcard. Use another name, or `rematlab run -o`"
        )
    grid = Grid(config)
    if not command.get("verbose"):
        logging.getLogger("snakemake.logging").addFilter(_is_news)
    if workflow.is_main_process and not any(map(command.get, _READ_ONLY)):
        claim(grid.output)
        grid.reopen_interrupted()
        files.write_text(Path(grid.manifest), grid.manifest_text)
        if host.has_nvidia_gpu() and "jax-cuda" not in host.versions():
            print("Warning: JAX cannot use this host's GPU. Install jax[cuda13].", file=sys.stderr)
    return grid


def _command_line() -> dict[str, Any]:
    """Snakemake's arguments, which it does not show to a Snakefile."""
    cli = sys.modules.get("snakemake.cli")
    return vars(cli.get_argument_parser().parse_known_args()[0]) if cli else {}


def open_grid(workflow: Any) -> Grid:
    """The grid that Snakemake was asked for. Bad input ends the process with one message."""
    try:
        return _open(workflow)
    except InputError as error:
        print(error, file=sys.stderr, flush=True)
        # Snakemake would wrap any exception in a traceback, and exit with 1.
        os._exit(2)
