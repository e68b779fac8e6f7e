"""Measures a cell's memory and time."""

import gc
import math

import numpy as np

from rematlab.cells.workload_step import WorkloadStep
from rematlab.spec.units import format_bytes
from rematlab.turns import in_turns, sharing_inputs
from rematlab.verify.checks.attention import fused_calls
from rematlab.verify.checks.caching import share_compiled
from rematlab.verify.checks.peaks import Peak, peak_of
from rematlab.verify.items import Record, Skip, Workspace, judged
from rematlab.verify.sizes import cells_for

MIN_TURNS, LEAST_S = 3, 1
# Of the bytes that the compiler puts on the host, at least this share must leave the device.
LEAST_SAVING = 0.25


def measure(workspace: Workspace, name: str) -> Record:
    """Fails if the step raises or its loss is not finite. Predictions are judged elsewhere."""
    device = workspace.needed_device()
    share_compiled(workspace)
    cell = cells_for(device)[name]
    # No array of the last cell may count towards this one's peak.
    gc.collect()
    step = WorkloadStep(cell)
    compiled = step.compiled
    ready = step.runnable(compiled)
    peak = peak_of(cell, ready)

    shared = sharing_inputs([ready])
    in_turns(shared.runs, 1, before_each=shared.prepare)
    seconds = in_turns(shared.runs, MIN_TURNS, LEAST_S, before_each=shared.prepare)
    step_s, loss = float(np.median(seconds)), float(np.asarray(shared.losses[0]))
    if math.isfinite(loss):
        detail = f"it took {peak.describe()}"
    else:
        detail = f"the loss is {loss} after {len(seconds) + 1} steps"
    return judged(
        math.isfinite(loss),
        detail,
        **peak._asdict(),
        step_s=step_s,
        fused_attention=fused_calls(compiled.hlo_text()) > 0,
        peak_bytes=compiled.peak_bytes,
        host_bytes=compiled.host_bytes,
        compile_s=compiled.compile_s,
    )


def memory_falls(workspace: Workspace, moved_cell: str, kept_cell: str) -> Record:
    """Whether moving tensors to the host took less of the device than keeping them there."""
    if workspace.needed_device().is_cpu:
        raise Skip("a CPU's memory is the host's, so nothing can leave it")
    records = [workspace.needed(f"cells/{name}") for name in (moved_cell, kept_cell)]
    moved, kept = (Peak(one["measured_peak_bytes"], one["at_most_bytes"]) for one in records)
    if moved.at_most_bytes is None:
        raise Skip("this system does not tell a step's peak")
    # If the other's peak is hidden, it was no higher than an earlier one, and no fall was seen.
    saving = (kept.measured_peak_bytes or 0) - moved.at_most_bytes
    on_host = records[0]["host_bytes"] or 0
    detail = (
        f"with {format_bytes(on_host)} on the host, the device held {moved.describe()}; "
        f"with nothing there, {kept.describe()}"
    )
    return judged(on_host > 0 and saving >= LEAST_SAVING * on_host, detail)
