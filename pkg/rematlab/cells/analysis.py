"""All that can be known of a cell without running it."""

from typing import NamedTuple

from jax.extend.core import Jaxpr

from rematlab.analysis.collectives import transfers
from rematlab.analysis.compiler import XLA_RECOMPUTES, Compiled
from rematlab.analysis.hlo import Module
from rematlab.analysis.host_budget import host_reason
from rematlab.analysis.jaxpr_counts import substituted
from rematlab.analysis.timeline import timeline
from rematlab.cells.caveats import target_warnings
from rematlab.cells.cell_step import CellStep, plain_plan
from rematlab.cells.environment import environment_row, environment_warnings, host_budget_bytes
from rematlab.cells.estimate.speed import flop_columns
from rematlab.cells.steps import settings_not_taken
from rematlab.ir.flop_rules import Uncountable
from rematlab.spec.cell import Cell
from rematlab.spec.units import format_bytes
from rematlab.spec.values import Row

# A timeline that rises to this many times the compiler's peak was misread.
MAX_TIMELINE_RATIO = 1.15

PlainSteps = dict[Cell, CellStep]
"""The steps without recomputation that were traced so far, by their cell."""


class Analysis(NamedTuple):
    """A cell's part of the summary, its saved tensors, its memory over a step, and its jaxpr."""

    row: Row
    residuals: list[Row]
    timeline: list[Row]
    jaxpr: Jaxpr


def without_recomputation(step: CellStep, known: PlainSteps) -> CellStep:
    """The same cell's step under the policy `none`, which is added to `known` if it is new."""
    cell = step.cell.replace(plan=plain_plan(step.plan))
    if cell == step.cell or cell not in known:
        known[cell] = step.under(cell.plan)
    return known[cell]


def _compiled_row(cell: Cell, compiled: Compiled) -> tuple[Row, list[Row]]:
    """The columns and the timeline that come from the environment and the compiled program."""
    row = environment_row(cell) | {
        "status": "compiled",
        "peak_bytes": compiled.peak_bytes,
        "compile_s": compiled.compile_s,
        "host_budget_bytes": host_budget_bytes(cell),
    }
    row["comparable"] = not (cell.plan.uses_host and row["platform"] == "cpu")
    if not compiled.stats:
        return row, []
    module = Module(compiled.hlo_text())
    sent = transfers(module, cell.devices)
    row |= {
        "argument_bytes": compiled.stats.argument_size_in_bytes,
        "temp_bytes": compiled.temp_bytes,
        "host_bytes": compiled.host_bytes,
        "collective_bytes": None if sent is None else round(sum(one.bytes for one in sent)),
        "xla_rematerialized": module.rematerialized,
    }
    curve = timeline(module, compiled.peak_bytes - compiled.stats.temp_size_in_bytes)
    # It is read from text, and may miss that two tensors share memory. Then it is better left out.
    is_plausible = all(p["live_bytes"] < MAX_TIMELINE_RATIO * compiled.peak_bytes for p in curve)
    return row, curve if is_plausible else []


def verdict(row: Row, compiled: Compiled) -> Row:
    """The status and reason of a cell that does not fit its device or host; else nothing."""
    if compiled.fits(row["budget_bytes"]):
        on_host, host_budget = compiled.host_bytes or 0, row["host_budget_bytes"]
        if on_host <= host_budget:
            return {}
        return {"status": "oom", "reason": host_reason(on_host, host_budget)}
    limit = (
        row["budget_bytes"] if compiled.stats else min(row["budget_bytes"], row["capacity_bytes"])
    )
    needed, budget = format_bytes(row["peak_bytes"]), format_bytes(limit)
    reason = f"needs {needed} per device; the limit is {budget}"
    if compiled.refusal and row["peak_bytes"] <= limit:
        reason = f"the compiler ran out of the device's memory: {compiled.refusal}"
    return {"status": "oom", "reason": reason}


def analyse(step: CellStep, plain_steps: PlainSteps | None = None) -> Analysis:
    """Compile a cell's step, and count its work. Allocates none of its arrays.

    Args:
        plain_steps: Give the cells of a scenario the same dict, which starts empty.
    """
    cell = step.cell
    row, curve = _compiled_row(cell, step.compiled)
    plain = without_recomputation(step, {} if plain_steps is None else plain_steps)
    saved = step.saved(plain)
    row |= step.state_columns() | saved.columns
    row["ignored"] = ", ".join(settings_not_taken(cell, step.model)) or None
    warnings = environment_warnings(cell) + target_warnings(step.computed_cell)
    warnings += saved.warnings + step.argument_warnings()
    try:
        row |= flop_columns(step, plain)
        if cell.target:
            row |= step.time_columns(plain)
    except Uncountable as error:
        row = dict.fromkeys(("model_flops", "useful_flops", "executed_flops")) | row
        warnings.append(step.uncountable_warning(error))
    if stand_in := substituted(step.jaxpr):
        row["substituted"] = stand_in
    if row.get("xla_rematerialized"):
        warnings.append(XLA_RECOMPUTES)
    row["warnings"] = " | ".join(warnings) or None
    return Analysis(row | verdict(row, step.compiled), saved.tensors, curve, step.jaxpr)
