"""All that can be known of a cell without running it."""

import contextlib
import functools
import math
from typing import NamedTuple

import jax
from jax.extend.core import Jaxpr

from rematlab.analysis.collectives import transfers
from rematlab.analysis.compiler import XLA_RECOMPUTES, Compiled, compile_traced
from rematlab.analysis.estimate.work import Work, work_of
from rematlab.analysis.hlo import Module
from rematlab.analysis.host_budget import host_budget_bytes, host_reason
from rematlab.analysis.roofline import step_s
from rematlab.analysis.step_reading import substituted
from rematlab.analysis.timeline import timeline
from rematlab.cells.caveats import as_computed, target_warnings
from rematlab.cells.environment import environment_row, environment_warnings
from rematlab.cells.estimate.speed import speed_columns
from rematlab.cells.estimate.step import kernels_of
from rematlab.cells.parameter_counts import parameter_counts
from rematlab.cells.residuals import Parts
from rematlab.cells.steps import settings_not_taken
from rematlab.cells.workload_step import WorkloadStep
from rematlab.ir.flops import Uncountable, live, matmul_flops, useful_flops
from rematlab.remat.rewrite import DOT_NAME
from rematlab.remat.stack import choices_of
from rematlab.remat.trees import floats, sum_dtype
from rematlab.spec.catalog import POLICIES
from rematlab.spec.cell import Cell
from rematlab.spec.errors import quote
from rematlab.spec.plan import BLOCK_INPUT, TENSOR_CLASSES, Plan
from rematlab.spec.units import format_bytes
from rematlab.spec.values import Row
from rematlab.train.update import microbatch_count
from rematlab.workload import Tree

# A policy counts as undone if the compiler delivers less than this share of the counted saving.
UNDONE_BELOW = 0.25
TIMELINE_ABOVE = 1.15


class Analysis(NamedTuple):
    """A cell's part of the summary, its saved tensors, its memory over a step, and its jaxpr."""

    row: Row
    residuals: list[Row]
    timeline: list[Row]
    jaxpr: Jaxpr


def plain_plan(plan: Plan) -> Plan:
    """The policy `none`, unrolled if this plan is: a loop may do work that unrolling drops."""
    return Plan.named("none").replace(unroll=plan.unroll)


def without_recomputation(program: WorkloadStep) -> WorkloadStep:
    """The same cell under the policy `none`."""
    return program.under(plain_plan(program.cell.plan))


class PlainStep:
    """A cell's step without recomputation, which all plans of its scenario are held against."""

    def __init__(self, program: WorkloadStep) -> None:
        self.program = program

    @functools.cached_property
    def temp_bytes(self) -> int | None:
        """By the compiler; None if that refuses the step."""
        return compile_traced(self.program.traced).temp_bytes

    @functools.cached_property
    def work(self) -> Work:
        """Its kernels, for the estimate of time."""
        return work_of(kernels_of(self.program).program)


PlainSteps = dict[Cell, PlainStep]
"""Those that were traced so far, by their cell."""


def _plain_step(program: WorkloadStep, compiled: Compiled, known: PlainSteps) -> PlainStep:
    cell = program.cell.replace(plan=plain_plan(program.cell.plan))
    if cell not in known:
        known[cell] = PlainStep(without_recomputation(program))
    if known[cell].program is program:
        known[cell].temp_bytes = compiled.temp_bytes
    return known[cell]


def _on_device(residuals: list[Row]) -> int:
    return sum(row["bytes"] for row in residuals if row["memory"] == "device")


def _shard_bytes(tree: Tree) -> int:
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def state_row(program: WorkloadStep, plan: Plan | None = None) -> Row:
    """The number of parameters, and the bytes on one device that follow from it."""
    plan, state = plan or program.cell.plan, program.train_step.state_shapes
    depths = [stack.layers for stack in program.workload.stacks]

    def size(tree: Tree, one_layer: bool) -> int:
        if not one_layer:
            return _shard_bytes(tree)
        layers = (_shard_bytes(stack) // n for stack, n in zip(tree["stacks"], depths, strict=True))
        return _shard_bytes(tree["outer"]) + max(layers)

    gradient = floats(state.params)
    if microbatch_count(plan, program.cell.batch_size // program.cell.batch_shards) > 1:
        gradient = jax.tree.map(lambda x: x.update(dtype=sum_dtype(x.dtype)), gradient)
    return {
        "layers": sum(depths),
        **parameter_counts(program.cell.model, state.params),
        "param_bytes": size(state.params, plan.streamed),
        "optimizer_bytes": size(state.opt_state, plan.streamed),
        "gradient_bytes": size(gradient, plan.updates_in_backward),
    }


def streamed_bytes(program: WorkloadStep) -> int:
    """What `streamed` keeps on the host for one device: the layers' weights and optimizer state."""
    state = program.train_step.state_shapes
    return _shard_bytes([state.params["stacks"], state.opt_state["stacks"]])


def _unmatched(program: WorkloadStep, parts: Parts) -> list[str]:
    plan = program.cell.plan
    asked = {name for rule in (plan, *plan.layers) for name in (*rule.save, *rule.offload)}
    asked -= {BLOCK_INPUT, *TENSOR_CLASSES}
    known = parts.names(numbered=any(map(DOT_NAME.fullmatch, asked))) if asked else []
    depth = max(stack.counted_layers for stack in program.workload.stacks)
    return [
        f"the name {quote(name)} matched nothing; this model has {', '.join([BLOCK_INPUT, *known])}"
        for name in sorted(asked - set(known))
    ] + [
        f"layers[{index}] matched none of the {depth} layers"
        for index, rule in enumerate(plan.layers)
        if not rule.indices(depth)
    ]


def _keeping_nothing(program: WorkloadStep, parts: Parts) -> list[str]:
    plan = program.cell.plan
    # MaxText's presets name a tensor that our own blocks never need, as docs/plans.md says.
    is_preset = plan.name in POLICIES and plan == Plan.named(plan.name)
    if is_preset and program.given.checks.built_in:
        return []
    choices = {choice for stack in program.workload.stacks for choice in choices_of(stack, plan)}
    return [
        f"the name {quote(name)} keeps nothing: the backward pass does not read that tensor"
        for name in sorted({name for choice in choices for name in parts.idle_names(choice, plan)})
    ]


def _undone(plain: PlainStep, parts: Parts, residuals: list[Row], temp: int) -> list[str]:
    """Compiles the plain step too, but only if this one is too large to have saved much."""
    plain_saved = _on_device(parts.saved(plain.program.cell.plan))
    saving = plain_saved - sum(row["bytes"] for row in residuals) - parts.one_layer_bytes()
    if saving < 0.2 * temp or temp < plain_saved - UNDONE_BELOW * saving:
        return []
    if plain.temp_bytes is None or plain.temp_bytes - temp >= UNDONE_BELOW * saving:
        return []
    return [
        f"the compiler undid this policy: it takes {format_bytes(temp)} of temporaries, and "
        f"{format_bytes(plain.temp_bytes)} without recomputation"
    ]


def compiled_row(cell: Cell, compiled: Compiled) -> tuple[Row, list[Row]]:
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
    is_plausible = all(p["live_bytes"] < TIMELINE_ABOVE * compiled.peak_bytes for p in curve)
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


def estimated_s(program: WorkloadStep, compiled: Compiled) -> float | None:
    """The step's time on its target; None without one, or if some of its work cannot be counted."""
    if program.cell.target and compiled.stats:
        with contextlib.suppress(Uncountable):
            cell = as_computed(program.cell, program.traced.jaxpr.jaxpr)
            return step_s(work_of(kernels_of(program).program), cell)
    return None


def analyse(
    program: WorkloadStep, compiled: Compiled | None = None, plain_steps: PlainSteps | None = None
) -> Analysis:
    """Compile a cell, unless that is done, and count its work. Allocates none of its arrays.

    Args:
        plain_steps: Give the cells of a scenario the same dict, which starts empty.
    """
    cell, jaxpr = program.cell, live(program.traced.jaxpr)
    compiled = compiled or compile_traced(program.traced)
    row, curve = compiled_row(cell, compiled)
    row |= state_row(program)
    ignored = settings_not_taken(cell, program.given)
    row["ignored"] = ", ".join(ignored) or None

    plain = _plain_step(program, compiled, {} if plain_steps is None else plain_steps)
    with program.tracing():
        parts = Parts(program)
        warnings = environment_warnings(cell) + target_warnings(as_computed(cell, jaxpr))
        warnings += _unmatched(program, parts) + _keeping_nothing(program, parts)
        residuals = parts.saved(cell.plan)
        row["saved_bytes"] = _on_device(residuals)
        if plain.program is not program and compiled.stats:
            warnings += _undone(plain, parts, residuals, row["temp_bytes"])
    try:
        plain_jaxpr = live(plain.program.traced.jaxpr)
        row["model_flops"] = matmul_flops(plain_jaxpr) or None
        row["useful_flops"] = useful_flops(plain_jaxpr) or None
        row["executed_flops"] = matmul_flops(jaxpr) or None
        if cell.target and compiled.stats:
            work = plain.work if plain.program is program else work_of(kernels_of(program).program)
            tokens = 0 if "seq_len" in ignored else cell.batch_size * (cell.seq_len or 0)
            useful = row["useful_flops"] or 0
            row |= speed_columns(work, plain.work, as_computed(cell, jaxpr), useful, tokens)
    except Uncountable as error:
        warnings.append(str(error))
    if stand_in := substituted(jaxpr):
        row["substituted"] = stand_in
    if row.get("xla_rematerialized"):
        warnings.append(XLA_RECOMPUTES)
    row["warnings"] = " | ".join(warnings) or None
    return Analysis(row | verdict(row, compiled), residuals, curve, jaxpr)
