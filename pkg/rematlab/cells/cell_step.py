"""A Step that knows its cell: what the grid asks of a step, whoever wrote it."""

import abc
import functools
from typing import NamedTuple

from jax.stages import Lowered

from rematlab.analysis.compiler import Compiled, compile_traced
from rematlab.analysis.estimate.fusion import Fused
from rematlab.analysis.estimate.work import Work, work_of
from rematlab.analysis.function_step import Call
from rematlab.analysis.step import Step, kernels_of
from rematlab.cells.caveats import as_computed
from rematlab.ir.flop_rules import Uncountable
from rematlab.ir.flops import matmul_flops, useful_flops
from rematlab.models.user import ignored_settings
from rematlab.spec.cell import Cell
from rematlab.spec.plan import Plan
from rematlab.spec.values import Row
from rematlab.workload import Workload

Model = Workload | Call
"""What a cell's step is made from. Cells that differ only in their plan can share one."""


class Saved(NamedTuple):
    """What a step's forward pass keeps for its backward pass.

    Attributes:
        tensors: Rows of the residuals table, largest first.
        columns: The summary's columns that follow from them.
        warnings: Where the plan does not keep what it asks for.
    """

    tensors: list[Row]
    columns: Row
    warnings: list[str]


def on_device_bytes(tensors: list[Row]) -> int:
    """The size of those rows of the residuals table that are not moved to the host."""
    return sum(row["bytes"] for row in tensors if row["memory"] == "device")


def plain_plan(plan: Plan) -> Plan:
    """The policy `none`, unrolled if this plan is: a loop may do work that unrolling drops."""
    return Plan.named("none").replace(unroll=plan.unroll)


class CellStep(Step):
    """One cell's step: a `WorkloadStep`, or a `UserStep` for a `from_step` model.

    Where a method takes `plain`, that is the same step without recomputation.
    """

    cell: Cell
    model: Model

    @abc.abstractmethod
    def under(self, plan: Plan) -> "CellStep":
        """The step of the same cell under another plan."""

    @abc.abstractmethod
    def saved(self, plain: "CellStep") -> Saved:
        """What its forward pass keeps."""

    @abc.abstractmethod
    def time_columns(self, plain: "CellStep") -> Row:
        """The estimated times of a cell that is compiled for a target. May raise Uncountable."""

    @abc.abstractmethod
    def inspect_fields(self, plain: "CellStep", saved: list[Row]) -> Row:
        """What `inspect` shows beside the cell's row and its saved tensors."""

    def state_columns(self) -> Row:
        """The sizes of parameters and optimizer state, if it knows which arguments those are."""
        return {}

    def argument_warnings(self) -> list[str]:
        """What is wasteful in how the step takes its arguments."""
        return []

    def unmatched_warnings(self) -> list[str]:
        """What the plan names, and the model does not have."""
        return []

    def uncountable_warning(self, error: Uncountable) -> str:
        """What to tell the user if its work cannot be counted."""
        return str(error)

    def input_makers(self) -> tuple[Lowered, Lowered] | None:
        """The programs that make a state from a seed, and a batch, if they alone ready a run."""
        return None

    @functools.cached_property
    def compiled(self) -> Compiled:
        """What the compiler makes of it."""
        return compile_traced(self.traced)

    @functools.cached_property
    def flops(self) -> float:
        """The FLOPs of its matmuls on all devices. Raises Uncountable."""
        return matmul_flops(self.jaxpr)

    @functools.cached_property
    def useful_flops(self) -> float:
        """`flops`, less what kernels pad or do again. Raises Uncountable."""
        return useful_flops(self.jaxpr)

    @functools.cached_property
    def kernels(self) -> Fused:
        """The kernels that one device would run. Raises Uncountable."""
        return kernels_of(self)

    @functools.cached_property
    def work(self) -> Work:
        """Its kernels, in the form from which time is estimated. Raises Uncountable."""
        return work_of(self.kernels.program)

    @functools.cached_property
    def computed_cell(self) -> Cell:
        """The cell, with the dtype that the step really computes in."""
        return as_computed(self.cell, self.jaxpr)

    @property
    def tokens(self) -> int:
        """How many tokens one step trains on; 0 if its batch has no `seq_len`."""
        cell = self.cell
        return 0 if "seq_len" in ignored_settings(cell) else cell.batch_size * (cell.seq_len or 0)
