"""Checks that a cell computes the gradient of the plain step: stock layers, one device, no plan."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rematlab.measure.flops import equations, live
from rematlab.measure.program import Program, peak_bytes
from rematlab.models.build import workload_of
from rematlab.remat.reversible import Reversing
from rematlab.remat.rewrite import without_randomness
from rematlab.remat.schedule import Backward, Side
from rematlab.remat.stack import make_schedule
from rematlab.remat.store import Gradients
from rematlab.remat.trees import zero_gradient
from rematlab.results.store import Row
from rematlab.spec.cell import Cell
from rematlab.spec.model import ModelSpec
from rematlab.spec.plan import Plan
from rematlab.train import ranks
from rematlab.train.passes import stack_contexts
from rematlab.train.update import first_context
from rematlab.workload import Tree, map_parts

TOLERANCE = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}

# Leaves the parameters alone and keeps the gradient as its state. Only an optimizer gets to see
# the gradient under every plan.
KEEP_GRADIENT = optax.GradientTransformation(
    lambda params: jax.tree.map(jnp.zeros_like, params),
    lambda grads, state, params=None: (jax.tree.map(jnp.zeros_like, grads), grads),
)


def relative_error(actual: Tree, expected: Tree) -> float:
    """One norm over the whole tree, since some leaves (the key's bias) are nothing but noise."""
    difference = size = 0.0
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        difference, size = difference + np.square(a - b).sum(), size + np.square(b).sum()
    return math.sqrt(difference / size) if size else math.nan


def plain_cell(cell: Cell) -> Cell:
    """What a cell is checked against."""
    one_device = {"devices": 1, "sharding": "dp", "tensor_parallel": 1}
    return cell.replace(plan=Plan.named("none"), kernels="reference", **one_device)


def _program(cell: Cell) -> Program:
    """The cell's step, with the gradient as its optimizer's state and no randomness but ours."""
    workload = dataclasses.replace(workload_of(cell), optimizer=KEEP_GRADIENT)
    if cell.model.family == "user":
        stacks = tuple(
            dataclasses.replace(
                stack,
                block=map_parts(stack.block, without_randomness),
                enter=stack.enter and without_randomness(stack.enter),
            )
            for stack in workload.stacks
        )
        ends = {name: without_randomness(getattr(workload, name)) for name in ("embed", "head")}
        workload = dataclasses.replace(workload, stacks=stacks, **ends)  # type: ignore[arg-type]
    return Program(cell, workload)


def _primitives(program: Program) -> set[str]:
    return {equation.primitive.name for equation in equations(live(program.traced.jaxpr))}


def _tolerance(program: Program) -> float:
    """For the narrowest dtype in the step, since a user's model may choose its own."""
    made = equations(program.traced.jaxpr.jaxpr)
    dtypes = {str(getattr(var.aval, "dtype", "")) for equation in made for var in equation.outvars}
    return max(TOLERANCE.get(dtype, TOLERANCE["float32"]) for dtype in dtypes)


def _shrinking(cell: Cell) -> Iterator[Cell]:
    """The cell, then ever smaller ones on which its plan still does the same kind of thing."""
    plan = cell.plan
    unit = cell.batch_shards * (2 if plan.microbatches == "max" else plan.microbatches)
    shortest = 2 * max(n for n in (64, plan.mlp_chunks, plan.loss_chunks) if isinstance(n, int))
    while True:
        yield cell
        if cell.batch_size > unit:
            cell = cell.replace(batch_size=max(cell.batch_size // 4 // unit, 1) * unit)
        elif not cell.model.fixed_length and cell.seq_len and cell.seq_len >= shortest:
            cell = cell.replace(seq_len=cell.seq_len // 2)
        elif isinstance(cell.model, ModelSpec) and cell.model.layers > 2:
            cell = cell.replace(model=cell.model.replace(layers=max(cell.model.layers // 4, 2)))
        else:
            return


def _fitting(cell: Cell, budget_bytes: int, capacity_bytes: int) -> list[tuple[Program, Any]]:
    """Both steps, compiled, at the largest shape that fits; an empty list if there is none."""
    shapes = list(_shrinking(cell))
    for shape in shapes:
        # A tight memory_limit shrinks the check, but never cancels one that the device can run.
        limit = capacity_bytes if shape is shapes[-1] else min(budget_bytes, capacity_bytes)
        both = []
        for one in (plain_cell(shape), shape):
            program = _program(one)
            step = program.traced.lower().compile()
            if peak_bytes(step.memory_analysis()) > limit:
                break
            both.append((program, step))
        else:
            return both
    return []


def _gradient(program: Program, step: Any) -> tuple[Tree, float]:
    state, metrics = step(*program.inputs())
    return ranks.whole(state.opt_state), float(metrics["loss"])


def reconstruction_error(program: Program) -> float:
    """How far the input that `reversible` rebuilds is from the first stack's real input."""
    workload, stack = program.workload, program.workload.stacks[0]
    schedule = make_schedule(stack, program.cell.plan)
    assert isinstance(schedule, Reversing)

    @jax.jit
    def both(batch: Tree) -> tuple[Tree, Tree]:
        params = workload.init(jax.random.key(0))
        ctx = first_context(0, 0, jnp.arange(program.cell.batch_size))
        x, shared = workload.embed(params["outer"], batch, ctx)
        side = Side(shared, stack_contexts(workload, ctx)[0])
        store = Gradients(params["stacks"][0], zero_gradient(params["stacks"][0]))
        y, _ = schedule.forward(store, x, side)
        state = Backward(store, zero_gradient(y), zero_gradient(shared))
        return schedule.rebuild(state, y, side)[1], x

    return relative_error(*ranks.whole(both(program.inputs()[1])))


def check_gradients(cell: Cell, budget_bytes: int, capacity_bytes: int) -> Row:
    """The summary's `grad_error` and `grad_check`, and the status `wrong` if it is too large."""
    # Accelerators round float32 matmuls to fewer bits by default, which would hide real errors.
    with jax.default_matmul_precision("highest" if cell.dtype == "float32" else None):
        both = _fitting(cell, budget_bytes, capacity_bytes)
        if not both:
            return {"warnings": "gradients not checked: the plain step fits at no shape"}
        if "random_bits" in _primitives(both[0][0]):
            return {
                "warnings": "gradients not checked: the model's randomness cannot be turned off"
            }
        (expected, expected_loss), (actual, loss) = (_gradient(*one) for one in both)
        program = both[1][0]
        row: Row = {"grad_error": relative_error(actual, expected), "grad_check": "full shape"}
        if cell.plan.schedule == "reversible":
            row["reconstruction_error"] = reconstruction_error(program)
    if (shape := program.cell) != cell:
        sizes = {
            "batch_size": shape.batch_size,
            "seq_len": shape.seq_len,
            "layers": getattr(shape.model, "layers", None),
        }
        row["grad_check"] = "reduced shape: " + ", ".join(f"{k} {v}" for k, v in sizes.items() if v)
        row["warnings"] = f"gradients checked at a {row['grad_check']}"
    if cell.model.family == "user" and "random_bits" in _primitives(Program(shape)):
        row["grad_check"] += ", with the model's own dropout off"
    tolerance = _tolerance(program)
    errors = {"gradient": row["grad_error"], "loss": relative_error(loss, expected_loss)}
    for name, error in errors.items():
        if not error <= tolerance:
            reason = f"its {name} is off the plain step's by {error:.2g}; {tolerance:g} is allowed"
            return row | {"status": "wrong", "reason": reason}
    return row
