"""Tells the calls of the user's functions apart, from the frames of the operations they made."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from types import CodeType

from rematlab.analysis.callers import Frame, is_same_call


@dataclass
class _Running:
    """A call that has not returned, and the last place that it was seen at."""

    frame: Frame
    operations: list[int] = field(default_factory=list)


def calls_of(stacks: Iterable[Sequence[Frame]]) -> dict[CodeType, list[list[int]]]:
    """For each function of the user's, the indices of the operations of each of its calls.

    In doubt, two calls count as one. A recursive call is a part of the outermost.

    Args:
        stacks: The frames of each operation, in the order in which those were traced.
    """
    found: dict[CodeType, list[list[int]]] = defaultdict(list)
    running: list[_Running] = []
    for index, stack in enumerate(stacks):
        if not (frames := [frame for frame in stack if frame.is_users]):
            continue
        depth = 0
        for call, frame in zip(running, frames, strict=False):
            if not is_same_call(call.frame, frame):
                break
            has_moved, call.frame, depth = call.frame.offset != frame.offset, frame, depth + 1
            if has_moved:
                break
        del running[depth:]
        for frame in frames[depth:]:
            is_recursion = any(call.frame.code is frame.code for call in running)
            running.append(_Running(frame))
            if not is_recursion:
                found[frame.code].append(running[-1].operations)
        for call in running:
            call.operations.append(index)
    return found
