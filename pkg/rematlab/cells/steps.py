"""A cell's program, whether its model is a Workload or a step of the user's own."""

import functools

import jax

from rematlab.analysis.absent import devices_of
from rematlab.cells.function_step import StepProgram, StepScenario
from rematlab.cells.workload_step import WorkloadStep
from rematlab.models.build import workload_of
from rematlab.models.own_step import OwnStep
from rematlab.models.user import ignored_settings, user_model
from rematlab.spec.cell import Cell
from rematlab.spec.model import UserModel
from rematlab.spec.plan import Plan
from rematlab.workload import Workload

Model = Workload | StepScenario


def _devices(cell: Cell) -> list[jax.Device]:
    if cell.target:
        target = cell.target.as_compiled(cell.memory_fraction)
        return list(devices_of(target, cell.devices, cell.devices_per_host))
    return jax.devices()[: cell.devices]


_scenarios: dict[Cell, StepScenario] = {}


def model_of(cell: Cell) -> Model:
    """What the cells of a scenario can share."""
    if not isinstance(cell.model, UserModel):
        return workload_of(cell)
    key = cell.replace(plan=Plan())
    if key not in _scenarios:
        made = user_model(cell, devices=functools.partial(_devices, cell))
        if not isinstance(made, OwnStep):
            return made
        _scenarios[key] = StepScenario(cell, made)
    return _scenarios[key]


def step_of(cell: Cell, model: Model | None = None) -> WorkloadStep | StepProgram:
    """The cell's step, traced. A given model replaces the cell's."""
    model = model or model_of(cell)
    return WorkloadStep(cell, model) if isinstance(model, Workload) else StepProgram(cell, model)


def settings_not_taken(cell: Cell, model: Model) -> list[str]:
    """The settings that mean nothing to a user's model."""
    if isinstance(model, StepScenario):
        return [*ignored_settings(cell), "optimizer", "sharding"]
    return ignored_settings(cell) + (["optimizer"] if model.optimizer else [])
