"""Runs a task in a fresh process, and turns that process's death into a row."""

import os
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, NamedTuple

from rematlab.measure import outcome
from rematlab.measure.stage_table import CHECK, COMPILE, ESTIMATE, TIME, Stage, Task
from rematlab.results import files, schema
from rematlab.results.peak import is_estimate, peak
from rematlab.results.store import read_rows, write_record
from rematlab.runtime import host
from rematlab.runtime.files import names_in, write_text
from rematlab.runtime.launch import launch
from rematlab.runtime.locks import claimed_gpus, host_lock
from rematlab.runtime.process import Allocator, variables_for
from rematlab.spec.cell import Cell
from rematlab.spec.errors import InputError
from rematlab.spec.units import format_bytes, format_seconds
from rematlab.spec.values import Row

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


# What ends one cell's turn, and fails the job once the others have had theirs.
FAULTS = (WorkerFailed, InputError, OSError)


class Entry(NamedTuple):
    """A cell that is fit for a task.

    Attributes:
        record: The file to make.
        earlier: The columns from the stages that the task waits for.
    """

    cell: Cell
    record: Path
    earlier: Row

    @property
    def is_done(self) -> bool:
        """Whether the record is there."""
        return self.record.name in names_in(self.record.parent)


class News(NamedTuple):
    """A line for the user about one cell, and the error that fails its job, if any."""

    line: str
    error: Exception | None = None


class Failure(NamedTuple):
    """What became of a worker that wrote no record.

    Attributes:
        cause: For a failure that may pass, the text of the cell's `interrupted` mark.
    """

    status: str
    reason: str
    cause: str | None = None

    def write(self, record: Path) -> None:
        """Make this a cell's record."""
        if self.cause:
            write_text(record.with_name(files.INTERRUPTED), self.cause)
        write_record(record, [{"status": self.status, "reason": self.reason}])


def _was_killed(code: int, outcomes: dict[str, str]) -> bool:
    is_death = (code == outcome.RANK_LOST or code < 0) and code != -signal.SIGINT
    return is_death and not outcomes.keys() & {"bug", "bad_model"}


def _failure(start: Start, record: Path, job: Job) -> Failure | None:
    """Run the worker. Returns None if it wrote this record, and otherwise what became of it."""
    log = record.with_suffix(".log")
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
            reason = f"no result in {job.timeout_s:g} s; raise timeout_s, or set `retry: true`"
            return Failure("timeout", reason, str(job.timeout_s))
        if record.name in names_in(record.parent):
            return None
        if not _was_killed(code, outcomes):
            break
    if "bad_model" in outcomes:
        raise InputError(outcomes["bad_model"].strip())
    if outcomes.keys() == {"flags"} and code in (1, -signal.SIGABRT):
        reason = f"XLA cannot read one of the flags {outcomes['flags'][:300]}; see {log.name}"
        return Failure("unsupported", reason)
    if not (_was_killed(code, outcomes) and job.last_try):
        said = outcomes.get("bug") or log.read_text(errors="replace")
        raise WorkerFailed(f"{said}\nThe worker ended with {code}. Its log is {log}")
    retry = "`retry: true` tries again"
    if code == -signal.SIGKILL:
        return Failure("oom", f"killed twice, most likely for lack of memory; {retry}", "signal")
    cause = signal.Signals(-code).name if code < 0 else "the loss of a rank"
    return Failure("unsupported", f"ended twice by {cause}; see {log.name}; {retry}", "signal")


def _allocator(stage: Stage, entries: Sequence[Entry]) -> Allocator:
    if not stage.runs_the_step:
        return stage.allocator
    if entries[0].earlier["platform"] != "cpu":
        return "default"
    step_bytes = max(entry.earlier["peak_bytes"] * entry.cell.devices for entry in entries)
    has_room = host.POOL_GROWTH * step_bytes < host.memory_bytes()
    return stage.allocator if has_room or stage.allocator != "pooled" else "default"


def run_worker(stage: Stage, entries: Sequence[Entry], job: Job) -> Failure | None:
    """Do a stage for cells of one company in one fresh process. The last cell gets the log."""
    cell, record, _ = entries[-1]
    if stage is ESTIMATE:
        # The cells may differ in these, which only XLA and its allocator read from the process.
        cell = cell.replace(xla_flags="", memory_fraction=None)
    arguments = (stage.name, _allocator(stage, entries), str(job.cache))
    command = [sys.executable, "-Pm", "rematlab.measure.worker", *arguments]
    # Snakemake caps thread pools at the job's `threads`, and a timed job has the whole host.
    variables = {k: v for k, v in os.environ.items() if not k.endswith("_NUM_THREADS")}
    variables |= variables_for(cell)
    if job.on_cluster and not stage.runs_the_step:
        variables[host.WHOLE_NODE] = "1"
    if job.compile_only:
        variables[COMPILE_ONLY] = "1"

    def start(log: IO[str], outcomes: Path) -> int:
        # A second try goes on where the first one ended, but a race needs all of its cells.
        left = [entry for entry in entries if stage.is_a_race or not entry.is_done]
        return launch(
            [*command, str(outcomes), *(str(entry.record) for entry in left)],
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


def run_alone(stage: Stage, entry: Entry, job: Job) -> None:
    """Make a cell's record: its worker's, or one that says what became of that."""
    if failure := run_worker(stage, [entry], job):
        failure.write(entry.record)


def news(stage: Stage, entry: Entry) -> News:
    """What a cell's new record says."""
    rows = read_rows(entry.record)
    row = rows[0]
    if "reason" in row:
        text = f"{row['status']}: {row['reason']}"
    elif stage is TIME:
        text = format_seconds(statistics.median(row["step_s"] for row in rows))
    elif stage is CHECK:
        text = f"gradient error {row['grad_error']:.1e}" if "grad_error" in row else row["warnings"]
    else:
        text = ("about " if is_estimate(row) else "") + format_bytes(peak(row))
    target = f", {entry.cell.target.name}" if entry.cell.target else ""
    return News(f"{stage.name:7} {entry.cell.label}{target}: {text}")


def entry_of(task: Task, folder: Path) -> Entry | None:
    """A folder's cell. If an earlier stage ruled that out, None, and the record says so too.

    It is also None, with no record, if an earlier stage raised an exception for the cell.
    """
    cell, earlier = Cell.read(folder / files.CELL_FILE), Row()
    if not names_in(folder).issuperset(task.reads_of(cell)):
        return None
    for name in task.reads_of(cell):
        earlier |= read_rows(folder / name)[0]
    entry = Entry(cell, folder / task.record, earlier)
    if earlier.get("status", "ok") in schema.FITS:
        return entry
    if not entry.is_done:
        verdict = {key: earlier[key] for key in ("status", "reason")}
        write_record(entry.record, [earlier if task.stage is COMPILE else verdict])
    return None
