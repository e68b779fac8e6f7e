"""Which of the user's modules or functions to put a checkpoint around, counted from the jaxpr."""

from pathlib import Path
from types import CodeType
from typing import NamedTuple

from rematlab.analysis.callers import name_of
from rematlab.analysis.calls import calls_of
from rematlab.analysis.forward_pass import ForwardPass, Operation, Phase, Tensor
from rematlab.analysis.frameworks import Checkpoint, Frameworks
from rematlab.spec.units import count_of, format_bytes

MAX_WRAPS = 3
# A checkpoint is worth naming if it frees this share of the saved bytes.
WORTH_NAMING = 0.05


class Wrap(NamedTuple):
    """A checkpoint around every call of one module or function.

    Attributes:
        source: The file and line at which that is defined.
        frees_bytes: The saved tensors' size on all devices, less what its largest call needs again.
            It is scaled down if the compiler holds less than JAX saves.
        extra_flops: As a share of the step's matmuls; None if those cannot be counted.
    """

    name: str
    source: str
    checkpoint: Checkpoint
    calls: int
    frees_bytes: int
    extra_flops: float | None

    def __str__(self) -> str:
        cost = "" if self.extra_flops is None else f", for {self.extra_flops:.0%} more FLOPs"
        calls, how = count_of(self.calls, "call"), self.checkpoint.how
        return (
            f"{self.checkpoint.name} around {self.name} ({self.source}, {calls}) "
            f"frees about {format_bytes(self.frees_bytes)}{cost}{how and f'. {how}'}"
        )


def _recomputed_flops(operations: list[Operation], dropped: list[Tensor]) -> float:
    """The FLOPs of those operations that are needed to make the dropped tensors again."""
    wanted, flops = set(dropped), 0.0
    for operation in reversed(operations):
        if not wanted.isdisjoint(operation.outputs):
            flops += operation.flops
            wanted.update(operation.inputs)
    return flops


def _wrap(
    forward: ForwardPass,
    code: CodeType,
    calls: list[list[Operation]],
    step_flops: float | None,
    frameworks: Frameworks,
) -> Wrap:
    """What a checkpoint around each of these calls of one function would free and cost."""
    freed = largest = 0
    flops = 0.0
    inputs: set[Tensor] = set()
    for call in calls:
        own = set(call)
        made = [tensor for operation in own for tensor in operation.outputs]
        # What a call hands on stays in memory if it was kept before.
        inner = [t for t in made if t in forward.kept and own.issuperset(t.readers)]
        read = {tensor for operation in own for tensor in operation.inputs}
        inputs |= {t for t in read.difference(made) if t.phase is Phase.FORWARD}
        size, copies = sum(map(forward.kept_bytes, inner)), min(one.copies for one in own)
        freed, largest = freed + size, max(largest, size // max(copies, 1))
        flops += _recomputed_flops(call, inner)
    held = sum(tensor.bytes for tensor in inputs if tensor not in forward.kept)
    # JAX moves what is the same in every trip out of a loop, where it looks like one more call.
    real = [call for call in calls if any(one.flops for one in call)] or calls
    return Wrap(
        name_of(code),
        f"{Path(code.co_filename).name}:{code.co_firstlineno}",
        frameworks.checkpoint_for(code, [one.stack for one in calls[0]]),
        sum(min(one.runs for one in call) for call in real),
        freed - held - largest,
        flops / step_flops if step_flops else None,
    )


def best_wraps(
    forward: ForwardPass, step_flops: float | None, temp_bytes: int | None
) -> list[Wrap]:
    """The best places for a checkpoint: first what frees most, then ever cheaper ones.

    Args:
        temp_bytes: The compiler's temporaries on all devices, if they are known.
    """
    saved_bytes = sum(map(forward.kept_bytes, forward.kept))
    least = WORTH_NAMING * saved_bytes
    frameworks = Frameworks({code for one in forward.operations for code in one.stack})
    wraps = []
    for code, indices in calls_of(one.frames for one in forward.operations).items():
        calls = [[forward.operations[index] for index in call] for call in indices]
        wraps.append(_wrap(forward, code, calls, step_flops, frameworks))
    wraps.sort(key=lambda one: (-one.frees_bytes, one.extra_flops or 0, one.name.startswith("<")))
    best: list[Wrap] = []
    for wrap in (one for one in wraps if one.frees_bytes > least):
        if not best or (wrap.extra_flops or 0) < (best[-1].extra_flops or 0):
            best.append(wrap)
    held = temp_bytes / saved_bytes if temp_bytes and temp_bytes < saved_bytes else 1
    return [one._replace(frees_bytes=int(held * one.frees_bytes)) for one in best[:MAX_WRAPS]]
