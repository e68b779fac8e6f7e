"""Runs one task of one cell in a fresh process, and turns that process's death into a row."""

import os
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import IO, NamedTuple

from rematlab.results import files, schema
from rematlab.results.store import Row, read_rows, write_record
from rematlab.runtime import host
from rematlab.runtime.launch import launch
from rematlab.runtime.locks import claimed_gpus, host_lock, record_lock
from rematlab.runtime.process import Allocator, variables_for
from rematlab.spec.cell import Cell
from rematlab.spec.errors import InputError
from rematlab.spec.units import format_bytes, format_seconds
from rematlab.stages import outcome
from rematlab.stages.table import CHECK, COMPILE, TIME, Stage, Task

# A pooled allocator is used only on a host with so many times the step's memory.
POOL_GROWTH = 4
# Set for a worker whose program no later stage will run.
COMPILE_ONLY = "REMATLAB_COMPILE_ONLY"

Start = Callable[[IO[str], Path], int]
"""Runs a worker with this log and this folder for its outcome, and gives its exit code."""


class Job(NamedTuple):
    """How a task is run.

    Attributes:
        cache: A folder for compiled programs, which all hosts share.
        compile_only: Whether the run has no stage that runs the step.
        last_try: Before it, a death is left for the scheduler to retry.
    """

    cache: Path
    timeout_s: float
    compile_only: bool = False
    on_cluster: bool = False
    last_try: bool = True


class WorkerFailed(RuntimeError):
    """The worker raised an exception: a fault of ours, not a result."""


def _was_killed(code: int, outcomes: dict[str, str]) -> bool:
    is_death = (code == outcome.RANK_LOST or code < 0) and code != -signal.SIGINT
    return is_death and not outcomes.keys() & {"bug", "bad_model"}


def _failure(start: Start, record: Path, job: Job) -> Row | None:
    """Run the worker. Returns None if it wrote its record, and otherwise what became of it."""
    log, interrupted = record.with_suffix(".log"), record.with_name(files.INTERRUPTED)
    job.cache.mkdir(parents=True, exist_ok=True)
    # One signal may be bad luck, or the first of a kill that is about to reach us too.
    for _ in range(2 if job.last_try else 1):
        try:
            with (
                log.open("w") as file,
                tempfile.TemporaryDirectory(dir=job.cache, ignore_cleanup_errors=True) as folder,
            ):
                code, outcomes = start(file, Path(folder)), outcome.reported(Path(folder))
        except subprocess.TimeoutExpired:
            files.write_text(interrupted, str(job.timeout_s))
            reason = f"no result in {job.timeout_s:g} s; raise timeout_s, or set `retry: true`"
            return {"status": "timeout", "reason": reason}
        if record.name in files.names_in(record.parent):
            return None
        if not _was_killed(code, outcomes):
            break
    if "bad_model" in outcomes:
        raise InputError(outcomes["bad_model"].strip())
    if outcomes.keys() == {"flags"} and code in (1, -signal.SIGABRT):
        reason = f"XLA cannot read one of the flags {outcomes['flags'][:300]}; see {log.name}"
        return {"status": "unsupported", "reason": reason}
    if not (_was_killed(code, outcomes) and job.last_try):
        said = outcomes.get("bug") or log.read_text(errors="replace")
        raise WorkerFailed(f"{said}\nThe worker ended with {code}. Its log is {log}")
    files.write_text(interrupted, "signal")
    retry = "`retry: true` tries again"
    if code == -signal.SIGKILL:
        return {"status": "oom", "reason": f"killed twice, most likely for lack of memory; {retry}"}
    cause = signal.Signals(-code).name if code < 0 else "the loss of a rank"
    return {"status": "unsupported", "reason": f"ended twice by {cause}; see {log.name}; {retry}"}


def _allocator(stage: Stage, cell: Cell, earlier: Row) -> Allocator:
    if not stage.runs_the_step:
        return stage.allocator
    if earlier["platform"] != "cpu":
        return "default"
    has_room = POOL_GROWTH * earlier["peak_bytes"] * cell.devices < host.memory_bytes()
    return stage.allocator if has_room or stage.allocator != "pooled" else "default"


def _run_worker(stage: Stage, cell: Cell, record: Path, job: Job, earlier: Row) -> Row | None:
    arguments = (stage.name, _allocator(stage, cell, earlier), record, job.cache)
    command = [sys.executable, "-Pm", "rematlab.stages.worker", *map(str, arguments)]
    # Snakemake caps thread pools at the job's `threads`, and a timed job has the whole host.
    variables = {k: v for k, v in os.environ.items() if not k.endswith("_NUM_THREADS")}
    variables |= variables_for(cell)
    if job.on_cluster and not stage.runs_the_step:
        variables[host.WHOLE_NODE] = "1"
    if job.compile_only:
        variables[COMPILE_ONLY] = "1"

    def start(log: IO[str], outcomes: Path) -> int:
        return launch(
            [*command, str(outcomes)],
            variables,
            cell,
            record.parent,
            log=log,
            timeout_s=job.timeout_s,
            with_srun=job.on_cluster,
        )

    with ExitStack() as locks:
        # A scheduler has already given this job devices of its own.
        if not job.on_cluster:
            locks.enter_context(host_lock(stage.needs_host_alone(cell)))
            if not cell.target and (gpus := locks.enter_context(claimed_gpus(cell.devices))):
                variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        return _failure(start, record, job)


def _news(stage: Stage, rows: list[Row]) -> str:
    row = rows[0]
    if "reason" in row:
        return f"{row['status']}: {row['reason']}"
    if stage is TIME:
        return format_seconds(statistics.median(row["step_s"] for row in rows))
    if stage is CHECK:
        return f"gradient error {row['grad_error']:.1e}" if "grad_error" in row else row["warnings"]
    return format_bytes(row["peak_bytes"])


def supervise(task: Task, folder: Path, job: Job) -> str:
    """Write a task's record in a cell's folder, unless it is there.

    Returns:
        A line for the user, or nothing if no worker ran.
    """
    stage, record = task.stage, folder / task.record
    with record_lock(record):
        # A job that outlived a killed run may have made it, or an earlier try of this job.
        if record.name in files.names_in(folder):
            return ""
        cell = Cell.read(folder / files.CELL_FILE)
        earlier: Row = {}
        for name in task.reads_of(cell):
            earlier |= read_rows(folder / name)[0]
        if earlier.get("status", "ok") not in schema.FITS:
            verdict = {key: earlier[key] for key in ("status", "reason")}
            write_record(record, [earlier if stage is COMPILE else verdict])
            return ""
        if failure := _run_worker(stage, cell, record, job, earlier):
            write_record(record, [failure])
    return f"{stage.name:8}{cell.label}: {_news(stage, read_rows(record))}"
