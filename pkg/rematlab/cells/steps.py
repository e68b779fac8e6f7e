"""Makes a cell's step. Only here does it matter whether its model is a Workload or a whole step."""

import functools

import jax

from rematlab.analysis.absent import devices_of
from rematlab.analysis.function_step import Call
from rematlab.cells.cell_step import CellStep, Model
from rematlab.cells.user_step import UserStep, call_of
from rematlab.cells.workload_step import WorkloadStep
from rematlab.models.build import workload_of
from rematlab.models.from_step import FromStep
from rematlab.models.user import ignored_settings, user_model
from rematlab.spec.cell import Cell
from rematlab.spec.model import UserModel
from rematlab.spec.plan import Plan
from rematlab.train.mesh import Devices


def _devices(cell: Cell) -> list[jax.Device]:
    if cell.target:
        target = cell.target.as_compiled(cell.memory_fraction)
        return list(devices_of(target, cell.devices, cell.devices_per_host))
    return jax.devices()[: cell.devices]


_calls: dict[Cell, Call] = {}


def model_of(cell: Cell) -> Model:
    """The cell's model. A `from_step` model is made once for all plans."""
    if not isinstance(cell.model, UserModel):
        return workload_of(cell)
    key = cell.replace(plan=Plan())
    if key not in _calls:
        made = user_model(cell, devices=functools.partial(_devices, cell))
        if not isinstance(made, FromStep):
            return made
        _calls[key] = call_of(cell, made)
    return _calls[key]


def step_of(cell: Cell, model: Model | None = None, *, devices: Devices = None) -> CellStep:
    """The cell's step, traced.

    Args:
        model: Replaces the cell's.
        devices: Replace the cell's, for a Workload. A user's step places itself.
    """
    model = model or model_of(cell)
    if isinstance(model, Call):
        return UserStep.checked(cell, model)
    return WorkloadStep(cell, model, devices=devices)


def settings_not_taken(cell: Cell, model: Model) -> list[str]:
    """The settings that mean nothing to a user's model."""
    if isinstance(model, Call):
        return [*ignored_settings(cell), "optimizer", "sharding"]
    return ignored_settings(cell) + (["optimizer"] if model.optimizer else [])
