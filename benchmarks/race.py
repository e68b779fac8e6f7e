"""Times contenders in turns."""

import time

import numpy as np

from benchmarks.contenders import Contender
from rematlab.turns import Prepare, in_turns


def race(
    contenders: list[Contender], rounds: int, prepare: Prepare | None = None
) -> dict[str, np.ndarray]:
    """Each contender's time in each round, after one round of warm-up."""
    runs = [contender.run for contender in contenders]

    def before_each(index: int) -> None:
        if prepare:
            prepare(index)
        # The last library's threads spin for a while before they sleep.
        time.sleep(0.05)

    times = in_turns(runs, rounds + 1, before_each=before_each)[1:]
    return {contender.name: own for contender, own in zip(contenders, times.T, strict=True)}
