"""Checks a built-in model's step against stock layers on one device, without a plan."""

import functools

import jax
import jax.numpy as jnp
import optax

from rematlab import ranks
from rematlab.analysis.compiler import Compiled, compile_traced
from rematlab.cells.workload_step import WorkloadStep
from rematlab.measure.references.check import MAX_TRIES, Check, Errors, refuse_random
from rematlab.measure.references.leaves import by_layer, differences
from rematlab.models.build import workload_of
from rematlab.remat.trees import relative_error
from rematlab.spec.cell import Cell
from rematlab.spec.layout import Layout
from rematlab.spec.plan import Plan
from rematlab.train.optimizer import with_optimizer
from rematlab.workload import Tree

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


def _gradient(step: WorkloadStep, run: jax.stages.Compiled, weights: Tree) -> tuple[Tree, float]:
    state, batch = step.inputs(weights)
    for _ in range(MAX_TRIES):
        state, metrics = run(state, batch)
        if not metrics.get("overflowed", False):
            break
        # The same step again, and so the same dropout, under the lower loss scale.
        state = state.replace(step=state.step - 1)
    return ranks.whole(state.opt_state), float(metrics["loss"])


class Reference:
    """The plain step of a built-in model. Each part is made once, for all plans of a scenario."""

    def __init__(self, plain: Cell) -> None:
        self.step = _keeping_gradient(plain)

    @functools.cached_property
    def compiled(self) -> Compiled:
        """The step, with the gradient as its optimizer's state."""
        return compile_traced(self.step.traced, run_once=True)

    @functools.cached_property
    def weights(self) -> Tree:
        """The initial ones, on the host."""
        key = jax.random.key(0)
        draw = compile_traced(jax.jit(self.step.model.init).trace(key), run_once=True)
        return ranks.whole(draw.runnable()(key))

    @functools.cached_property
    def gradient_and_loss(self) -> tuple[Tree, float]:
        """At those weights, on the host."""
        return _gradient(self.step, self.compiled.runnable(), self.weights)


References = dict[Cell, Reference]
"""Those that were made so far, by their plain cell."""


class StockLayersCheck(Check):
    """Both steps keep the gradient as their optimizer's state, and start from the same weights."""

    step: WorkloadStep

    def __init__(self, cell: Cell, references: References) -> None:
        if (plain := plain_cell(cell)) not in references:
            references[plain] = Reference(plain)
        self._plain, self.step = references[plain], _keeping_gradient(cell)
        self.reference = self._plain.compiled

    def errors(self, compiled: Compiled) -> Errors:
        refuse_random(self._plain.step.traced)
        expected = self._plain.gradient_and_loss
        actual = _gradient(self.step, compiled.runnable(), self._plain.weights)
        self.by_leaf = [("gradient", differences(by_layer(actual[0]), by_layer(expected[0])))]
        return Errors(*map(relative_error, actual, expected))
