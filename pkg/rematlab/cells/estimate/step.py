"""A cell's step as the kernels of one device."""

import jax

from rematlab.analysis.estimate.fusion import Fused, fused
from rematlab.analysis.estimate.graph import graph_of
from rematlab.cells.function_step import StepProgram, StepScenario
from rematlab.cells.steps import Model
from rematlab.cells.workload_step import WorkloadStep
from rematlab.ir.flops import live
from rematlab.ir.jaxprs import closed_over_bytes
from rematlab.models.build import workload_of
from rematlab.models.own_step import OwnStep
from rematlab.models.user import user_model
from rematlab.spec.cell import Cell
from rematlab.spec.errors import Unsupported
from rematlab.spec.model import UserModel
from rematlab.train.mesh import ABSTRACT_DEVICE


def abstract_model(cell: Cell) -> Model:
    """The cell's model, made without its target's devices."""
    made = user_model(cell) if isinstance(cell.model, UserModel) else workload_of(cell)
    if not isinstance(made, OwnStep):
        return made
    if cell.devices > 1:
        raise Unsupported(
            "devices: only a compiler knows how a step of your own is split among several. "
            "Estimate one device's share of the batch, or compile with `rematlab inspect`"
        )
    return StepScenario(cell, made, is_abstract=True)


def abstract_step(cell: Cell, model: Model | None = None) -> WorkloadStep | StepProgram:
    """The cell's step on devices that need no compiler. It can be read, and not compiled."""
    model = model or abstract_model(cell)
    if isinstance(model, StepScenario):
        return StepProgram(cell, model)
    return WorkloadStep(cell, model, devices=[ABSTRACT_DEVICE] * cell.devices)


def kernels_of(program: WorkloadStep | StepProgram, *, at_least: bool = False) -> Fused:
    """Raises Uncountable for work that a jaxpr does not show, unless `at_least`."""
    jaxpr, target = live(program.traced.jaxpr), program.cell.target
    shardings = []
    if isinstance(program, WorkloadStep):
        shardings = [leaf.sharding for leaf in jax.tree.leaves(program.train_step.state_shapes)]
        shardings += [program.train_step.batch_sharding] * (len(jaxpr.invars) - len(shardings))
    graph = graph_of(jaxpr, shardings, at_least=at_least)
    donated = [one.donated for one in jax.tree.leaves(program.traced.args_info)]
    is_tpu = bool(target and target.platform == "tpu")
    constant_bytes = closed_over_bytes(program.traced.jaxpr)
    return fused(graph, is_tpu=is_tpu, donated=donated, constant_bytes=constant_bytes)
