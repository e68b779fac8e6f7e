"""A cell's step on devices that need no compiler."""

from rematlab.cells.cell_step import CellStep, Model
from rematlab.cells.steps import step_of
from rematlab.cells.user_step import call_of
from rematlab.models.build import workload_of
from rematlab.models.from_step import FromStep
from rematlab.models.user import user_model
from rematlab.spec.cell import Cell
from rematlab.spec.errors import Unsupported
from rematlab.spec.model import UserModel
from rematlab.train.mesh import ABSTRACT_DEVICE


def abstract_model(cell: Cell) -> Model:
    """The cell's model, made without its target's devices."""
    made = user_model(cell) if isinstance(cell.model, UserModel) else workload_of(cell)
    if not isinstance(made, FromStep):
        return made
    if cell.devices > 1:
        raise Unsupported(
            "devices: only a compiler knows how a step of your own is split among several. "
            "Estimate one device's share of the batch, or compile with `rematlab inspect`"
        )
    return call_of(cell, made, is_abstract=True)


def abstract_step(cell: Cell, model: Model | None = None) -> CellStep:
    """The cell's step on devices that need no compiler. It can be read, and not compiled."""
    return step_of(cell, model or abstract_model(cell), devices=[ABSTRACT_DEVICE] * cell.devices)
