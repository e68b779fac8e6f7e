"""Times a step in this process."""

import functools
import math
import os
import time

import jax
import psutil

from rematlab.analysis.environment import environment_row
from rematlab.measure.turns import SharedState, in_turns
from rematlab.results.store import Row
from rematlab.runtime import host, process
from rematlab.spec.cell import Cell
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


def time_steps(cell: Cell, step: jax.stages.Compiled, state: Tree, batch: Tree) -> list[Row]:
    """One row for each timed step. Warm-up steps are run and dropped."""
    inputs = SharedState(state, batch)
    runs = [functools.partial(inputs.run, step)]
    in_turns(runs, 1, WARM_UP_S, MAX_STEPS)
    timed_at, busy = time.time(), _busy_seconds()
    times = in_turns(runs, MIN_STEPS, MIN_TIMED_S, MAX_STEPS)[:, 0].tolist()
    # Ranks on one workstation would count each other.
    shared = "REMATLAB_RANK" in os.environ
    other_load = (_busy_seconds() - busy) / len(host.cores()) / sum(times)
    pooled = jax.default_backend() != "cpu" or process.allocator() == "pooled"
    warnings = (
        [] if pooled else ["timed with the default allocator, which slows plans that keep more"]
    )
    if not math.isfinite(inputs.metrics["loss"]):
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
