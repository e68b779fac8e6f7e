"""Spreads the work on a large run over a few processes."""

import gc
import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

# With fewer cells, starting the processes takes longer than they save.
MIN_CELLS = 300
# A login node is shared.
MAX_PROCESSES = 4

Item = TypeVar("Item")
Result = TypeVar("Result")


def mapped(function: Callable[[Item], Result], items: Sequence[Item], cells: int) -> list[Result]:
    """`map`, for a run of so many cells."""
    count = min(len(items), os.cpu_count() or 1, MAX_PROCESSES)
    if count < 2 or cells < MIN_CELLS:
        return list(map(function, items))
    # The work makes many objects and little garbage.
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(count, context, gc.set_threshold, (200_000,)) as pool:
        return list(pool.map(function, items))
