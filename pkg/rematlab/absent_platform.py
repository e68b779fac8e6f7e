"""Tells the code that is being traced whether it is for hardware that is not here."""

import jax

from rematlab.spec.chips import Chip

# The platform and the chip that `analysis.absent.tracing_for` sets. They are part of the key of
# JAX's caches, so that a jitted function is traced anew for each chip.
ABSENT_HARDWARE = jax.make_user_context((None, None))


def absent_platform() -> str | None:
    """gpu or tpu, if the innermost `tracing_for` was given a target or a platform."""
    return ABSENT_HARDWARE.value[0]


def absent_chip() -> Chip | None:
    """The chip of the target that the innermost `tracing_for` was given, if it was given one."""
    return ABSENT_HARDWARE.value[1]
