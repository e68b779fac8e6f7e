"""Checks that a cell computes the gradient of the plain step.

For our own models that is stock layers on one device with no plan. For a user's, see
own_model.py and own_step.py.
"""

import functools
import json
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import optax

from rematlab import ranks
from rematlab.analysis.compiler import Compiled, compile_traced
from rematlab.cells.function_step import StepProgram, StepScenario
from rematlab.cells.steps import model_of, step_of
from rematlab.cells.workload_step import WorkloadStep
from rematlab.ir.flops import live
from rematlab.ir.jaxprs import dtypes_in, equations
from rematlab.measure.leaves import ByLeaf, by_layer, differences, worst_leaf
from rematlab.measure.own_model import MAX_TRIES, Errors, OwnModelCheck
from rematlab.measure.own_step import OwnStepCheck
from rematlab.models.build import workload_of
from rematlab.remat.reversible import Reversing
from rematlab.remat.schedule import Backward, SideInputs
from rematlab.remat.stack import make_schedule
from rematlab.remat.store import Gradients
from rematlab.remat.trees import relative_error, zero_gradient
from rematlab.runtime.exhaustion import is_out_of_memory
from rematlab.spec.cell import Cell
from rematlab.spec.errors import Unsupported
from rematlab.spec.layout import Layout
from rematlab.spec.model import ModelSpec
from rematlab.spec.plan import Plan
from rematlab.spec.values import Row
from rematlab.train.optimizer import with_optimizer
from rematlab.train.passes import first_context, stack_contexts
from rematlab.workload import Tree

TOLERANCE = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
# The limit above is for a mean over all leaves, and a single one may be so many times further off.
LEAF_FACTOR = 5
# What rounding leaves of a gradient that is really zero, as a share of a typical leaf. That is a
# few last bits, and in float32, in which long sums are taken, the error of such a sum.
NOISE = {"float32": 1e-5, "float16": 4e-3, "bfloat16": 2e-2}

# Leaves the parameters alone and keeps the gradient as its state. Only an optimizer gets to see
# the gradient under every plan.
KEEP_GRADIENT = optax.GradientTransformation(
    lambda params: jax.tree.map(jnp.zeros_like, params),
    lambda grads, state, params=None: (jax.tree.map(jnp.zeros_like, grads), grads),
)


def plain_cell(cell: Cell) -> Cell:
    """What a cell is checked against."""
    return cell.laid_out(Layout()).replace(plan=Plan.named("none"), kernels="reference")


def _keeping_gradient(cell: Cell) -> WorkloadStep:
    return WorkloadStep(cell, with_optimizer(workload_of(cell), KEEP_GRADIENT))


def _gradient(
    program: WorkloadStep, step: jax.stages.Compiled, weights: Tree
) -> tuple[Tree, float]:
    state, batch = program.inputs(weights)
    for _ in range(MAX_TRIES):
        state, metrics = step(state, batch)
        if not metrics.get("overflowed", False):
            break
        # The same step again, and so the same dropout, under the lower loss scale.
        state = state.replace(step=state.step - 1)
    return ranks.whole(state.opt_state), float(metrics["loss"])


class Reference:
    """The plain step of a built-in model. Each part is made once, for all plans of a scenario."""

    def __init__(self, plain: Cell) -> None:
        self.program = _keeping_gradient(plain)

    @functools.cached_property
    def compiled(self) -> Compiled:
        """The step, with the gradient as its optimizer's state."""
        return compile_traced(self.program.traced, run_once=True)

    @functools.cached_property
    def weights(self) -> Tree:
        """The initial ones, on the host."""
        key = jax.random.key(0)
        draw = compile_traced(jax.jit(self.program.given.init).trace(key), run_once=True)
        return ranks.whole(draw.runnable()(key))

    @functools.cached_property
    def gradient_and_loss(self) -> tuple[Tree, float]:
        """At those weights, on the host."""
        return _gradient(self.program, self.compiled.runnable(), self.weights)


References = dict[Cell, Reference]
"""Those that were made so far, by their plain cell."""


class BuiltInCheck:
    """A cell's step and the plain one, each with the gradient as its optimizer's state.

    Attributes:
        program: The cell's step.
        reference: The plain step, traced.
        compiled_reference: The same, compiled.
        by_leaf: What `errors` found of single leaves.
    """

    by_leaf: ByLeaf

    def __init__(self, cell: Cell, references: References) -> None:
        if (plain := plain_cell(cell)) not in references:
            references[plain] = Reference(plain)
        self._plain, self.program = references[plain], _keeping_gradient(cell)
        self.reference, self.compiled_reference = self._plain.program.traced, self._plain.compiled

    def errors(self, step: jax.stages.Compiled) -> Errors:
        """Runs one step of the compiled `program`."""
        expected = self._plain.gradient_and_loss
        actual = _gradient(self.program, step, self._plain.weights)
        self.by_leaf = [("gradient", differences(by_layer(actual[0]), by_layer(expected[0])))]
        return Errors(*map(relative_error, actual, expected))


def _is_random(traced: jax.stages.Traced) -> bool:
    return any(one.primitive.name == "random_bits" for one in equations(live(traced.jaxpr)))


def _narrowest_dtype(program: WorkloadStep | StepProgram) -> str:
    """Of those in the step, since a user's model may choose its own."""
    dtypes = dtypes_in(live(program.traced.jaxpr)) & TOLERANCE.keys()
    return max(dtypes | {"float32"}, key=TOLERANCE.__getitem__)


def fault_in(errors: Errors, by_leaf: ByLeaf, dtype: str) -> str | None:
    """What is off by more than rounding in this dtype explains, if anything is."""
    tolerance = TOLERANCE[dtype]
    wholes = errors._asdict()
    found = [(name, error, tolerance) for name, error in wholes.items() if error is not None]
    for name, leaves in by_leaf:
        if leaves:
            leaf, error = worst_leaf(leaves, NOISE[dtype])
            found.append((f"{name} of {leaf}", error, LEAF_FACTOR * tolerance))
    for name, error, limit in found:
        if not error <= limit:
            return f"its {name} is off the plain step's by {error:.2g}; {limit:g} is allowed"
    return None


def _shrinking(cell: Cell) -> Iterator[Cell]:
    """The cell, then ever smaller ones on which its plan still does the same kind of thing."""
    plan, devices = cell.plan, cell.context_parallel
    unit = cell.batch_shards * (2 if plan.microbatches == "max" else plan.microbatches)
    shortest = 2 * max(n for n in (64, plan.mlp_chunks, plan.loss_chunks) if isinstance(n, int))
    while True:
        yield cell
        if cell.batch_size > unit:
            cell = cell.replace(batch_size=max(cell.batch_size // 4 // unit, 1) * unit)
        elif not cell.model.fixed_length and (own := (cell.seq_len or 0) // devices) >= shortest:
            cell = cell.replace(seq_len=own // 2 * devices)
        elif isinstance(cell.model, ModelSpec) and cell.model.layers > 2:
            fewer = {"layers": max(cell.model.layers // 4, 2)}
            fewer["dense_layers"] = min(cell.model.dense_layers, 1)
            cell = cell.replace(model=cell.model.replace(**fewer))
        else:
            return


Check = BuiltInCheck | OwnModelCheck | OwnStepCheck


def _check_of(cell: Cell, references: References) -> Check:
    if cell.model.family != "user":
        return BuiltInCheck(cell, references)
    model = model_of(cell)
    return (
        OwnStepCheck(cell, model) if isinstance(model, StepScenario) else OwnModelCheck(cell, model)
    )


def _fitting(check: Check, limit_bytes: int) -> jax.stages.Compiled | None:
    """The check's compiled step, if both that and the plain one fit."""
    if not check.compiled_reference.fits(limit_bytes):
        return None
    # A user's own step runs through its `jit`, which finds only the usual executable.
    step = compile_traced(check.program.traced, run_once=not isinstance(check, OwnStepCheck))
    return step.runnable() if step.fits(limit_bytes) else None


def reconstruction_error(program: WorkloadStep) -> float:
    """How far the input that `reversible` rebuilds is from the first stack's real input."""
    workload, stack = program.workload, program.workload.stacks[0]
    schedule = make_schedule(stack, program.cell.plan)
    assert isinstance(schedule, Reversing)

    @jax.jit
    def both(batch: Tree) -> tuple[Tree, Tree]:
        params = workload.init(jax.random.key(0))
        ctx = first_context(0, 0, jnp.arange(program.cell.batch_size))
        x, shared = workload.embed(params["outer"], batch, ctx)
        side = SideInputs(shared, stack_contexts(workload, ctx)[0])
        store = Gradients(params["stacks"][0], zero_gradient(params["stacks"][0]))
        y, tape = schedule.forward(store, x, side)
        state = Backward(store, zero_gradient(y), zero_gradient(shared))
        return schedule.rebuild(state, tape, side)[1], x

    return relative_error(*ranks.whole(both(program.inputs()[1])))


def check_gradients(
    cell: Cell, budget_bytes: int, capacity_bytes: int, references: References | None = None
) -> Row:
    """The summary's `grad_error` and `grad_check`, and the status `wrong` if it is too large.

    The check is made at the largest shape that fits, by the compiler and then in fact.
    """
    references = {} if references is None else references
    shapes = list(_shrinking(cell))
    # Accelerators round float32 matmuls to fewer bits by default, which would hide real errors.
    with jax.default_matmul_precision("highest" if cell.dtype == "float32" else None):
        for shape in shapes:
            # A tight memory_limit shrinks the check, but never cancels one that the device can run.
            limit = capacity_bytes if shape is shapes[-1] else min(budget_bytes, capacity_bytes)
            try:
                check = _check_of(shape, references)
                if step := _fitting(check, limit):
                    return _checked(cell, check, step)
            except Unsupported:
                # A user's own step, or its searched plan, may not hold at a smaller shape.
                if shape is shapes[0]:
                    raise
                break
            except (MemoryError, RuntimeError, ValueError) as error:
                # One rank alone may have run out, and cannot then go on without the others.
                if not is_out_of_memory(error) or jax.process_count() > 1:
                    raise
    return {"warnings": "gradients not checked: the plain step fits at no shape"}


def _checked(cell: Cell, check: Check, step: jax.stages.Compiled) -> Row:
    """The row of a cell, from a check that may be at a smaller shape."""
    is_own_step = isinstance(check, OwnStepCheck)
    if not is_own_step and _is_random(check.reference):
        return {"warnings": "gradients not checked: the model's randomness cannot be turned off"}
    errors, program = check.errors(step), check.program
    if errors is None:
        return {
            "warnings": "gradients not checked: no argument of a function under "
            "rematlab.checkpoint has a gradient that is finite and not zero"
        }
    row: Row = {"grad_error": errors.gradient, "grad_check": "full shape"}
    if errors.update is not None:
        row["update_error"] = errors.update
    if cell.plan.schedule == "reversible" and isinstance(program, WorkloadStep):
        row["reconstruction_error"] = reconstruction_error(program)
    if (shape := program.cell).scenario != cell.scenario:
        sizes = {
            "batch_size": shape.batch_size,
            "seq_len": shape.seq_len,
            "layers": getattr(shape.model, "layers", None),
        }
        row["grad_check"] = "reduced shape: " + ", ".join(f"{k} {v}" for k, v in sizes.items() if v)
        row["warnings"] = f"gradients checked at a {row['grad_check']}"
    if cell.model.family == "user" and not is_own_step and _is_random(step_of(shape).traced):
        row["grad_check"] += ", with the model's own dropout off"
    # Only the first rank is sent what a user's own step reports.
    own = fault_in(errors, check.by_leaf, _narrowest_dtype(program))
    reason = json.loads(ranks.text_of_first(json.dumps(own)))
    return row | {"status": "wrong", "reason": reason} if reason else row
