"""What every check of a step against a reference offers."""

import abc
from typing import NamedTuple

import jax

from rematlab.analysis.compiler import Compiled, compile_traced
from rematlab.cells.cell_step import CellStep
from rematlab.ir.jaxprs import equations
from rematlab.ir.pruning import live
from rematlab.measure.references.leaves import ByLeaf

# In float16, steps are left out until the loss scale has fallen far enough.
MAX_TRIES = 20


class Errors(NamedTuple):
    """The largest relative differences over some steps. None where nothing was compared."""

    gradient: float
    loss: float | None
    update: float | None = None


class Unchecked(Exception):
    """The two sides cannot be compared. The message says why."""


class Check(abc.ABC):
    """A cell's step, made to show its gradient, beside a reference that has no plan.

    Attributes:
        reference: Compiled, so that its memory is known before it runs.
        by_leaf: What `errors` found of single leaves.
        rounding_error: The relative error that it saw rounding alone explain, if it looked.
    """

    step: CellStep
    reference: Compiled
    by_leaf: ByLeaf
    rounding_error: float = 0

    def compile(self) -> Compiled:
        """Compile `step` for `errors`."""
        return compile_traced(self.step.traced, run_once=True)

    @abc.abstractmethod
    def errors(self, compiled: Compiled) -> Errors:
        """Run both sides, given what `compile` returned. Raises Unchecked."""

    def caveat(self) -> str:
        """How the checked step differs from the cell's, as the end of the column `grad_check`."""
        return ""


def is_random(traced: jax.stages.Traced) -> bool:
    """Whether a program draws random numbers."""
    return any(one.primitive.name == "random_bits" for one in equations(live(traced.jaxpr)))


def refuse_random(reference: jax.stages.Traced) -> None:
    """Raise Unchecked if a reference draws random numbers, since the step would draw others."""
    if is_random(reference):
        raise Unchecked("the model's randomness cannot be turned off")
