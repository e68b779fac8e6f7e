"""The work of a program's kernels, in a form that any device's rates turn into seconds."""

from collections import Counter
from typing import NamedTuple

from rematlab.analysis.estimate.kernels import Kernel, Matmul, Repeat
from rematlab.ir.dimensions import MeshAxes
from rematlab.ir.scopes import BLOCKWISE_SCOPE, SPLASH_SCOPE, STAND_IN_SCOPE


class Launch(NamedTuple):
    """One kernel on the device: its memory traffic, and its matmul if it has one.

    Attributes:
        kind: matmul, attention or other.
    """

    bytes: float
    matmul: Matmul | None = None
    is_gpu_attention: bool = False
    kind: str = "other"


class Route(NamedTuple):
    """The devices of a collective, and whether it is an all-to-all or goes around a ring."""

    split: MeshAxes
    is_all_to_all: bool = False


class Work(NamedTuple):
    """The work of a loop of `times` trips. Transfers overlap only the compute of their own trip.

    Attributes:
        launches: How often each kernel runs in one trip.
        host_bytes: Sent to or fetched from the host in one trip.
        exchanged_bytes: For each route, the sizes that take it once.
    """

    times: float
    launches: Counter[Launch]
    host_bytes: float
    exchanged_bytes: dict[Route, float]
    loops: list["Work"]


def _launch(kernel: Kernel) -> Launch | None:
    if STAND_IN_SCOPE in kernel.scope:
        # The real kernel keeps its scores on the chip, and has tiles of its own.
        matmul = kernel.matmul and Matmul(kernel.matmul.flops, kernel.matmul.element_bytes)
        return matmul and Launch(0, matmul, is_gpu_attention=True, kind="attention")
    if kernel.to_host or not (kernel.bytes or kernel.matmul):
        return None
    is_cudnn, kind = bool(kernel.matmul and kernel.matmul.is_cudnn), "other"
    if is_cudnn or BLOCKWISE_SCOPE in kernel.scope or SPLASH_SCOPE in kernel.scope:
        kind = "attention"
    elif kernel.matmul:
        kind = "matmul"
    return Launch(kernel.bytes, kernel.matmul, is_cudnn, kind)


def work_of(repeat: Repeat) -> Work:
    """The work of a program or a loop, with equal kernels counted together."""
    kernels = [one for one in repeat.kernels if isinstance(one, Kernel)]
    exchanged: dict[Route, float] = {}
    for one in (one for kernel in kernels for one in kernel.exchanges):
        route = Route(one.split, one.is_all_to_all)
        exchanged[route] = exchanged.get(route, 0) + one.bytes * one.rounds
    return Work(
        repeat.times,
        Counter(filter(None, map(_launch, kernels))),
        sum(one.bytes for one in kernels if one.to_host),
        exchanged,
        [work_of(one) for one in repeat.kernels if isinstance(one, Repeat)],
    )
