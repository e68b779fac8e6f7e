"""The hardware that a model is being traced for, as far as the choice of a kernel needs it."""

from typing import NamedTuple

import jax

from rematlab.absent_platform import absent_chip, absent_platform
from rematlab.spec.chips import Gpu

HOPPER = (9, 0)


class Hardware(NamedTuple):
    """A kind of device.

    Attributes:
        platform: cpu, gpu or tpu.
        kind: What JAX calls it; empty if only the platform is known.
        capability: CUDA's compute capability; (0, 0) for anything but an NVIDIA card.
        is_absent: Whether it is only compiled for.
    """

    platform: str
    kind: str = ""
    capability: tuple[int, ...] = (0, 0)
    is_absent: bool = False


def hardware_of(device: jax.Device) -> Hardware:
    """That of a device that is here."""
    # AMD's cards have a compute capability too, such as "gfx942". A V100's name lacks "NVIDIA".
    numbers = str(getattr(device, "compute_capability", "")).split(".")
    is_cuda = device.platform == "gpu" and all(map(str.isdigit, numbers))
    capability = tuple(map(int, numbers)) if is_cuda else (0, 0)
    return Hardware(device.platform, device.device_kind, capability)


def traced_hardware() -> Hardware:
    """The target of `tracing_for`, or else JAX's default device."""
    if chip := absent_chip():
        capability = chip.design.capability if isinstance(chip.design, Gpu) else (0, 0)
        return Hardware(chip.platform, chip.kind, capability, is_absent=True)
    if platform := absent_platform():
        return Hardware(platform, "", HOPPER if platform == "gpu" else (0, 0), is_absent=True)
    default = jax.default_device.value
    is_device = not isinstance(default, str | None)
    return hardware_of(default if is_device else jax.devices(default)[0])
