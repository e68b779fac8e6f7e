"""The step of a cell whose model is a Workload: our own train step."""

import functools
from contextlib import AbstractContextManager

import jax
import numpy as np

from rematlab.analysis.absent import devices_of, tracing_for
from rematlab.analysis.compiler import Compiled, check_sizes
from rematlab.analysis.rates import device_rates
from rematlab.analysis.roofline import step_s
from rematlab.cells.cell_step import CellStep, Saved
from rematlab.cells.estimate.speed import speed_columns
from rematlab.cells.residuals import Parts
from rematlab.cells.state_sizes import state_row
from rematlab.cells.workload_saved import recomputed_by, saved_by, unmatched
from rematlab.ir.flop_rules import Uncountable
from rematlab.models.build import workload_of
from rematlab.spec.cell import Cell
from rematlab.spec.plan import Plan
from rematlab.spec.values import Row
from rematlab.train.mesh import Devices
from rematlab.train.optimizer import optimizer_of, with_optimizer
from rematlab.train.state import TrainState
from rematlab.train.step import make_step
from rematlab.turns import CompiledTrainStep
from rematlab.workload import Tree, Workload


class WorkloadStep(CellStep):
    """Our train step for a cell. A given workload replaces the cell's model.

    Attributes:
        model: That workload, or the cell's own.
        workload: That workload as the step runs it, with its optimizer.
        conditions: Which ways to split the cell's batches are exact for it.
    """

    model: Workload

    def __init__(
        self, cell: Cell, workload: Workload | None = None, *, devices: Devices = None
    ) -> None:
        self.cell, layout, self._devices = cell, cell.layout, devices
        self.plan, self.target, self.devices = cell.plan, cell.target, cell.devices
        self.model = workload or workload_of(cell)
        complete = self.model
        if complete.optimizer is None:
            complete = with_optimizer(complete, optimizer_of(cell))
        if devices is None and cell.target:
            card = cell.target.as_compiled(cell.memory_fraction)
            devices = devices_of(card, cell.devices, cell.devices_per_host)
        elif devices is None and cell.devices == 1:
            devices = jax.local_devices()[:1]
        with self.tracing():
            self.train_step = make_step(
                complete,
                complete.optimizer,
                cell.plan,
                devices=devices or cell.devices,
                devices_per_host=cell.per_host,
                **layout.model_dump(exclude={"devices", "devices_per_host"}),
            )
            self.workload, batch = self.train_step.workload, self.batch_shapes(cell.batch_size)
            self.train_step.prepare(batch)
            self.conditions, self.traced = (
                self.train_step.conditions(batch),
                self.train_step.trace(batch),
            )
        check_sizes(self.traced)

    def tracing(self) -> AbstractContextManager[None]:
        """Within this, the workload uses the kernels of the cell's target."""
        return tracing_for(self.cell.target)

    def under(self, plan: Plan) -> "WorkloadStep":
        if plan == self.cell.plan:
            return self
        return WorkloadStep(self.cell.replace(plan=plan), self.model, devices=self._devices)

    def runnable(self, compiled: Compiled) -> CompiledTrainStep:
        return CompiledTrainStep(compiled.runnable(), self.inputs)

    def estimated_s(self, compiled: Compiled) -> float | None:
        cell = self.computed_cell
        try:
            return step_s(self.work, cell, rates=device_rates(cell.target, cell.dtype))
        except Uncountable:
            return None

    def argument_shardings(self) -> list[jax.NamedSharding]:
        state = [leaf.sharding for leaf in jax.tree.leaves(self.train_step.state_shapes)]
        return state + [self.train_step.batch_sharding] * (len(self.jaxpr.invars) - len(state))

    def state_columns(self) -> Row:
        return state_row(self)

    def unmatched_warnings(self) -> list[str]:
        with self.tracing():
            return unmatched(self, Parts(self))

    def saved(self, plain: CellStep) -> Saved:
        return saved_by(self, plain)

    def time_columns(self, plain: CellStep) -> Row:
        return speed_columns(self, plain) if self.compiled.stats else {}

    def inspect_fields(self, plain: CellStep, saved: list[Row]) -> Row:
        """The tensors that it recomputes."""
        assert isinstance(plain, WorkloadStep)
        return {"recomputed": recomputed_by(plain, saved)}

    def batch_shapes(self, batch_size: int) -> Tree:
        """The shapes of a batch of this size."""
        return jax.eval_shape(lambda: self._sample(batch_size))

    def inputs(self, params: Tree = None) -> tuple[TrainState, Tree]:
        """A state and a batch on the devices, ready for the compiled step.

        They are always the same ones, but for `params`, which take the place of drawn weights.
        """
        state = self.train_step.init(params=params).replace(tx=None)
        return jax.block_until_ready((state, self._sampler()))

    @functools.cached_property
    def _sampler(self) -> jax.stages.Wrapped:
        # Each device makes only its own part, so a global batch never has to fit anywhere.
        sample = functools.partial(self._sample, self.cell.batch_size)
        return jax.jit(sample, out_shardings=self.train_step.batch_sharding)

    def input_makers(self) -> tuple[jax.stages.Lowered, jax.stages.Lowered] | None:
        if self.plan.streamed:
            return None  # Its state is moved to the host after it is made.
        return self.train_step.create.lower(np.uint32(0), None), self._sampler.lower()

    def _sample(self, batch_size: int) -> Tree:
        assert self.model.sample_batch is not None
        return self.model.sample_batch(jax.random.key(1), batch_size)
