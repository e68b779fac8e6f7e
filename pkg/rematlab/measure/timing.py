"""Times a step in this process."""

import math
import os
import time
from typing import Any

import jax
import psutil

from rematlab.measure import host
from rematlab.measure.environment import environment_row
from rematlab.results.store import Row
from rematlab.spec.cell import Cell
from rematlab.train import ranks
from rematlab.workload import Tree

WARM_UP_S = 0.2
MIN_STEPS = 3
MIN_TIMED_S = 0.6
MAX_STEPS = 1000


def _busy_seconds() -> float:
    """CPU time that other processes, or the hypervisor, have taken from our cores."""
    per_core = psutil.cpu_times(percpu=True)
    fields = ("user", "nice", "system", "steal")
    ours = [per_core[core] for core in host.cores() if core < len(per_core)]
    return sum(getattr(core, f, 0) for core in ours for f in fields) - time.process_time()


def time_steps(cell: Cell, step: Any, state: Tree, batch: Tree) -> list[Row]:
    """One row for each timed step. Warm-up steps are run and dropped."""
    loss = None

    def run(steps: int, seconds: float) -> list[float]:
        nonlocal state, loss
        times: list[float] = []
        while len(times) < steps or (sum(times) < seconds and len(times) < MAX_STEPS):
            start = time.perf_counter()
            state, metrics = jax.block_until_ready(step(state, batch))
            # Agreeing on the slowest rank's time also lines the ranks up for the next step.
            times.append(ranks.largest(time.perf_counter() - start))
            loss = metrics["loss"]
        return times

    run(1, WARM_UP_S)
    timed_at, busy = time.time(), _busy_seconds()
    times = run(MIN_STEPS, MIN_TIMED_S)
    # Ranks on one workstation would count each other.
    shared = "REMATLAB_RANK" in os.environ
    other_load = (_busy_seconds() - busy) / len(host.cores()) / sum(times)
    pooled = jax.default_backend() != "cpu" or "mmap_max=0" in os.environ.get("GLIBC_TUNABLES", "")
    warnings = (
        [] if pooled else ["timed with the default allocator, which slows plans that keep more"]
    )
    if loss is None or not math.isfinite(loss):
        warnings.append("the loss was not finite after the timed steps")
    here = environment_row(cell)
    common = {
        "timed_at": timed_at,
        "load_1m": psutil.getloadavg()[0],
        "other_load": None if shared else min(max(other_load, 0), 1),
        "allocator": "pooled" if pooled else "default",
        **{key: here[key] for key in ("host", "device_kind", "cpu", "cores")},
        "warnings": " | ".join(warnings) or None,
    }
    return [common | {"step": i, "step_s": seconds} for i, seconds in enumerate(times, 1)]
