"""A step's FLOPs, its estimated time on its target, and where that time goes."""

from typing import NamedTuple

from rematlab.analysis.estimate.work import Launch, Work
from rematlab.analysis.roofline import Rates, launch_s, rates_of, step_s
from rematlab.cells.cell_step import CellStep
from rematlab.results.schema import TIME_PARTS
from rematlab.spec.cell import Cell
from rematlab.spec.values import Row


def _launches(work: Work, times: float = 1) -> list[tuple[Launch, float]]:
    """Every kernel of a step, with how often it runs."""
    own = [(launch, times * count) for launch, count in work.launches.items()]
    return own + [pair for loop in work.loops for pair in _launches(loop, times * loop.times)]


class _Totals(NamedTuple):
    """The total time and FLOPs of a step's kernels of one kind."""

    seconds: float
    flops: float

    @classmethod
    def of(cls, work: Work, rates: Rates, kind: str) -> "_Totals":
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
        own, needed = (_Totals.of(one, rates, kind) for one in (work, plain))
        parts[kind] = own.seconds * (min(needed.flops / own.flops, 1) if own.flops else 1)
        parts["recompute"] += own.seconds - parts[kind]
    return parts | {"transfer": max(step_s(work, cell, rates=rates) - sum(parts.values()), 0)}


class Counts(NamedTuple):
    """What the columns below read of a plain step. It takes far less memory than the step."""

    flops: float
    useful_flops: float
    work: Work


def flop_columns(step: CellStep, plain: CellStep | Counts) -> Row:
    """The summary's FLOPs, of a step and of the same without recomputation. Raises Uncountable."""
    return {
        "model_flops": plain.flops or None,
        "useful_flops": plain.useful_flops or None,
        "executed_flops": step.flops or None,
    }


def speed_columns(step: CellStep, plain: CellStep | Counts) -> Row:
    """The summary's estimated columns of time, on the step's target. Raises Uncountable."""
    cell, tokens, useful = step.computed_cell, step.tokens, plain.useful_flops
    assert cell.target
    seconds = step_s(step.work, cell)
    peak_flops = cell.devices * cell.target.matmul_flops(cell.dtype)
    parts = time_parts(step.work, plain.work, cell, rates_of(cell.target, cell.dtype))
    return {
        "estimated_step_s": seconds,
        "estimated_tokens_per_s": tokens / seconds if tokens and seconds else None,
        "estimated_mfu": useful / seconds / peak_flops if useful and seconds else None,
        **{f"estimated_{name}_s": value for name, value in parts.items()},
    }
