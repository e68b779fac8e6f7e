"""What to say when no plan fits."""

from rematlab.analysis.compiler import Compiled
from rematlab.cells.state_sizes import state_row
from rematlab.cells.workload_step import WorkloadStep
from rematlab.spec.errors import NothingFits
from rematlab.spec.units import format_bytes


def nothing_fits(
    least: WorkloadStep, compiled: Compiled, budget_bytes: int, narrowed_by: str
) -> NothingFits:
    """The least that was found, what takes it, and the changes that would lower it most.

    Args:
        narrowed_by: Sentences on what kept plans out of the search.
    """
    cell, row, peak = least.cell, state_row(least), compiled.peak_bytes
    params, optimizer, gradients = (
        row[f"{part}_bytes"] for part in ("param", "optimizer", "gradient")
    )
    state = params + optimizer + gradients
    parts = {"parameters": params, "optimizer": optimizer, "gradients": gradients}
    parts["activations and workspace"] = rest = max(peak - state, 0)
    shards, is_split = max(cell.devices, 2), cell.layout.splits_weights
    changes = {
        f"sharding fsdp on {shards} devices": state * (1 - 1 / shards) * (not is_split),
        f"{2 * cell.devices} devices": state / 2 * is_split,
        "optimizer adafactor": optimizer * (cell.optimizer == "adamw" or optimizer > params),
        "param_dtype bfloat16": state / 2 * (cell.param_dtype == "float32"),
        "dtype bfloat16": rest / 2 * (cell.dtype == "float32"),
        "half the seq_len": rest / 2 * bool(cell.seq_len and not cell.model.fixed_length),
    }
    best = sorted((item for item in changes.items() if item[1] > 0), key=lambda item: -item[1])[:4]
    return NothingFits(
        f"no plan fits in {format_bytes(budget_bytes)}. The least found is {format_bytes(peak)} "
        f"({cell.plan.describe()}): "
        + ", ".join(f"{name} {format_bytes(size)}" for name, size in parts.items())
        + narrowed_by
        + ". What would help, by count: "
        + "; ".join(f"{change} saves up to {format_bytes(size)}" for change, size in best),
        cell.plan,
        peak,
    )
