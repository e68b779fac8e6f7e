"""Finds the device that the suite is sized by."""

import jax

from rematlab.cells.environment import environment_row
from rematlab.kernels.hardware import hardware_of
from rematlab.runtime import host
from rematlab.spec.config import one_cell
from rematlab.spec.units import format_bytes
from rematlab.verify.items import Record, Workspace, judged
from rematlab.verify.sizes import Device


def describe(workspace: Workspace) -> Record:
    """Fails if the host has an accelerator that JAX does not use; the small version then runs."""
    environment = environment_row(one_cell("verify", "dummy", "full", {}))
    first = jax.local_devices()[0]
    major, minor = hardware_of(first).capability[:2]
    device = Device(
        first.platform,
        first.device_kind,
        jax.local_device_count(),
        major + minor / 10,
        environment["capacity_bytes"],
        host.memory_bytes(),
    )
    unused = host.unused_accelerator() if device.is_cpu else None
    if unused:
        detail = unused
    elif device.is_cpu:
        detail = f"a CPU, with JAX {jax.__version__}: this is the small version"
    else:
        capacity = format_bytes(device.capacity_bytes)
        detail = f"{device.devices} × {device.kind}, with {capacity} each for JAX {jax.__version__}"
    return judged(not unused, detail, device=device._asdict(), environment=environment)
