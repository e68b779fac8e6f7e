"""What the workflow's scripts run: one stage, or round, of one or more cells."""

import argparse
import sys
from pathlib import Path
from typing import NoReturn

from rematlab.spec.errors import InputError
from rematlab.stages.supervisor import Job, WorkerFailed, supervise
from rematlab.stages.table import Stage, Task


def _run(task: Task, folders: list[Path], job: Job) -> bool:
    """Returns whether a cell failed, which does not keep the others from their turn."""
    failed = False
    for folder in folders:
        try:
            line = supervise(task, folder, job)
        except (WorkerFailed, InputError, OSError) as error:
            line, failed = str(error), True
        if line:
            print(line, file=sys.stderr, flush=True)
    return failed


def main(stage: Stage) -> NoReturn:
    """Do a stage for the cells that the command line names, and exit."""
    parser = argparse.ArgumentParser(description=f"The stage {stage.name}, for some cells.")
    parser.add_argument("folders", nargs="+", type=Path, help="the cells' folders")
    parser.add_argument("--reads", nargs="*", default=[], help="earlier records in each folder")
    parser.add_argument("--writes", required=True, help="the record to make in each folder")
    parser.add_argument("--cache", required=True, type=Path)
    parser.add_argument("--timeout", required=True, type=float)
    parser.add_argument("--compile-only", action="store_true")
    parser.add_argument("--cluster", action="store_true")
    parser.add_argument("--last-try", type=int, default=1)
    args = parser.parse_args()
    job = Job(args.cache, args.timeout, args.compile_only, args.cluster, bool(args.last_try))
    try:
        sys.exit(_run(Task(stage, args.writes, tuple(args.reads)), args.folders, job))
    except KeyboardInterrupt:
        sys.exit(130)
