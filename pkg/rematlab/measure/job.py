"""What the workflow's scripts run: one stage, or round, of one or more cells."""

import argparse
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import NoReturn

from rematlab.measure.confirm import confirm
from rematlab.measure.shared_workers import supervise
from rematlab.measure.stage_table import STAGES, Stage, Task
from rematlab.measure.supervisor import FAULTS, Job, News
from rematlab.results import files
from rematlab.spec.cell import Cell


def _news(task: Task, folders: list[Path], job: Job) -> Iterator[News]:
    """Does the task. A cell that fails does not keep the others from their turn."""
    companies: dict[Hashable, list[Path]] = defaultdict(list)
    for folder in folders:
        try:
            companies[task.stage.company(Cell.read(folder / files.CELL_FILE))].append(folder)
        except FAULTS as error:
            yield News(str(error), error)
    for together in companies.values():
        try:
            yield from supervise(task, together, job)
        except FAULTS as error:
            yield News(str(error), error)


def _exit_after(news: Iterator[News], *, may_fail: bool = True) -> NoReturn:
    """Prints the news as it comes. If `may_fail`, the exit code tells whether a cell failed."""
    failed = False
    try:
        for one in news:
            print(one.line, file=sys.stderr, flush=True)
            failed |= one.error is not None
    except KeyboardInterrupt:
        sys.exit(130)
    sys.exit(failed and may_fail)


def _parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--cache", required=True, type=Path)
    parser.add_argument("--timeout", required=True, type=float)
    return parser


def main(stage: Stage) -> NoReturn:
    """Do a stage for the cells that the command line names, and exit."""
    parser = _parser(f"The stage {stage.name}, for some cells.")
    parser.add_argument("folders", nargs="+", type=Path, help="the cells' folders")
    parser.add_argument("--reads", nargs="*", default=[], help="earlier records in each folder")
    parser.add_argument("--writes", required=True, help="the record to make in each folder")
    parser.add_argument("--compile-only", action="store_true")
    parser.add_argument("--cluster", action="store_true")
    parser.add_argument("--last-try", type=int, default=1)
    args = parser.parse_args()
    job = Job(args.cache, args.timeout, args.compile_only, args.cluster, bool(args.last_try))
    # A job that fails for good would hold back the later stages of its other cells, and of their
    # scenarios. The rule `tables` fails in its place, for the cell that has no record.
    is_awaited = any(stage.name in later.waits_for for later in STAGES.values())
    news = _news(Task(stage, args.writes, tuple(args.reads)), args.folders, job)
    _exit_after(news, may_fail=not (job.on_cluster and job.last_try and is_awaited))


def confirm_main() -> NoReturn:
    """Compile the recommended rows of the results folder that the command line names, and exit."""
    parser = _parser("Compile the rows that the report recommends.")
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    _exit_after(confirm(args.output, Job(args.cache, args.timeout, compile_only=True)))
