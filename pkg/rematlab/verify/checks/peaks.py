"""A step's peak of memory, in a process that may have had a higher one before."""

from typing import NamedTuple

import jax

from rematlab.measure.memory import highest_bytes_so_far, measured_peak_bytes
from rematlab.spec.cell import Cell
from rematlab.spec.units import format_bytes
from rematlab.turns import Runnable


class Peak(NamedTuple):
    """What a step took of the first device. Both are None if this system does not tell.

    Attributes:
        measured_peak_bytes: None also if an earlier peak hides it: an accelerator's is never reset.
        at_most_bytes: The step's peak, or else that earlier one.
    """

    measured_peak_bytes: int | None
    at_most_bytes: int | None

    def describe(self) -> str:
        """As the object of "it took"."""
        if self.at_most_bytes is None:
            return "an amount that this system does not tell"
        size = format_bytes(self.at_most_bytes)
        return size if self.measured_peak_bytes else f"at most {size}, an earlier peak"


def peak_of(cell: Cell, ready: Runnable) -> Peak:
    """Takes the step once, on new inputs."""
    measured = measured_peak_bytes(cell, ready)
    return Peak(measured, measured or highest_bytes_so_far(jax.local_devices()[0]) or None)
