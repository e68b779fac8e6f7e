"""Finds the stored files that no longer count: cut short, or of a cell that is to be tried again.

It only reads, so that a dry run can say what a run would do.
"""

import os
import re
from collections.abc import Collection
from pathlib import Path

from rematlab.measure.stage_table import Task
from rematlab.results import files
from rematlab.runtime.files import names_in
from rematlab.spec.config import Options

_PARQUET_END = b"PAR1"
# The records and logs of a cell's stages, under any version of the code.
_OF_A_STAGE = re.compile(
    r"(plan|compile|estimate|check-[0-9a-f]{12}|time-[0-9a-f]{12}-\d+)\.(parquet|log)"
)
_TABLES = {files.RESIDUALS, files.TIMELINE}


def is_cut_short(path: Path) -> bool:
    """Whether what is at this path does not end as a Parquet file does."""
    if not path.is_file():
        return os.path.lexists(path)
    with path.open("rb") as file:
        file.seek(max(os.fstat(file.fileno()).st_size - len(_PARQUET_END), len(_PARQUET_END)))
        return file.read() != _PARQUET_END


def _deserves_retry(marker: Path, options: Options) -> bool:
    cause = marker.read_text(errors="replace")
    try:
        return options.retry or float(cause) < options.timeout_s
    except ValueError:
        return False


def outdated_files(
    folder: Path, tasks: Collection[Task], forced: Collection[str], options: Options
) -> set[str]:
    """The names in a cell's folder that are to be set aside and made again.

    Args:
        folder: The cell's.
        tasks: The run's.
        forced: The stages that the user wants run again.
        options: The run's.
    """
    present, records = names_in(folder), [task.record for task in tasks]
    if files.INTERRUPTED in present and _deserves_retry(folder / files.INTERRUPTED, options):
        others = {*_TABLES, files.JAXPR, files.PLAN, files.INTERRUPTED}
        return {name for name in present if name in others or _OF_A_STAGE.fullmatch(name)}
    names = {name for name in present & {*records, *_TABLES} if is_cut_short(folder / name)}
    # The compile stage writes these and the jaxpr, unless it fails.
    if present & {*_TABLES, files.JAXPR} and not _TABLES.issubset(present - names):
        names.add(files.COMPILED)
    names |= {task.record for task in tasks if task.stage.name in forced}
    return names & present
