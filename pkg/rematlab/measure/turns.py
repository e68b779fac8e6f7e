"""Times functions in turns, so that the machine's drift falls on all alike."""

import random
import time
from collections.abc import Callable, Sequence

import jax
import numpy as np

from rematlab.train import ranks
from rematlab.workload import Tree

Run = Callable[[], object]
"""Does some work once, and gives what must be waited for."""


def in_turns(
    runs: Sequence[Run],
    least_turns: int,
    least_s: float = 0,
    most_turns: int = 200,
    *,
    before_each: Callable[[], object] = lambda: None,
) -> np.ndarray:
    """Seconds as `[turn, run]`. In a turn each runs once, in a random order. Every rank calls this.

    Args:
        least_turns: It takes so many turns in any case.
        least_s: It takes more, up to `most_turns`, until they add up to so many seconds.
        before_each: Is called before each run, and not timed.
    """
    # A fixed seed gives all ranks the same order.
    order, total_s = random.Random(0), 0.0
    turns: list[list[float]] = []
    while len(turns) < least_turns or (total_s < least_s and len(turns) < most_turns):
        seconds = [0.0] * len(runs)
        for index in order.sample(range(len(runs)), len(runs)):
            before_each()
            start = time.perf_counter()
            jax.block_until_ready(runs[index]())
            # Agreeing on the slowest rank's time also lines the ranks up for the next run.
            seconds[index] = ranks.largest(time.perf_counter() - start)
        turns.append(seconds)
        total_s += sum(seconds)
    return np.array(turns)


class SharedState:
    """One state and batch for several compiled steps, so that all of them fit the device.

    Attributes:
        metrics: Those of the latest step.
    """

    def __init__(self, state: Tree, batch: Tree) -> None:
        self._state, self._batch = state, batch
        self.metrics: Tree = None

    def run(self, step: jax.stages.Compiled) -> Tree:
        """Take one step."""
        self._state, self.metrics = step(self._state, self._batch)
        return self._state, self.metrics

    def move_and_run(self, step: jax.stages.Compiled) -> Tree:
        """Take one step, after moving the state to where this step keeps it."""
        self._state = jax.device_put(self._state, step.input_shardings[0][0])
        return self.run(step)
