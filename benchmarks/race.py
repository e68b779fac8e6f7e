"""Times contenders in turns, so that the machine's drift falls on all alike."""

import os
import sys
import time

import numpy as np

from benchmarks.contenders import Contender
from rematlab.measure.supervisor import POOLED_ALLOCATOR


def use_pooled_allocator() -> None:
    """Start this program again with the allocator that the grid times with."""
    if os.environ.get("GLIBC_TUNABLES") != POOLED_ALLOCATOR:
        os.execve(sys.executable, sys.orig_argv, os.environ | {"GLIBC_TUNABLES": POOLED_ALLOCATOR})


def race(contenders: list[Contender], rounds: int) -> dict[str, np.ndarray]:
    """Each contender's time in each round, after one round of warm-up."""
    times: dict[str, list[float]] = {contender.name: [] for contender in contenders}
    for _ in range(rounds + 1):
        for contender in contenders:
            time.sleep(0.05)  # The last library's threads spin for a while before they sleep.
            start = time.perf_counter()
            contender.run()
            times[contender.name].append(time.perf_counter() - start)
    return {name: np.array(seconds[1:]) for name, seconds in times.items()}
