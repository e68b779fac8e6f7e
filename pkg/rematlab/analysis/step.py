"""The one thing that analysis, search and measuring work on: a step under a plan."""

import abc

import jax

from rematlab.analysis.compiler import Compiled
from rematlab.spec.plan import Plan
from rematlab.spec.target import Target
from rematlab.turns import Runnable


class Step(abc.ABC):
    """A function with the shapes of its arguments, traced under one plan. It allocates nothing.

    Our train step for a Workload is one, and so is any function of the user's.

    Attributes:
        target: The absent hardware that it is traced for, or None for the devices that are here.
        devices: How many it runs on.
    """

    plan: Plan
    traced: jax.stages.Traced
    target: Target | None
    devices: int

    @abc.abstractmethod
    def under(self, plan: Plan) -> "Step":
        """The same step under another plan. Raises Unsupported if it cannot run under that."""

    @abc.abstractmethod
    def runnable(self, compiled: Compiled) -> Runnable:
        """The step as it can be timed, given what the compiler made of `traced`."""

    @abc.abstractmethod
    def estimated_s(self, compiled: Compiled) -> float | None:
        """Its time by the roofline, or None if some of its work cannot be counted."""
