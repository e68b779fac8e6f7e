"""Joins Snakemake: validates the config when the Snakefile is read, and claims the results folder
when jobs are about to run."""

import functools
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rematlab.flow.grid import Grid
from rematlab.flow.jobs import Jobs
from rematlab.flow.repair import prepare
from rematlab.results import files
from rematlab.results.collect import check_tables
from rematlab.results.ownership import Output, check_folder
from rematlab.results.runs import read_manifest
from rematlab.runtime import host
from rematlab.runtime.files import write_text
from rematlab.spec.config import Config, Options, Source, load_config, load_options
from rematlab.spec.errors import InputError, located, quote
from rematlab.spec.paths import path_from
from rematlab.spec.yaml_text import parse_yaml
from rematlab.upstream import snakemake_hooks as hooks
from rematlab.upstream import snakemake_settings as settings

_SPLIT_NUMBER = re.compile(r"=\s*[\[{].*\d,\d")
# Held until the process ends, however it ends.
_LOCKS: dict[Path, FileLock] = {}


def _sources(workflow: Any, config: dict[str, Any]) -> list[Source]:
    """The config's layers, read again: Snakemake drops duplicate keys, and guesses types."""
    if settings.is_module(workflow):
        return [Source("the module's config", {key.lower(): v for key, v in config.items()})]
    typed = {key.lower(): value for key, value in settings.typed_config(workflow).items()}
    in_files = map(Source.file, settings.config_files(workflow))
    return [*in_files, *([Source("--config", typed)] if typed else [])]


def _lock_path(output: Path) -> Path:
    return (output / files.STATE / "lock").absolute()


def claim(output: Path) -> None:
    """Refuse to run if another run is using this results folder."""
    path = _lock_path(output)
    check_folder(path.parent)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _LOCKS.setdefault(path, FileLock(path)).acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"{output}: another run is using it. Wait, or name another output"
        ) from None
    except OSError as error:
        raise InputError(f"{output}: cannot write there: {error.strerror}. Name another") from None


def _for_job(sources: list[Source]) -> Grid:
    """In a cluster's job. Reading the config again would be slow, and it may have changed."""
    output = load_options(sources, ["output"]).output
    manifest = read_manifest(path_from(output))
    return Grid(Config((), Options.parse(manifest["options"])), manifest["tries"], manifest)


def _forced(workflow: Any, command: dict[str, Any], grid: Grid) -> tuple[str, ...]:
    """The first of the grid's stages that --forceall or --forcerun names, and those after it."""
    stages = tuple(dict.fromkeys(task.stage.name for task in grid.tasks.values()))
    for index, stage in enumerate(stages):
        rule = settings.rule_name(workflow, stage)
        if command.get("forceall") or rule in (command.get("forcerun") or ()):
            return stages[index:]
    return ()


def _open(workflow: Any, own_config: dict[str, Any]) -> tuple[Grid, Jobs]:
    sources = _sources(workflow, own_config)
    if settings.is_job(workflow):
        grid = _for_job(sources)
        return grid, Jobs(grid)
    command = settings.command_line()
    with located("--config"):
        for text in filter(_SPLIT_NUMBER.search, command.get("config") or ()):
            # Snakemake has split `[1,024]` in two already.
            parse_yaml(text.replace("=", ": ", 1))
    targets = command.get("targets") or []
    needs_cells = not targets or not set(targets) <= {"figures", files.SCOREBOARD}
    on_cluster = command.get("executor") not in (None, "local", "dryrun", "touch")
    if needs_cells:
        # The host that submits to a cluster says nothing about its nodes.
        config = load_config(sources, None if on_cluster else host.accelerator_count())
    else:
        config = Config((), load_options(sources, ["output"]))
    if set("{}") & set(config.options.output):
        raise InputError(
            f"output: {quote(config.options.output)} has a brace, which Snakemake reads as a "
            "wildcard. Use another name, or `rematlab run -o`"
        )
    if "convergence" in targets and not config.options.convergence:
        raise InputError("convergence: has no value. Name a training config")
    grid = Grid(config, 1 + command.get("retries", 0) if on_cluster else None)
    grid.print_left_out()
    grid.forced, jobs = _forced(workflow, command, grid), Jobs(grid)
    if not command.get("verbose"):
        hooks.shorten_log()
    hooks.before_jobs(workflow, functools.partial(_start, grid, jobs))
    hooks.before_deleting(workflow, functools.partial(_check_outputs, grid, targets))
    return grid, jobs


@contextmanager
def _exit_on_bad_input() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        print(error, file=sys.stderr, flush=True)
        # Snakemake would wrap any exception in a traceback, and exit with 1.
        os._exit(2)


@_exit_on_bad_input()
def _check_outputs(grid: Grid, targets: list[str]) -> None:
    Output(grid.output).check([*files.TABLES, files.PAGE, files.LATEX, files.MARKDOWN])
    # The names of all its rules and files hold that word.
    if any(files.SCOREBOARD in target for target in targets):
        _check_scoreboard(grid)


def _check_scoreboard(grid: Grid) -> None:
    Output(grid.output / files.SCOREBOARD).check(files.SCOREBOARD_FILES)


def _check_report(grid: Grid) -> None:
    """Which figures a report has depends on the results, so this is about all that it may have."""
    folder, names = grid.output / files.FIGURES, []
    check_folder(folder)
    has_curves = grid.options.convergence or (grid.output / files.CONVERGENCE).exists()
    for path in sorted(folder.glob("*.png")):
        if files.FIGURE_NAME.fullmatch(path.stem) and (has_curves or path.stem != "convergence"):
            names.append(f"{files.FIGURES}/{path.name}")
    Output(grid.output).check([files.PAGE, files.LATEX, files.MARKDOWN, *names])


@_exit_on_bad_input()
def _start(grid: Grid, jobs: Jobs, written: set[str]) -> None:
    """Ready the folder for jobs that write these files, which may be another workflow's."""
    paths = set(map(Path, written))

    def runs(rule: str) -> bool:
        return grid.output / files.STATE / "logs" / f"{rule}.log" in paths

    measures = not paths.isdisjoint(map(Path, jobs.markers()))
    trains = any(grid.output / "convergence" / run / "done" in paths for run in grid.runs)
    is_a_run = measures or trains or any(map(runs, ("tables", "render", "convergence")))
    if is_a_run:
        claim(grid.output)
    if runs("tables"):
        check_tables(grid.output)
    if runs("convergence"):
        Output(grid.output).check([files.CONVERGENCE])
    if trains:
        check_folder(grid.output / "convergence")
    if any(map(runs, ("render", "figures", "convergence"))):
        _check_report(grid)
    if runs("scoreboard_table") or runs("scoreboard_figure"):
        _check_scoreboard(grid)
    if measures or runs("tables"):
        prepare(grid)
        jobs.start()
        (grid.output / files.STATE / files.TABLES_PENDING).touch()
    elif trains:
        # A cluster's job reads it.
        write_text(Path(grid.manifest), grid.manifest_text)
    needs_gpus = grid.options.cluster_gpus if grid.tries else host.has_nvidia_gpu()
    opens_devices = trains or (measures and grid.options.compiles_all)
    if opens_devices and needs_gpus and "jax-cuda" not in host.versions():
        print("Warning: this JAX cannot use a GPU. Install jax[cuda13].", file=sys.stderr)


def finish(grid: Grid, jobs: Jobs) -> None:
    """End a run that succeeded. Without the lock, the markers may be another run's."""
    if _lock_path(grid.output) in _LOCKS:
        jobs.clear()
    grid.print_answer()


def open_grid(workflow: Any, config: dict[str, Any]) -> tuple[Grid, Jobs]:
    """The grid that Snakemake was asked for. Bad input ends the process with one message."""
    with _exit_on_bad_input():
        return _open(workflow, config)
