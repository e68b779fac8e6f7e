"""Times a search's best plans against each other, where they can run on the devices here."""

from collections.abc import Sequence

from rematlab.analysis.host_budget import job_can_hold
from rematlab.progress import Say, heartbeat
from rematlab.runtime.exhaustion import is_out_of_memory
from rematlab.search.candidates import AnyStep, Source, Trial
from rematlab.turns import own_work, sharing_inputs, typical_seconds

RACE_S = 6
MAX_RACED_STEP_S = 10


def can_race(source: Source[AnyStep], trials: Sequence[Trial[AnyStep]]) -> bool:
    """Whether all of these trials can run here, and are quick enough to be run several times."""
    return (
        source.may_run
        and not source.target
        and all(
            trial.fits(source.capacity_bytes)
            and trial.candidate.step_s < MAX_RACED_STEP_S
            and job_can_hold(trial.compiled)
            for trial in trials
        )
    )


@own_work()
def race(trials: Sequence[Trial[AnyStep]], say: Say) -> list[float] | None:
    """Each trial's step time, from steps taken in turns. None if they run out of memory."""
    say(f"Timing {len(trials)} of them")
    try:
        with heartbeat("timing"):
            shared = sharing_inputs([trial.step.runnable(trial.compiled) for trial in trials])
            return typical_seconds(shared.runs, RACE_S, shared.prepare)
    except Exception as error:
        # The program's other arrays may have taken the room.
        if not is_out_of_memory(error):
            raise
    say("There is no room to time them, so the estimate decides")
    return None
