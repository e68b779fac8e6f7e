"""Runs one stage of one cell in a fresh process, and turns that process's death into a row.

Usage: python -m rematlab.measure.supervisor RECORD CACHE TIMEOUT_S [INPUT ...]
"""

import fcntl
import os
import platform
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rematlab.measure import host
from rematlab.results import files, schema
from rematlab.results.store import Row, read_rows, write_rows
from rematlab.spec.cell import Cell
from rematlab.spec.errors import InputError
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
# The worker's exit code for an error in the user's model.
BAD_MODEL = 2


class WorkerFailed(RuntimeError):
    """The worker raised an exception: a fault of ours, not a result."""


def cell_environment(cell: Cell) -> dict[str, str]:
    """The variables that must be set before JAX starts."""
    variables = host.jax_defaults(compile_only=bool(cell.target)) | {
        "JAX_NUM_CPU_DEVICES": str(1 if cell.target else cell.devices),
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


@contextmanager
def _host_lock(alone: bool) -> Iterator[None]:
    """Keeps this user's other runs, and jobs that outlived a killed one, away from a timed job."""
    with (Path(tempfile.gettempdir()) / f"rematlab-{os.getuid()}.lock").open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        yield


def _run_worker(command: list[str], variables: dict[str, str], log: Path, timeout_s: float) -> int:
    with (
        log.open("w") as file,
        subprocess.Popen(
            command, env=variables, stdin=subprocess.PIPE, stdout=file, stderr=subprocess.STDOUT
        ) as worker,
    ):
        try:
            return worker.wait(timeout_s)
        finally:
            worker.kill()


def _failure(
    command: list[str], variables: dict[str, str], record: Path, timeout_s: float
) -> Row | None:
    """Run the worker. None if it wrote its record; else what became of it."""
    log, interrupted = record.with_suffix(".log"), record.with_name(files.INTERRUPTED)
    try:
        code = _run_worker(command, variables, log, timeout_s)
        if code < 0 and code != -signal.SIGINT:
            # One signal may be bad luck, or the first of a kill that is about to reach us too.
            code = _run_worker(command, variables, log, timeout_s)
    except subprocess.TimeoutExpired:
        files.write_text(interrupted, str(timeout_s))
        return {"status": "timeout", "reason": f"no result in {timeout_s:g} s; raise timeout_s"}
    if code == 0:
        return None
    text = log.read_text(errors="replace")
    if refused := [line for line in text.splitlines() if "flag" in line and "XLA_FLAGS" in line]:
        return {"status": "unsupported", "reason": refused[0].rpartition("] ")[2][:300]}
    if code == BAD_MODEL:
        raise InputError(text.strip())
    if code > 0 or code == -signal.SIGINT:
        raise WorkerFailed(f"{text}\nThe worker failed. Its log is {log}")
    files.write_text(interrupted, "signal")
    retry = "`retry: true` tries again"
    if code == -signal.SIGKILL:
        return {"status": "oom", "reason": f"killed twice, most likely for lack of memory; {retry}"}
    ended = f"ended twice by {signal.Signals(-code).name}"
    return {"status": "unsupported", "reason": f"{ended}; see {log.name}; {retry}"}


def _news(stage: str, rows: list[Row]) -> str:
    row = rows[0]
    if "reason" in row:
        return f"{row['status']}: {row['reason']}"
    if stage in ("plan", "compile"):
        return format_bytes(row["peak_bytes"])
    if stage == "check":
        return f"gradient error {row['grad_error']:.1e}" if "grad_error" in row else row["warnings"]
    return format_seconds(statistics.median(row["step_s"] for row in rows))


def supervise(
    stage: str, record: Path, cache: Path, timeout_s: float, upstream_records: Sequence[Path] = ()
) -> str:
    """Write a stage's record, unless it is there. Returns a line for the user, or nothing."""
    folder = record.parent
    cell = Cell.read(folder / files.CELL_FILE)
    upstream = {k: v for path in upstream_records for k, v in read_rows(path)[0].items()}
    if upstream.get("status", "ok") not in schema.FITS:
        write_rows(record, [upstream], schema.RECORD)
        return ""
    worker = "rematlab.planner.worker" if stage == "plan" else "rematlab.measure.worker"
    command = [sys.executable, "-Pm", worker, *map(str, (stage, folder, record, cache))]
    with _host_lock(alone=stage == "time" or (stage == "plan" and not cell.target)):
        # A job that outlived a killed run may have finished this while we waited.
        if not record.exists():
            failure = _failure(command, _environment(stage, cell, upstream), record, timeout_s)
            if failure:
                write_rows(record, [failure], schema.RECORD)
    return f"{stage:8}{cell.label}: {_news(stage, read_rows(record))}"


def main(record: str, cache: str, timeout_s: str, *inputs: str) -> None:
    """The command that the workflow's rules call."""
    stage = Path(record).stem.partition("-")[0]
    upstream = [Path(path) for path in inputs if path.endswith(".parquet")]
    try:
        line = supervise(stage, Path(record), Path(cache), float(timeout_s), upstream)
    except (WorkerFailed, InputError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
    if line:
        print(line, file=sys.stderr)


if __name__ == "__main__":
    main(*sys.argv[1:])
