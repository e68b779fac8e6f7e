"""One cell's row, with the tensors that it saves and recomputes: what `inspect` gives for it."""

from rematlab.analysis.compiler import compile_traced
from rematlab.analysis.inspection import Inspection
from rematlab.analysis.step_reading import StepReading
from rematlab.cells.analysis import analyse, without_recomputation
from rematlab.cells.function_analysis import analyse_step
from rematlab.cells.function_step import StepProgram
from rematlab.cells.residuals import Parts
from rematlab.cells.steps import step_of
from rematlab.cells.workload_step import WorkloadStep
from rematlab.ir.flops import live
from rematlab.progress import heartbeat
from rematlab.results.cell_row import settings_row
from rematlab.results.cell_text import cell_blocks, ignored_in
from rematlab.spec.cell import Cell
from rematlab.spec.errors import InputError
from rematlab.spec.plan import AUTO
from rematlab.spec.values import Row


def _recomputed(plain: WorkloadStep, saved: list[Row]) -> list[Row]:
    with plain.tracing():
        every = Parts(plain).saved(plain.cell.plan)
    kept = {(tensor["part"], tensor["name"], tensor["source"]) for tensor in saved}
    return [
        tensor
        for tensor in every
        if tensor["part"].startswith("stack")
        and (tensor["part"], tensor["name"], tensor["source"]) not in kept
    ]


def facts_of(cell: Cell, with_jaxpr: bool = False) -> Row:
    """Compiles the cell, and runs nothing."""
    if cell.plan == AUTO:
        raise InputError("--policy: auto is a search. Run `rematlab plan -o FILE`, and name that")
    with heartbeat("compiling"):
        return _facts(cell, with_jaxpr)


def _facts(cell: Cell, with_jaxpr: bool) -> Row:
    program = step_of(cell)
    plain: WorkloadStep | StepProgram
    if isinstance(program, StepProgram):
        row, saved, _, jaxpr = analyse_step(program, compile_traced(program.traced))
        plain = program.without_recomputation()
        unchanged = program.scenario.step.under(None).traced
        plain_temp = row["temp_bytes"] if plain is program else compile_traced(unchanged).temp_bytes
        wraps = StepReading(unchanged).wraps(plain_temp, cell.devices)
        row |= {"saved": saved, "by_hand": list(map(str, wraps))}
    else:
        row, saved, _, jaxpr = analyse(program)
        plain = without_recomputation(program)
        row |= {"saved": saved, "recomputed": _recomputed(plain, saved)}
    if with_jaxpr:
        row |= {"jaxpr": str(jaxpr), "jaxpr_without_recomputation": str(live(plain.traced.jaxpr))}
    return settings_row(cell) | row | dict.fromkeys(ignored_in(row))


def inspect_cell(cell: Cell) -> Inspection:
    facts = facts_of(cell)
    columns = ("temp_bytes", "host_bytes", "budget_bytes", "argument_bytes", "gradient_bytes")
    return Inspection(
        facts["device_kind"],
        facts["peak_bytes"],
        flops=facts.get("executed_flops"),
        saved=facts.get("saved", []),
        fits=facts["status"] == "compiled",
        by_hand=facts.get("by_hand", []),
        warnings=facts["warnings"].split(" | ") if facts["warnings"] else [],
        substituted=facts.get("substituted"),
        _shown=cell_blocks(cell, facts),
        **{name: facts.get(name) for name in columns},
    )
