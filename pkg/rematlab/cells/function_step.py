"""A cell whose model is a step of the user's own, with the shapes and the data to run it on."""

import dataclasses
import functools

import jax

from rematlab.absent_platform import tracing_for
from rematlab.analysis.compiler import compile_traced
from rematlab.analysis.function_step import Call, FunctionStep
from rematlab.analysis.jittable import Arguments
from rematlab.models.own_step import OwnStep, check_call
from rematlab.remat.cut.checkpoint import Watch
from rematlab.remat.cut.objects import NnxObjects, with_static, without_static
from rematlab.remat.cut.segments import check_applies, keeps_all
from rematlab.remat.cut.stored import OtherFunction
from rematlab.remat.rewrite import with_placements_kept
from rematlab.spec.cell import Cell
from rematlab.spec.errors import InputError, Unsupported
from rematlab.spec.plan import Plan
from rematlab.spec.units import count_of
from rematlab.workload import Tree


class StepScenario:
    """The step and its arguments, for all plans of one scenario.

    `make_args` is traced once. A second trace could give other optimizers and functions inside the
    arguments, and JAX would then compile the step again.

    Attributes:
        step: On the arguments' shapes.
    """

    def __init__(self, cell: Cell, own: OwnStep, *, is_abstract: bool = False) -> None:
        for key in ("context_parallel", "expert_parallel"):
            if getattr(cell, key) > 1:
                raise Unsupported(f"{key}: a from_step model's own code shards it. Remove this")
        self._cell, self._own = cell, own
        self._make = jax.jit(with_placements_kept(self._arrays))
        with tracing_for(cell.target):
            traced = self._make.trace()
        shapes = jax.tree.map(lambda x: x.update(sharding=None), traced.out_info)
        if cell.devices > 1:
            shardings = compile_traced(traced).runnable().output_shardings
            shapes = jax.tree.map(
                lambda x, to: x.update(sharding=to) if to.num_devices > 1 else x, shapes, shardings
            )
        step = Call.of(own.step, self._joined(shapes), cell.target)
        self.step = dataclasses.replace(step, is_abstract=is_abstract, make_inputs=self.inputs)

    def _arrays(self) -> Tree:
        made = self._own.make_args(jax.random.key(0), self._cell.batch_size)
        if not isinstance(made, tuple | list):
            raise InputError(
                f"make_args: gives a {type(made).__name__}. Give a tuple of the step's arguments"
            )
        check_call("step", self._own.step, len(made), "make_args must give one for each parameter")
        arrays, self._join = NnxObjects(tuple(made)).split()
        return with_static(arrays, arrays_only=True)

    def _joined(self, arrays: Tree) -> tuple[Tree, ...]:
        return self._join(without_static(arrays)).tree

    def inputs(self) -> Arguments:
        """New arguments on the devices, which are always the same ones."""
        arrays = jax.block_until_ready(self._make())
        return self.step.jittable.prepared(self._joined(arrays), {})[0]


class StepProgram:
    """One cell's step. Allocates nothing until `scenario.inputs` is called."""

    def __init__(self, cell: Cell, scenario: StepScenario, watch: Watch | None = None) -> None:
        self.cell, self.scenario = cell, scenario
        check_applies(cell.plan)
        try:
            self.attempt: FunctionStep = scenario.step.under(cell.plan, watch)
        except OtherFunction as error:
            # A plan file suits one scenario of a grid at most.
            raise Unsupported(str(error)) from None
        self.traced = self.attempt.traced
        if not self.attempt.graphs and not keeps_all(cell.plan):
            raise Unsupported(
                "the step gives no function to rematlab.checkpoint without a plan, so no policy "
                "changes it. Wrap its loss function in that"
            )
        if (used := self.attempt.placement.devices) != cell.devices:
            raise Unsupported(
                f"devices: is {cell.devices}, but the step runs on {count_of(used, 'device')}. A "
                "step of your own does its own sharding; see docs/any_step.md"
            )

    @functools.cached_property
    def _plain(self) -> "StepProgram":
        return StepProgram(self.cell.replace(plan=Plan.named("none")), self.scenario)

    def without_recomputation(self) -> "StepProgram":
        """The same cell under the policy `none`."""
        return self if keeps_all(self.cell.plan) else self._plain
