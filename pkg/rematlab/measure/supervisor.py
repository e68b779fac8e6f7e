"""Runs one stage of one cell in a fresh process, and turns that process's death into a row."""

import functools
import os
import platform
import re
import signal
import statistics
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, NamedTuple

from rematlab.measure import host
from rematlab.measure.launch import claimed_gpus, host_lock, launch, record_lock
from rematlab.results import files, schema
from rematlab.results.store import Row, read_rows, write_record
from rematlab.spec.cell import Cell
from rematlab.spec.errors import InputError
from rematlab.spec.plan import AUTO
from rematlab.spec.units import format_bytes, format_seconds

# XLA:CPU maps its temporaries anew for every step, and the page faults can cost more than
# recomputing. Told to keep freed memory, glibc acts like an accelerator's allocator.
POOLED_ALLOCATOR = ":".join(
    f"glibc.malloc.{setting}"
    for setting in ("mmap_max=0", "trim_threshold=0x7fffffffffffffff", "arena_max=1")
)
# Such a pool fragments, and grows to about three times the step's memory.
POOL_GROWTH = 4
# For measuring memory, the opposite: every large block goes back to the system when it is freed.
RETURNING_ALLOCATOR = "glibc.malloc.mmap_threshold=65536"
# The last line of a worker that an error ended. Under srun, exit codes do not say which rank's.
BAD_MODEL, BUG = "(The model or its config is at fault.)", "(The worker failed.)"
# XLA ends the process itself, with a line of its own log, when it cannot read its flags.
_REFUSED_FLAG = re.compile(
    r"^[EF]\d{4} .* (?:parse_flags_from_env|command_line_flags)\.cc:\d+\] (.*)", re.MULTILINE
)
# XLA would number further virtual devices as those of another process.
MAX_CPU_DEVICES = 2048
# Its exit code when another rank is gone.
RANK_LOST = 3
# Set for a worker whose program no later stage will run.
COMPILE_ONLY = "REMATLAB_COMPILE_ONLY"


class Job(NamedTuple):
    """How a stage is run.

    Attributes:
        check: The name of the check's record. Without one, the cell is only compiled.
        last_try: Before it, a death is left for the scheduler to retry.
    """

    cache: Path
    timeout_s: float
    check: str | None = None
    on_cluster: bool = False
    last_try: bool = True


class WorkerFailed(RuntimeError):
    """The worker raised an exception: a fault of ours, not a result."""


def cell_environment(cell: Cell) -> dict[str, str]:
    """The variables that must be set before JAX starts."""
    variables = host.jax_defaults(compile_only=bool(cell.target)) | {
        "JAX_NUM_CPU_DEVICES": str(1 if cell.target else min(cell.devices, MAX_CPU_DEVICES)),
        "XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} {cell.xla_flags}".strip(),
    }
    if cell.memory_fraction:
        variables["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(cell.memory_fraction)
    return variables


def _environment(stage: str, cell: Cell, upstream: Row) -> dict[str, str]:
    # Snakemake caps thread pools at the job's `threads`, and a timed job has the whole host.
    variables = {k: v for k, v in os.environ.items() if not k.endswith("_NUM_THREADS")}
    variables |= cell_environment(cell)
    if (
        stage in ("check", "time")
        and upstream["platform"] == "cpu"
        and platform.libc_ver()[0] == "glibc"
    ):
        has_room = POOL_GROWTH * upstream["peak_bytes"] * cell.devices < host.memory_bytes()
        tunables = RETURNING_ALLOCATOR if stage == "check" else POOLED_ALLOCATOR if has_room else ""
        own = os.environ.get("GLIBC_TUNABLES")
        variables["GLIBC_TUNABLES"] = ":".join(filter(None, (own, tunables)))
    return variables


def _died(code: int, text: str) -> bool:
    return (
        (code == RANK_LOST or code < 0)
        and code != -signal.SIGINT
        and not (BUG in text or BAD_MODEL in text)
    )


def _failure(run: Callable[[IO[str]], int], record: Path, job: Job) -> Row | None:
    """Run the worker. None if it wrote its record; else what became of it."""
    log, interrupted = record.with_suffix(".log"), record.with_name(files.INTERRUPTED)
    # One signal may be bad luck, or the first of a kill that is about to reach us too.
    for _ in range(2 if job.last_try else 1):
        try:
            with log.open("w") as file:
                code = run(file)
        except subprocess.TimeoutExpired:
            files.write_text(interrupted, str(job.timeout_s))
            reason = f"no result in {job.timeout_s:g} s; raise timeout_s, or set `retry: true`"
            return {"status": "timeout", "reason": reason}
        if record.name in files.names_in(record.parent):
            return None
        if not _died(code, text := log.read_text(errors="replace")):
            break
    if BAD_MODEL in text:
        raise InputError(text.partition(BAD_MODEL)[0].strip())
    if BUG not in text and (refused := _REFUSED_FLAG.search(text)):
        return {"status": "unsupported", "reason": refused[1][:300]}
    if not (_died(code, text) and job.last_try):
        raise WorkerFailed(f"{text}\nThe worker ended with {code}. Its log is {log}")
    files.write_text(interrupted, "signal")
    retry = "`retry: true` tries again"
    if code == -signal.SIGKILL:
        return {"status": "oom", "reason": f"killed twice, most likely for lack of memory; {retry}"}
    cause = signal.Signals(-code).name if code < 0 else "the loss of a rank"
    return {"status": "unsupported", "reason": f"ended twice by {cause}; see {log.name}; {retry}"}


def _news(stage: str, rows: list[Row]) -> str:
    row = rows[0]
    if "reason" in row:
        return f"{row['status']}: {row['reason']}"
    if stage in ("plan", "compile"):
        return format_bytes(row["peak_bytes"])
    if stage == "check":
        return f"gradient error {row['grad_error']:.1e}" if "grad_error" in row else row["warnings"]
    return format_seconds(statistics.median(row["step_s"] for row in rows))


def _upstream(stage: str, cell: Cell, folder: Path, check: str | None) -> Row:
    names = [
        n for n in files.earlier_records(stage, check) if n != files.PLANNED or cell.plan == AUTO
    ]
    return {key: value for name in names for key, value in read_rows(folder / name)[0].items()}


def _run_worker(stage: str, cell: Cell, record: Path, job: Job, upstream: Row) -> Row | None:
    worker = "rematlab.planner.worker" if stage == "plan" else "rematlab.measure.worker"
    command = [sys.executable, "-Pm", worker, *map(str, (stage, record.parent, record, job.cache))]
    variables = _environment(stage, cell, upstream)
    if job.on_cluster and stage in ("plan", "compile"):
        variables[host.WHOLE_NODE] = "1"
    if not job.check:
        variables[COMPILE_ONLY] = "1"
    with ExitStack() as locks:
        # A scheduler has already given this job devices of its own.
        if not job.on_cluster:
            locks.enter_context(host_lock(stage == "time" or (stage == "plan" and not cell.target)))
            if not cell.target and (gpus := locks.enter_context(claimed_gpus(cell.devices))):
                variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        how: dict[str, Any] = {"timeout_s": job.timeout_s, "with_srun": job.on_cluster}
        start = functools.partial(launch, command, variables, cell, record.parent, **how)
        return _failure(lambda log: start(log=log), record, job)


def supervise(record: Path, job: Job) -> str:
    """Write a stage's record, unless it is there. Returns a line for the user, or nothing."""
    stage, folder = files.stage_of(record.name), record.parent
    with record_lock(record):
        # A job that outlived a killed run may have made it, or an earlier try of this job.
        if record.name in files.names_in(folder):
            return ""
        cell = Cell.read(folder / files.CELL_FILE)
        upstream = _upstream(stage, cell, folder, job.check)
        if upstream.get("status", "ok") not in schema.FITS:
            verdict = {key: upstream[key] for key in ("status", "reason")}
            write_record(record, [upstream if stage == "compile" else verdict])
            return ""
        if failure := _run_worker(stage, cell, record, job, upstream):
            write_record(record, [failure])
    return f"{stage:8}{cell.label}: {_news(stage, read_rows(record))}"
