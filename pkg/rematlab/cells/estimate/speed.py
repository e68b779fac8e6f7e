"""A step's estimated time on its target, and where that time goes."""

from typing import NamedTuple

from rematlab.analysis.estimate.work import Launch, Work
from rematlab.analysis.roofline import Rates, launch_s, rates_of, step_s
from rematlab.results.schema import TIME_PARTS
from rematlab.spec.cell import Cell
from rematlab.spec.values import Row


def _launches(work: Work, times: float = 1) -> list[tuple[Launch, float]]:
    """Every kernel of a step, with how often it runs."""
    own = [(launch, times * count) for launch, count in work.launches.items()]
    return own + [pair for loop in work.loops for pair in _launches(loop, times * loop.times)]


class _Kind(NamedTuple):
    """The kernels of one kind in a step."""

    seconds: float
    flops: float

    @classmethod
    def of(cls, work: Work, rates: Rates, kind: str) -> "_Kind":
        own = [(launch, times) for launch, times in _launches(work) if launch.kind == kind]
        return cls(
            sum(times * launch_s(launch, rates) for launch, times in own),
            sum(times * launch.matmul.flops for launch, times in own if launch.matmul),
        )


def time_parts(work: Work, plain: Work, cell: Cell, rates: Rates) -> dict[str, float]:
    """The seconds of each of TIME_PARTS. They add up to the step's.

    Args:
        plain: The same step without recomputation. FLOPs beyond its own count as recomputed.
    """
    parts = dict.fromkeys(TIME_PARTS, 0.0)
    for kind in ("matmul", "attention", "other"):
        own, needed = (_Kind.of(one, rates, kind) for one in (work, plain))
        parts[kind] = own.seconds * (min(needed.flops / own.flops, 1) if own.flops else 1)
        parts["recompute"] += own.seconds - parts[kind]
    return parts | {"transfer": max(step_s(work, cell, rates=rates) - sum(parts.values()), 0)}


def speed_columns(work: Work, plain: Work, cell: Cell, useful_flops: float, tokens: int) -> Row:
    """The summary's estimated columns of time, for a step of so many tokens; 0 if it has none."""
    assert cell.target
    seconds, peak_flops = step_s(work, cell), cell.devices * cell.target.matmul_flops(cell.dtype)
    parts = time_parts(work, plain, cell, rates_of(cell.target, cell.dtype))
    return {
        "estimated_step_s": seconds,
        "estimated_tokens_per_s": tokens / seconds if tokens and seconds else None,
        "estimated_mfu": useful_flops / seconds / peak_flops if useful_flops and seconds else None,
        **{f"estimated_{name}_s": value for name, value in parts.items()},
    }
