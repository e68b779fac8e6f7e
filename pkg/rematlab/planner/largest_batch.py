"""`rematlab plan --max-batch`: the largest batch that fits in one pass."""

from dataclasses import replace
from typing import NamedTuple

from rematlab.analysis.compiler import Compiled, compile_traced
from rematlab.analysis.function_step import Call
from rematlab.cells.cell_step import Model
from rematlab.cells.environment import budget_of, host_budget_bytes
from rematlab.cells.steps import model_of, step_of
from rematlab.cells.workload_step import WorkloadStep
from rematlab.planner.candidates import WorkloadSource
from rematlab.planner.limits import NO_LIMITS, Limits
from rematlab.planner.planned import PlannedCell, for_cell
from rematlab.planner.planning import refuse_open_layout, search_of
from rematlab.progress import Say, heartbeat
from rematlab.search.loop import Search
from rematlab.search.planned import Planned
from rematlab.search.segments.candidates import PLAIN
from rematlab.spec.cell import Cell
from rematlab.spec.plan import Plan
from rematlab.spec.units import format_bytes
from rematlab.workload import Workload

MAX_BATCH = 2**24


def _load(cell: Cell, compiled: Compiled) -> float:
    """The larger of two shares: of the device's budget, and of the host's."""
    on_host = (compiled.host_bytes or 0) / host_budget_bytes(cell)
    return max(compiled.peak_bytes / budget_of(cell), on_host)


def _compiled(cell: Cell, model: Model | None = None) -> Compiled:
    with heartbeat("compiling"):
        return compile_traced(step_of(cell, model).traced)


def _fits(cell: Cell, compiled: Compiled) -> bool:
    return compiled.fits(budget_of(cell)) and _load(cell, compiled) <= 1


class _Grown(NamedTuple):
    """The largest batch under one plan, and whether only the host is too small for the next."""

    cell: Cell
    compiles: int
    host_is_full: bool


def _grown(cell: Cell, model: Model | None, first: Compiled, say: Say) -> _Grown:
    """Grow the batch of a cell that fits. `first` is that cell, compiled."""
    shards, host_is_full = cell.batch_shards, False
    low, high = cell.batch_size // shards, MAX_BATCH // shards + 1
    loads = {low: _load(cell, first)}
    while high - low > 1:
        size = _next_size(loads, low, high)
        compiled = _compiled(cell.replace(batch_size=size * shards), model)
        say(f"Batch {size * shards} needs {format_bytes(compiled.peak_bytes)}")
        loads[size] = _load(cell, compiled)
        if _fits(cell, compiled):
            low = size
        else:
            high, host_is_full = size, compiled.fits(budget_of(cell))
    return _Grown(cell.replace(batch_size=low * shards), len(loads) - 1, host_is_full)


def _next_size(loads: dict[int, float], low: int, high: int) -> int:
    """Where the line through the last two sizes reaches a load of 1; in doubt, the middle."""
    if len(loads) < 2:
        return min(4 * low if low < 4 else low + 1, high - 1)
    (a, load_a), (b, load_b) = list(loads.items())[-2:]
    slope = (load_b - load_a) / (b - a)
    if slope <= 0 or len(loads) > 8:
        return min((low + high) // 2, 8 * low)
    return min(max(int(b + (1 - load_b) / slope), low + 1), high - 1)


def _largest_for_workload(
    cell: Cell, model: Workload, say: Say, limits: Limits
) -> tuple[Cell, Planned, int]:
    """The largest cell, its fastest plan, and the compiles that were not part of that search."""

    def source_at(sized: Cell, limits: Limits = limits) -> WorkloadSource:
        step = WorkloadStep(sized.replace(plan=Plan()), model)
        return WorkloadSource(step, say, measure=False, accumulate=False, limits=limits)

    def grow(search: Search[WorkloadStep]) -> _Grown:
        least = search.history.smallest
        grown = _grown(least.step.cell, model, least.compiled, say)
        return grown._replace(compiles=grown.compiles + search.history.compiles)

    def started_with(sized: Cell) -> Search[WorkloadStep]:
        source = source_at(sized)
        search = Search(source, say)
        search.compile(source.candidate_of(sized.plan))
        return search

    search = Search(source_at(cell), say)
    search.run_or_raise(budget_of(cell))
    search.smallest()
    compiles = 0
    # The least plan for one example may not be the least for many, so it is chosen again.
    while True:
        before = cell.batch_size
        cell, more, host_is_full = grow(search)
        compiles += more
        if host_is_full:
            # A plan that takes more of the device, and nothing of the host, may go further.
            larger = cell.replace(batch_size=cell.batch_size + cell.batch_shards)
            search = Search(source_at(larger, replace(limits, offload=False)), say)
            more = 0
            if search.smallest().fits(budget_of(cell)):
                cell, more, _ = grow(search)
            compiles += more or search.history.compiles
        search = started_with(cell)
        if search.smallest().plan != cell.plan and cell.batch_size != before:
            continue
        best = search.fastest(budget_of(cell))
        if best.plan == cell.plan or cell.batch_size + cell.batch_shards > MAX_BATCH:
            return cell, best, compiles
        # Predictions can miss that the fastest plan is also the one that goes furthest.
        larger = cell.replace(plan=best.plan, batch_size=cell.batch_size + cell.batch_shards)
        search = started_with(larger)
        if not search.history.fitting(budget_of(cell)):
            return cell, best, compiles + search.history.compiles
        cell, compiles = larger, compiles + best.compiles


def _largest_for_function(
    cell: Cell, call: Call, say: Say, limits: Limits
) -> tuple[Cell, Planned, int]:
    """The same for a from_step model. Its searched plans suit one batch size, so `full` is used.

    A step without `checkpoint` grows as it is. It is split only if not even the least batch fits.
    """
    cell, compiles = cell.replace(plan=Plan() if call.under(PLAIN).has_checkpoint else PLAIN), 0
    first = _compiled(cell)
    if _fits(cell, first):
        cell, compiles, _ = _grown(cell, None, first, say)
        limits = replace(limits, split=False)
    best = search_of(cell, model_of(cell), say, limits).fastest(budget_of(cell))
    return cell, best, 1 + compiles


def largest_batch(cell: Cell, say: Say, limits: Limits = NO_LIMITS) -> PlannedCell:
    """The largest batch that fits in one pass, and its fastest plan.

    Microbatches and splits are left out, since with them nearly any batch fits.
    """
    refuse_open_layout(cell, "--max-batch")
    limits.check(cell)
    cell = cell.replace(batch_size=cell.batch_shards)
    model = model_of(cell)
    cell, best, compiles = (
        _largest_for_workload(cell, model, say, limits)
        if isinstance(model, Workload)
        else _largest_for_function(cell, model, say, limits)
    )
    return for_cell(replace(best, compiles=compiles + best.compiles), cell, model, limits)
