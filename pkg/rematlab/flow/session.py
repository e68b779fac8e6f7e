"""What happens when the Snakefile is read: validate the config, and claim the results folder."""

import logging
import os
import sys
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rematlab.flow.grid import Grid
from rematlab.flow.jobs import Jobs
from rematlab.flow.repair import prepare
from rematlab.measure import host
from rematlab.results import files
from rematlab.results.runs import read_manifest
from rematlab.spec.config import Config, Options, Source, load_config, load_options
from rematlab.spec.errors import InputError, quote

_READ_ONLY = ("dryrun", "lint", "report", "dag", "rulegraph", "summary", "list_rules", "unlock")
# Held until the process ends, however it ends.
_LOCKS: dict[Path, FileLock] = {}


def _sources(workflow: Any, config: dict[str, Any]) -> list[Source]:
    """The config's layers, read again: Snakemake drops duplicate keys, and guesses types."""
    if workflow.modifier.parent_modifier:
        return [Source("the module's config", {key.lower(): v for key, v in config.items()})]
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


def _for_job(sources: list[Source]) -> Grid:
    """In a cluster's job. Reading the config again would be slow, and it may have changed."""
    output = load_options(sources, ["output"]).output
    manifest = read_manifest(Path(output).expanduser())
    return Grid(Config((), Options.parse(manifest["options"])), manifest["tries"], manifest)


def _forced(workflow: Any, command: dict[str, Any]) -> tuple[str, ...]:
    """The first stage that --forceall or --forcerun names, and those after it."""
    for index, stage in enumerate(files.STAGES):
        rule = workflow.modifier.modify_rulename(stage)
        if command.get("forceall") or rule in (command.get("forcerun") or ()):
            return files.STAGES[index:]
    return ()


def _open(workflow: Any, own_config: dict[str, Any]) -> tuple[Grid, Jobs]:
    sources = _sources(workflow, own_config)
    if not workflow.is_main_process:
        grid = _for_job(sources)
        return grid, Jobs(grid)
    command = _command_line()
    only_figures = command.get("targets") == ["figures"]
    config = Config((), load_options(sources, ["output"])) if only_figures else load_config(sources)
    if set("{}") & set(config.options.output):
        raise InputError(
            f"output: {quote(config.options.output)} has a brace, which Snakemake reads as a "
            "wildcard. Use another name, or `rematlab run -o`"
        )
    if "convergence" in command.get("targets", ()) and not config.options.convergence:
        raise InputError("convergence: has no value. Name a training config")
    on_cluster = command.get("executor") not in (None, "local", "dryrun", "touch")
    grid = Grid(config, 1 + command.get("retries", 0) if on_cluster else None)
    grid.forced, jobs = _forced(workflow, command), Jobs(grid)
    if not command.get("verbose"):
        logging.getLogger("snakemake.logging").addFilter(_is_news)
    if not (only_figures or any(map(command.get, _READ_ONLY))):
        claim(grid.output)
        prepare(grid)
        jobs.start()
        needs_gpus = config.options.cluster_gpus if on_cluster else host.has_nvidia_gpu()
        if needs_gpus and "jax-cuda" not in host.versions():
            print("Warning: this JAX cannot use a GPU. Install jax[cuda13].", file=sys.stderr)
    return grid, jobs


def _command_line() -> dict[str, Any]:
    """Snakemake's arguments and those of its profiles, which it does not show to a Snakefile."""
    cli = sys.modules.get("snakemake.cli")
    return vars(cli.parse_args(sys.argv[1:])[1]) if cli else {}


def open_grid(workflow: Any, config: dict[str, Any]) -> tuple[Grid, Jobs]:
    """The grid that Snakemake was asked for. Bad input ends the process with one message."""
    try:
        return _open(workflow, config)
    except InputError as error:
        print(error, file=sys.stderr, flush=True)
        # Snakemake would wrap any exception in a traceback, and exit with 1.
        os._exit(2)
