"""One round of a race: the steps of a scenario's plans, timed in turns in this process."""

import itertools
import math
import os
import time
from collections.abc import Iterator, Sequence

import jax
import numpy as np
import psutil

from rematlab.cells.environment import environment_row
from rematlab.results.ratio import log_ratio
from rematlab.runtime import host, process
from rematlab.spec.cell import Cell
from rematlab.spec.values import Row
from rematlab.turns import SharedInputs, in_turns, turns

WARM_UP_S = 0.2
MIN_TURNS = 3
MAX_TURNS = 1000
# A round times each plan for at least and usually at most so long, on average, unless steps are too
# slow for MIN_TURNS in that time. With few plans, the whole round may still take USUAL_S.
MIN_S_EACH = 0.6
USUAL_S_EACH = 1
USUAL_S = 8
# Fewer turns say too little about their own spread.
TURNS_TO_SETTLE = 8
# Two plans are settled once they are so many standard errors apart, or their ratio is this precise.
CLEAR_ERRORS = 5
PRECISE = 0.01
# On a noisy host a round goes on, up to this many times as long, until ratios are roughly known.
OVERTIME = 2
ROUGH = 0.03


def is_settled(seconds: np.ndarray, precision: float) -> bool:
    """Whether more turns would hardly change the order.

    Args:
        seconds: As `[turn, plan]`.
        precision: The standard error of a log ratio at which two close plans are left as a tie.
    """
    by_speed = seconds.T[np.argsort(np.log(seconds).mean(0))].tolist()
    for faster, slower in itertools.pairwise(by_speed):
        if len(seconds) < TURNS_TO_SETTLE:
            return False
        gap, variance = log_ratio(slower, faster)
        if math.sqrt(variance) > max(abs(gap) / CLEAR_ERRORS, precision):
            return False
    return True


def until_settled(source: Iterator[list[float]]) -> np.ndarray:
    """Takes turns until the order is settled or time is up. Returns seconds as `[turn, plan]`."""
    taken: list[list[float]] = []
    total_s = 0.0
    for turn in itertools.islice(source, MAX_TURNS):
        taken.append(turn)
        total_s += sum(turn)
        if len(taken) < MIN_TURNS or total_s < MIN_S_EACH * len(turn):
            continue
        usual_s = max(USUAL_S_EACH * len(turn), USUAL_S)
        next_would_end_s = total_s + total_s / len(taken)
        precision = PRECISE if next_would_end_s <= usual_s else ROUGH
        if next_would_end_s > OVERTIME * usual_s or is_settled(np.array(taken), precision):
            break
    return np.array(taken)


def _busy_seconds() -> float:
    """CPU time that other processes, or the hypervisor, have taken from our cores."""
    per_core = psutil.cpu_times(percpu=True)
    fields = ("user", "nice", "system", "steal")
    ours = [per_core[core] for core in host.cores() if core < len(per_core)]
    return sum(getattr(core, f, 0) for core in ours for f in fields) - time.process_time()


def _warnings(is_pooled: bool, loss: jax.Array | None) -> str | None:
    warnings = []
    if not is_pooled:
        warnings.append("timed with the default allocator, which slows plans that keep more")
    if loss is not None and not math.isfinite(loss):
        warnings.append("the loss was not finite after the timed steps")
    return " | ".join(warnings) or None


def time_round(
    cell: Cell, names: Sequence[str], shared: SharedInputs, seed: str
) -> list[list[Row]]:
    """For each step, a row for each turn, paired with the first step's. Warm-up is dropped.

    Args:
        cell: Any one of the scenario.
        names: Of the steps' cells.
        seed: Of the order within the turns.
    """
    in_turns(shared.runs, 1, WARM_UP_S, MAX_TURNS, before_each=shared.prepare)
    timed_at, busy_s = time.time(), _busy_seconds()
    seconds = until_settled(turns(shared.runs, shared.prepare, seed))
    other_load = (_busy_seconds() - busy_s) / len(host.cores()) / (time.time() - timed_at)
    is_pooled = jax.default_backend() != "cpu" or process.allocator() == "pooled"
    here = environment_row(cell)
    common = {
        "timed_at": timed_at,
        "load_1m": psutil.getloadavg()[0],
        # Ranks on one workstation would count each other.
        "other_load": None if "REMATLAB_RANK" in os.environ else min(max(other_load, 0), 1),
        "allocator": "pooled" if is_pooled else "default",
        "paired_with": names[0],
        **{key: here[key] for key in ("host", "device_kind", "cpu", "cores")},
    }
    records = []
    for index in range(len(names)):
        own = common | {"warnings": _warnings(is_pooled, shared.losses.get(index))}
        records.append(
            [
                own | {"step": number, "step_s": turn[index], "paired_step_s": turn[0]}
                for number, turn in enumerate(seconds.tolist(), 1)
            ]
        )
    return records
