"""The devices that JAX found, and how much of their memory a cell may use."""

import socket

import jax

from rematlab.analysis.capacity import (
    default_budget,
    device_capacity,
)
from rematlab.analysis.host_budget import host_share_bytes
from rematlab.runtime import host
from rematlab.spec.cell import Cell
from rematlab.spec.values import Row


def capacity_bytes(cell: Cell) -> int:
    """What JAX may allocate on any one of a cell's devices."""
    usual = device_capacity(cell.target, cell.devices, cell.memory_fraction)
    if cell.target or not cell.memory_limit or jax.default_backend() != "gpu":
        return usual
    # A higher limit that the user gives is met where the pool can grow.
    return max(usual, min(cell.memory_limit, device_capacity(None, cell.devices, 1)))


def environment_row(cell: Cell) -> Row:
    """The summary's environment columns."""
    device, capacity = cell.target or jax.local_devices()[0], capacity_bytes(cell)
    virtual = device.platform == "cpu" and cell.devices > 1
    row = {
        "platform": device.platform,
        "device_kind": "cpu (virtual)" if virtual else device.device_kind,
        "jax_version": jax.__version__,
        "versions": host.versions(),
        "flags": host.flags(),
        "budget_bytes": cell.memory_limit or capacity,
        "capacity_bytes": capacity,
    }
    here = {"host": socket.gethostname(), "cpu": host.processor(), "cores": len(host.cores())}
    return row if cell.target else row | here


def environment_warnings(cell: Cell) -> list[str]:
    """Where running on a CPU makes the cell's numbers say little about an accelerator."""
    if cell.target or jax.default_backend() != "cpu":
        return []
    warnings = [unused] if (unused := host.unused_accelerator()) else []
    if cell.devices > 1:
        warnings.append("virtual devices share cores")
    if cell.plan.uses_host:
        warnings.append("moving tensors to the host saves nothing on a CPU")
    return warnings


def budget_of(cell: Cell) -> int:
    """The cell's `memory_limit`, or what JAX may use of its device, less the margin."""
    return cell.memory_limit or default_budget(capacity_bytes(cell), cell.target)


def host_budget_bytes(cell: Cell) -> int:
    """What each of a cell's devices may keep in its host's memory."""
    return host_share_bytes(cell.target, cell.per_host)
