"""How much of a device a plan may take."""

import jax

from rematlab.analysis.environment import capacity_bytes
from rematlab.spec.cell import Cell
from rematlab.spec.target import Target

# Kept free on an accelerator for what no compiler shows: autotuning, and gaps in the pool.
ACCELERATOR_MARGIN = 0.05


def default_margin(target: Target | None) -> float:
    """The share of a device that a plan leaves free, whether or not the device is here."""
    return ACCELERATOR_MARGIN if target or jax.default_backend() != "cpu" else 0


def default_budget(capacity: int, target: Target | None) -> int:
    """What a plan may take of a device with this many bytes for JAX."""
    return int(capacity * (1 - default_margin(target)))


def budget_of(cell: Cell) -> int:
    """The cell's `memory_limit`, or what JAX may use of its device, less the margin."""
    return cell.memory_limit or default_budget(capacity_bytes(cell), cell.target)
