"""One cell's row from its jaxpr alone: what `rematlab estimate` and `compile: false` give."""

import functools
from typing import NamedTuple

from rematlab.analysis.estimate.fusion import Fused
from rematlab.analysis.estimate.memory import peak
from rematlab.analysis.estimate.work import Work, work_of
from rematlab.analysis.host_budget import host_budget_bytes, host_reason
from rematlab.analysis.offloading import check_offloading
from rematlab.analysis.step_reading import StepReading
from rematlab.cells.analysis import plain_plan, state_row
from rematlab.cells.caveats import as_computed, target_warnings
from rematlab.cells.environment import environment_row
from rematlab.cells.estimate.speed import speed_columns
from rematlab.cells.estimate.step import abstract_model, abstract_step, kernels_of
from rematlab.cells.function_step import StepProgram
from rematlab.cells.steps import settings_not_taken
from rematlab.cells.workload_step import WorkloadStep
from rematlab.ir.flops import Uncountable, live, matmul_flops, useful_flops
from rematlab.spec.cell import Cell
from rematlab.spec.errors import Unsupported
from rematlab.spec.units import format_bytes
from rematlab.spec.values import Row

# Nine in ten estimates of memory are within this of the compiler's figure; see docs/estimate.md.
MEMORY_ERROR = 0.15
# With experts, the compiler's figure has been up to this much higher.
EXPERTS_MEMORY_ERROR = 0.32


class _Counted(NamedTuple):
    """All of a step's FLOPs, the useful ones, and its kernels."""

    flops: float
    useful_flops: float
    work: Work


def _counted(program: WorkloadStep | StepProgram, kernels: Fused | None = None) -> _Counted:
    jaxpr, work = live(program.traced.jaxpr), work_of((kernels or kernels_of(program)).program)
    return _Counted(matmul_flops(jaxpr), useful_flops(jaxpr), work)


@functools.lru_cache(maxsize=64)
def _counted_plain(plain: Cell) -> _Counted:
    return _counted(abstract_step(plain))


def _speed(cell: Cell, own: _Counted, computed: Cell, ignored: list[str]) -> Row:
    none = plain_plan(cell.plan)
    plain = own if cell.plan == none else _counted_plain(cell.replace(plan=none))
    tokens = 0 if "seq_len" in ignored else cell.batch_size * (cell.seq_len or 0)
    return {
        "model_flops": plain.flops or None,
        "useful_flops": plain.useful_flops or None,
        "executed_flops": own.flops or None,
        **speed_columns(own.work, plain.work, computed, plain.useful_flops, tokens),
    }


def _verdict(row: Row) -> Row:
    needed, budget = row["estimated_peak_bytes"], row["budget_bytes"]
    if needed > budget:
        sizes = f"about {format_bytes(needed)} per device; the limit is {format_bytes(budget)}"
        return {"status": "oom", "reason": f"by the estimate, needs {sizes}"}
    if row["estimated_host_bytes"] > row["host_budget_bytes"]:
        reason = host_reason(row["estimated_host_bytes"], row["host_budget_bytes"])
        return {"status": "oom", "reason": f"by the estimate, {reason}"}
    return {"status": "estimated"}


def _doubts(row: Row, cell: Cell) -> list[str]:
    """A warning, if the estimate's error could turn the verdict."""
    error = EXPERTS_MEMORY_ERROR if cell.has_experts else MEMORY_ERROR
    if abs(row["budget_bytes"] / row["estimated_peak_bytes"] - 1) > error:
        return []
    return [
        f"the peak is within {error:.0%} of the limit, and the estimate can be further off; "
        "compile the cell to know whether it fits"
    ]


def estimated_row(cell: Cell) -> Row:
    """Traces the step on devices that need no compiler. Raises Unsupported as compiling would."""
    if not cell.target:
        raise Unsupported("target: an estimate is for an accelerator. Name one, such as h100")
    cell.target.topology(cell.devices, cell.devices_per_host)
    model = abstract_model(cell)
    program, ignored = abstract_step(cell, model), settings_not_taken(cell, model)
    if cell.target.platform == "gpu":
        check_offloading(live(program.traced.jaxpr))
    computed = as_computed(cell, program.traced.jaxpr.jaxpr)
    row, warnings = environment_row(cell), target_warnings(computed)
    if isinstance(program, WorkloadStep):
        row |= state_row(program)
    else:
        warnings += StepReading(program.traced).donation_warnings()
    try:
        kernels = kernels_of(program)
        row |= _speed(cell, _counted(program, kernels), computed, ignored)
    except Uncountable as error:
        kernels = kernels_of(program, at_least=True)
        warnings.append(f"no step time: {error}")
    row |= {
        "estimated_peak_bytes": peak(kernels).bytes,
        "estimated_host_bytes": peak(kernels, on_host=True).bytes,
        "host_budget_bytes": host_budget_bytes(cell),
        "ignored": ", ".join(ignored) or None,
        "comparable": True,
    }
    return row | _verdict(row) | {"warnings": " | ".join(warnings + _doubts(row, cell)) or None}
