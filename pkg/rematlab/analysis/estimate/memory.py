"""The most memory that is in use at one time, if kernels run in the order of the jaxpr."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rematlab.analysis.estimate.fusion import Fused
from rematlab.analysis.estimate.kernels import Buffer, Kernel, Repeat
from rematlab.ir.scopes import BLOCKWISE_SCOPE, STAND_IN_SCOPE

# A GPU's compiler interleaves a trip's kernels and leaves gaps between their buffers. It places the
# largest first, so what exceeds so many of those counts twice. This is fitted to its figures; see
# benchmarks/estimate_memory.py.
PACKED_BUFFERS = 4
# No one layer has more kernels than this.
LAYER_KERNELS = 400


class Peak(NamedTuple):
    """The peak of one device, in device memory or in host memory."""

    argument_bytes: int
    temp_bytes: int

    @property
    def bytes(self) -> int:
        return self.argument_bytes + self.temp_bytes


def _kernels(repeat: Repeat) -> Iterator[Kernel]:
    """The kernels of a loop's body, without those of the loops in it."""
    return (one for one in repeat.kernels if isinstance(one, Kernel))


def _is_unrolled(repeat: Repeat) -> bool:
    """Whether one trip holds several layers. Their kernels are too far apart to interleave."""
    return len(repeat.kernels) > LAYER_KERNELS


def _early(repeat: Repeat) -> list[Buffer]:
    """The buffers of constants that a GPU fills as a trip starts."""
    late = (BLOCKWISE_SCOPE, STAND_IN_SCOPE) if _is_unrolled(repeat) else ()
    kernels = (one for one in _kernels(repeat) if not any(name in one.scope for name in late))
    return [buffer for one in kernels for buffer in one.writes if buffer.is_constant]


def _uses(repeat: Repeat, existing: set[Buffer], is_tpu: bool) -> Iterator[list[Buffer]]:
    """The buffers in use at each moment. What a loop finds when it starts, it needs to its end."""
    before = existing | set(repeat.held)
    needed = set(repeat.held)
    first = repeat.held + ([] if is_tpu else _early(repeat))
    existing.update(first)
    yield first
    for one in repeat.kernels:
        moments = _uses(one, existing, is_tpu) if isinstance(one, Repeat) else [one.buffers]
        for used in moments:
            existing.update(used)
            needed.update(before.intersection(used))
            yield used
    yield list(needed)


def _lifetimes(fused: Fused) -> dict[Buffer, tuple[int, int]]:
    """The first and the last moment at which each temporary is used."""
    spans: dict[Buffer, tuple[int, int]] = {}
    for moment, used in enumerate(_uses(fused.program, set(), fused.is_tpu)):
        for buffer in used:
            if not buffer.is_argument:
                spans[buffer] = spans.get(buffer, (moment,))[0], moment
    return spans


def _loops(repeat: Repeat) -> Iterator[Repeat]:
    for one in repeat.kernels:
        if isinstance(one, Repeat):
            yield one
            yield from _loops(one)


def _within_a_trip(program: Repeat, *, unrolled_too: bool) -> set[Buffer]:
    """The buffers that a loop's kernels write, and that no loop carries or stacks."""
    loops = list(_loops(program))
    counted = (loop for loop in loops if unrolled_too or not _is_unrolled(loop))
    written = {buffer for loop in counted for one in _kernels(loop) for buffer in one.writes}
    return written.difference(*(loop.held for loop in loops))


def peak(fused: Fused, *, on_host: bool = False) -> Peak:
    """The most that a program holds at once in the device's memory, or in its host's."""
    spans = {one: span for one, span in _lifetimes(fused).items() if one.on_host == on_host}
    passing = _within_a_trip(fused.program, unrolled_too=on_host)
    moments = max((last for _, last in spans.values()), default=0) + 1
    lasting, brief, largest = np.zeros((3, moments))
    for buffer, (first, last) in spans.items():
        span = slice(first, last + 1)
        if buffer in passing:
            brief[span] += buffer.bytes
            largest[span] = np.maximum(largest[span], buffer.bytes)
        else:
            lasting[span] += buffer.bytes
    # A copy to the host goes straight into its stack, and a TPU's figures were not tuned.
    in_use = lasting if on_host else lasting + brief
    if not (on_host or fused.is_tpu):
        in_use += np.maximum(brief - PACKED_BUFFERS * largest, 0)
    arguments = sum(one.bytes for one in fused.arguments if one.on_host == on_host)
    return Peak(arguments, int(in_use.max()))
