"""All that can be known of a cell without running it."""

import math
import time
from typing import Any, NamedTuple

import jax

from rematlab.measure.environment import environment_row, environment_warnings
from rematlab.measure.flops import live, matmul_flops
from rematlab.measure.program import Program, peak_bytes, tree_bytes
from rematlab.measure.residuals import Parts
from rematlab.results.store import Row
from rematlab.spec.cell import Cell
from rematlab.spec.errors import quote
from rematlab.spec.plan import TENSOR_CLASSES, Plan
from rematlab.spec.units import format_bytes

# A policy counts as undone if the compiler delivers less than this share of the counted saving.
UNDONE_BELOW = 0.25


class Analysis(NamedTuple):
    """A cell's part of the summary, its saved tensors, and its step's jaxpr."""

    row: Row
    residuals: list[Row]
    jaxpr: Any


def without_recomputation(cell: Cell) -> Cell:
    """The same cell under the policy `none`."""
    return cell.replace(plan=Plan.named("none").replace(unroll=cell.plan.unroll))


def _on_device(residuals: list[Row]) -> int:
    return sum(row["bytes"] for row in residuals if row["memory"] == "device")


def _state_bytes(program: Program) -> Row:
    plan, state = program.cell.plan, program.state_shapes
    depths = [stack.layers for stack in program.workload.stacks]

    def size(tree: Any, one_layer: bool) -> int:
        if not one_layer:
            return tree_bytes(tree)
        layers = (tree_bytes(stack) // n for stack, n in zip(tree["stacks"], depths, strict=True))
        return tree_bytes(tree["outer"]) + max(layers)

    return {
        "params": sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(state.params)),
        "param_bytes": size(state.params, plan.streamed),
        "optimizer_bytes": size(state.opt_state, plan.streamed),
        "gradient_bytes": size(state.params, plan.updates_in_backward),
    }


def _unmatched(program: Program, parts: Parts) -> list[str]:
    plan, known = program.cell.plan, parts.names()
    asked = {name for rule in (plan, *plan.layers) for name in (*rule.save, *rule.offload)}
    depth = max(stack.layers for stack in program.workload.stacks)
    return [
        f"the name {quote(name)} matched nothing; this model has {', '.join(sorted(known))}"
        for name in sorted(asked - known - set(TENSOR_CLASSES))
    ] + [
        f"layers[{index}] matched none of the {depth} layers"
        for index, rule in enumerate(plan.layers)
        if not rule.indices(depth)
    ]


def _undone(plain: Program, parts: Parts, residuals: list[Row], temp: int) -> list[str]:
    """Compiles the plain step too, but only if this one is too large to have saved much."""
    plain_saved = _on_device(parts.saved(plain.cell.plan))
    saving = plain_saved - sum(row["bytes"] for row in residuals) - parts.one_layer_bytes()
    if saving < 0.2 * temp or temp < plain_saved - UNDONE_BELOW * saving:
        return []
    plain_temp = plain.traced.lower().compile().memory_analysis().temp_size_in_bytes
    if plain_temp - temp >= UNDONE_BELOW * saving:
        return []
    return [
        f"the compiler undid this policy: it takes {format_bytes(temp)} of temporaries, and "
        f"{format_bytes(plain_temp)} without recomputation"
    ]


def analyse(cell: Cell) -> Analysis:
    """Trace and compile a cell. Allocates none of its arrays."""
    program = Program(cell)
    lowered = program.traced.lower()
    start = time.perf_counter()
    stats = lowered.compile().memory_analysis()
    compile_s = time.perf_counter() - start

    plain_cell = without_recomputation(cell)
    plain = program if plain_cell == cell else Program(plain_cell)
    parts = Parts(program)
    residuals = parts.saved(cell.plan)
    jaxpr = live(program.traced.jaxpr)
    warnings = environment_warnings(cell) + _unmatched(program, parts)
    if plain is not program:
        warnings += _undone(plain, parts, residuals, stats.temp_size_in_bytes)
    row = environment_row(cell) | _state_bytes(program)
    row |= {
        "status": "compiled",
        "warnings": " | ".join(warnings) or None,
        "comparable": not (cell.plan.uses_host and row["platform"] == "cpu"),
        "model_flops": matmul_flops(live(plain.traced.jaxpr)),
        "executed_flops": matmul_flops(jaxpr),
        "saved_bytes": _on_device(residuals),
        "temp_bytes": stats.temp_size_in_bytes,
        "peak_bytes": peak_bytes(stats),
        "host_bytes": peak_bytes(stats, "host_"),
        "compile_s": compile_s,
    }
    if row["peak_bytes"] > row["budget_bytes"]:
        needed, budget = format_bytes(row["peak_bytes"]), format_bytes(row["budget_bytes"])
        row |= {"status": "oom", "reason": f"needs {needed} per device; the limit is {budget}"}
    return Analysis(row, residuals, jaxpr)
