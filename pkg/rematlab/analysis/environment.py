"""The devices that JAX found, and how much of their memory a cell may use."""

import functools
import socket

import jax

from rematlab.results.store import Row
from rematlab.runtime import accelerators, host
from rematlab.runtime.process import given_memory_fraction
from rematlab.spec.cell import Cell
from rematlab.spec.errors import InputError
from rematlab.spec.target import Target
from rematlab.train import ranks

DEFAULT_MEMORY_FRACTION = 0.75


def capacity_bytes(cell: Cell) -> int:
    """What JAX may allocate on any one of a cell's devices."""
    usual = device_capacity(cell.target, cell.devices, cell.memory_fraction)
    if cell.target or not cell.memory_limit or jax.default_backend() != "gpu":
        return usual
    # A higher limit that the user gives is met where the pool can grow.
    return max(usual, min(cell.memory_limit, device_capacity(None, cell.devices, 1)))


def _accelerator_capacity(device: jax.Device, fraction: float) -> int:
    """The allocator's limit, but of a GPU no more than this share.

    From JAX 0.12 on a GPU's pool may grow, and its limit is then the whole card. Growing fails
    when cuDNN, NCCL or another process holds the rest, so only what is reserved at first counts.
    """
    # The `platform` allocator keeps no statistics.
    sizes = [(device.memory_stats() or {}).get("bytes_limit")]
    if device.platform == "gpu":
        # Despite its name, this is all of the card's memory.
        whole = getattr(device, "device_memory_bytes_limit", None)
        if whole := whole or accelerators.gpu_memory_bytes(device.device_kind):
            sizes.append(int(fraction * whole))
    if known := list(filter(None, sizes)):
        return min(known)
    raise InputError(
        f"{device.device_kind}: neither JAX nor nvidia-smi tells its memory. Unset "
        "XLA_PYTHON_CLIENT_ALLOCATOR, or give a `target` with this card's `memory`"
    )


@functools.cache
def device_capacity(target: Target | None, devices: int, fraction: float | None = None) -> int:
    """What JAX may allocate on any one device. Virtual devices divide the host's memory."""
    if target:
        # JAX's allocator takes a share of a GPU, and all of a TPU.
        usual = DEFAULT_MEMORY_FRACTION if target.platform == "gpu" else 1
        return int(target.memory * (fraction or usual))
    if jax.default_backend() != "cpu":
        fraction = fraction or given_memory_fraction() or DEFAULT_MEMORY_FRACTION
        sizes = (_accelerator_capacity(one, fraction) for one in jax.local_devices()[:devices])
        return int(-ranks.largest(-min(sizes)))
    fraction = fraction or DEFAULT_MEMORY_FRACTION
    return int(-ranks.largest(-host.memory_bytes()) * fraction / devices)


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
    """What this backend makes of the cell's numbers."""
    if cell.target or jax.default_backend() != "cpu":
        return []
    warnings = [unused] if (unused := host.unused_accelerator()) else []
    if cell.devices > 1:
        warnings.append("virtual devices share cores")
    if cell.plan.uses_host:
        warnings.append("moving tensors to the host saves nothing on a CPU")
    return warnings
