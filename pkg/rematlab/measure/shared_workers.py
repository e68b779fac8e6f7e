"""Gets a task's records for cells of one scenario: from one process if it can, whoever fails."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from rematlab.measure import supervisor
from rematlab.measure.stage_table import Stage, Task
from rematlab.measure.supervisor import FAULTS, Entry, Job, News
from rematlab.results import files
from rematlab.results.store import read_rows
from rematlab.runtime.files import names_in
from rematlab.runtime.locks import record_lock
from rematlab.spec.plan import BASELINE

POLL_S = 0.5


def _has_times(entry: Entry) -> bool:
    return entry.is_done and "step_s" in read_rows(entry.record)[0]


def _try_together(stage: Stage, entries: list[Entry], job: Job) -> None:
    """A failure leaves no record, since it does not say whose it is."""
    with suppress(*FAULTS):
        supervisor.run_worker(stage, entries, job)


def _alone_if_left(stage: Stage, entry: Entry, job: Job) -> News:
    try:
        if not entry.is_done:
            supervisor.run_alone(stage, entry, job)
        return supervisor.news(stage, entry)
    except FAULTS as error:
        return News(str(error), error)


def _news_of_one_process(stage: Stage, waiting: list[Entry], job: Job) -> Iterator[News]:
    """Tells of each cell as soon as it is done, and takes it out of `waiting`."""
    attempt = threading.Thread(target=_try_together, args=(stage, waiting[:], job), daemon=True)
    attempt.start()
    while attempt.is_alive():
        attempt.join(POLL_S)
        while waiting and waiting[0].is_done:
            yield _alone_if_left(stage, waiting.pop(0), job)


def _one_after_another(stage: Stage, entries: list[Entry], job: Job) -> Iterator[News]:
    waiting = [entry for entry in entries if not entry.is_done]
    if len(waiting) > 1 and stage.can_share_a_process(waiting[0].cell):
        yield from _news_of_one_process(stage, waiting, job)
    for entry in waiting:
        yield _alone_if_left(stage, entry, job)


def _race(stage: Stage, entries: list[Entry], job: Job) -> Iterator[News]:
    """All at once. Failing that, each beside one that is known to run, and at last alone."""
    entries = sorted(entries, key=lambda entry: entry.cell.plan.name != BASELINE)
    waiting = [entry for entry in entries if not entry.is_done]
    # Racing beside a cell that has this round's times ties the new ones to all the earlier ones.
    partner = next(filter(_has_times, entries), None)
    # One that hung or was killed in an earlier round would only hold the others up again.
    sound = [one for one in waiting if files.INTERRUPTED not in names_in(one.record.parent)]
    together = [partner, *sound] if partner else sound
    if len(together) > 1:
        _try_together(stage, together, job)
        if not all(entry.is_done for entry in together):
            yield News(
                f"{stage.name:8}a race of {len(together)} policies failed; trying them apart"
            )
    for entry in waiting:
        if partner and entry in sound and not entry.is_done and len(together) > 2:
            _try_together(stage, [partner, entry], job)
        yield _alone_if_left(stage, entry, job)
        if not partner and entry in sound and _has_times(entry):
            partner = entry


def supervise(task: Task, folders: list[Path], job: Job) -> Iterator[News]:
    """Write a task's record in those of a scenario's folders that lack it.

    There is news of each cell that a worker ran for.
    """
    with ExitStack() as locks:
        # A job that outlived a killed run may be making the same records. Locks are taken in one
        # order, so that two jobs never each hold what the other waits for.
        for folder in sorted(folders):
            if task.record not in names_in(folder):
                locks.enter_context(record_lock(folder / task.record))
        entries = [entry for folder in folders if (entry := supervisor.entry_of(task, folder))]
        yield from (_race if task.stage.is_a_race else _one_after_another)(task.stage, entries, job)
