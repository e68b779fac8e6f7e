"""The planner's three questions: the fastest plan, the largest batch, and the whole frontier."""

import itertools
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rematlab.analysis.compiler import Compiled, compile_traced
from rematlab.analysis.host_budget import host_budget_bytes
from rematlab.cells.cell_step import Model
from rematlab.cells.environment import budget_of, capacity_bytes
from rematlab.cells.steps import model_of, step_of
from rematlab.cells.user_step import UserStep, call_of
from rematlab.cells.workload_step import WorkloadStep
from rematlab.models.own_step import OwnStep
from rematlab.planner.layouts.proof import cheapest
from rematlab.planner.notes import with_cost, with_notes
from rematlab.planner.workload_search import WorkloadSearch
from rematlab.progress import heartbeat
from rematlab.search.limits import NO_LIMITS, Limits
from rematlab.search.loop import LEAST_TRIES, Say, Search, Step, Trial
from rematlab.search.planned import Planned, compiled_warnings
from rematlab.search.segments.search import PLAIN, StepSearch
from rematlab.search.solver import Cost, pareto
from rematlab.spec.cell import OWN_CODE, Cell
from rematlab.spec.config import one_cell
from rematlab.spec.errors import InputError, Unsupported
from rematlab.spec.plan import AUTO, Plan
from rematlab.spec.pricing import Pricing
from rematlab.spec.units import format_bytes
from rematlab.upstream.start_up import set_default_variables
from rematlab.workload import Workload

FRONTIER_BUDGETS = 7
MAX_BATCH = 2**24


def _search(cell: Cell, model: Model, say: Say, limits: Limits) -> WorkloadSearch | StepSearch:
    limits.check(cell)
    with heartbeat("tracing"):
        program = step_of(
            cell.replace(plan=Plan() if isinstance(model, Workload) else PLAIN), model
        )
    if isinstance(program, WorkloadStep):
        return WorkloadSearch(program, say, limits=limits)
    assert isinstance(program, UserStep)
    return StepSearch(
        program.call,
        program,
        say,
        capacity_bytes(cell),
        program.call.inputs,
        limits=limits,
        devices_per_host=cell.per_host,
    )


def _timed(search: Search[Step], trials: list[Trial[Step]], budget: int) -> list[Planned]:
    """Raced if they all can run here, and otherwise estimated."""
    raced = all(map(search.can_run, trials))
    seconds: Sequence[float | None]
    if raced:
        search.say(f"Timing {len(trials)} of them")
        with heartbeat("timing"):
            seconds = search.race(trials)
    else:
        seconds = list(map(search.estimated_s, trials))
    return [
        Planned(
            t.plan,
            None,
            t.compiled.peak_bytes,
            budget,
            search.compiles,
            step_s=s if raced else None,
            estimated_step_s=None if raced else s,
            host_bytes=t.compiled.host_bytes or None,
            host_budget_bytes=search.host_budget_bytes if t.compiled.host_bytes else None,
            warnings=compiled_warnings(search.target, t.compiled),
            by_hand=search.by_hand if isinstance(search, StepSearch) else None,
        )
        for t, s in zip(trials, seconds, strict=True)
    ]


def _seconds(planned: Planned) -> float:
    return planned.step_s or planned.estimated_step_s or 0


def _run(search: Search[Any], budget: int) -> None:
    if not search.run(budget):
        raise search.nothing_fits(budget)


def fastest_of(search: Search[Any], budget: int) -> Planned:
    """The winner among the finalists of a search that has found a plan."""
    return min(_timed(search, search.finalists(budget), budget), key=_seconds)


def fastest_in(search: Search[Any], budget: int) -> Planned:
    """Raises NothingFits."""
    _run(search, budget)
    return fastest_of(search, budget)


def fastest(
    cell: Cell, say: Say, model: Model | None = None, limits: Limits = NO_LIMITS
) -> Planned:
    """The fastest plan within the cell's budget. A given model replaces the cell's.

    If the cell leaves its layout open, that is chosen too, and a plan but `auto` is kept.
    """
    model = model or model_of(cell)
    if cell.chooses_layout:
        return cheapest(cell, say, model, limits)
    found = fastest_in(_search(cell, model, say, limits), budget_of(cell))
    return with_notes(found, cell, model, limits)


def _refuse_open_layout(cell: Cell, flag: str) -> None:
    if cell.chooses_layout:
        raise InputError(f"{flag}: is for one layout. Give the devices and the sharding, not auto")


def _least(search: Search[Step]) -> Trial[Step]:
    for proposal, _ in zip(search.smallest(), range(LEAST_TRIES), strict=False):
        search.attempt(proposal)
    return search.least


def frontier(cell: Cell, say: Say, limits: Limits = NO_LIMITS) -> list[Planned]:
    """Plans from the smallest up to the fastest within the budget, each faster than the last."""
    _refuse_open_layout(cell, "--frontier")
    model, budget = model_of(cell), budget_of(cell)
    search: Search[Any] = _search(cell, model, say, limits)
    _run(search, budget)
    ends = _least(search).compiled.peak_bytes, search.fitting(budget)[0].compiled.peak_bytes
    for limit in np.geomspace(*ends, FRONTIER_BUDGETS)[1:-1]:
        search.run(limit)
    rated = pareto(Cost(t.compiled.peak_bytes, t.rating_s, t) for t in search.fitting(budget))
    # One very slow plan at the small end does not keep the others from being measured.
    groups = itertools.groupby((point.choice for point in rated), search.can_run)
    timed = [
        with_notes(one, cell, model, limits)
        for _, trials in groups
        for one in _timed(search, list(trials), budget)
    ]
    if not all(map(_seconds, timed)):
        return timed
    return [point.choice for point in pareto(Cost(p.peak_bytes, _seconds(p), p) for p in timed)]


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
    """Raises the batch of a cell that fits. `first` is that cell, compiled."""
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


def _largest_for_workload(
    cell: Cell, model: Workload, say: Say, limits: Limits
) -> tuple[Cell, Search[Any], int]:
    def search_at(sized: Cell, limits: Limits = limits) -> WorkloadSearch:
        program = WorkloadStep(sized.replace(plan=Plan()), model)
        return WorkloadSearch(program, say, measure=False, accumulate=False, limits=limits)

    def grow(search: WorkloadSearch) -> _Grown:
        grown = _grown(search.least.program.cell, model, search.least.compiled, say)
        return grown._replace(compiles=grown.compiles + len(search.trials))

    search = search_at(cell)
    _run(search, budget_of(cell))
    _least(search)
    compiles = 0
    # The least plan for one example may not be the least for many, so it is chosen again.
    while True:
        before = cell.batch_size
        cell, more, host_is_full = grow(search)
        compiles += more
        if host_is_full:
            # A plan that takes more of the device, and nothing of the host, may go further.
            larger = cell.replace(batch_size=cell.batch_size + cell.batch_shards)
            search = search_at(larger, replace(limits, offload=False))
            more = 0
            if _least(search).fits(budget_of(cell)):
                cell, more, _ = grow(search)
            compiles += more or len(search.trials)
        search = search_at(cell)
        search.adopt(cell.plan)
        _run(search, budget_of(cell))
        if _least(search).plan == cell.plan or cell.batch_size == before:
            return cell, search, compiles


def _largest_for_step(cell: Cell, say: Say, limits: Limits) -> tuple[Cell, Search[Any], int]:
    """A searched plan is for one batch size, so the batch grows under the policy `full`."""
    cell, compiles = cell.replace(plan=Plan()), 0
    first = _compiled(cell)
    if _fits(cell, first):
        cell, compiles, _ = _grown(cell, None, first, say)
    return cell, _search(cell, model_of(cell), say, limits), 1 + compiles


def largest_batch(cell: Cell, say: Say, limits: Limits = NO_LIMITS) -> Planned:
    """The largest batch that fits in one pass, and its fastest plan.

    Microbatches are left out, since with them nearly any batch fits.
    """
    _refuse_open_layout(cell, "--max-batch")
    limits.check(cell)
    cell = cell.replace(batch_size=cell.batch_shards)
    model = model_of(cell)
    cell, search, compiles = (
        _largest_for_workload(cell, model, say, limits)
        if isinstance(model, Workload)
        else _largest_for_step(cell, say, limits)
    )
    best = fastest_in(search, budget_of(cell))
    return with_notes(replace(best, compiles=compiles + best.compiles), cell, model, limits)


def _next_size(loads: dict[int, float], low: int, high: int) -> int:
    """Where the line through the last two sizes reaches a load of 1; in doubt, the middle."""
    if len(loads) < 2:
        return min(4 * low if low < 4 else low + 1, high - 1)
    (a, load_a), (b, load_b) = list(loads.items())[-2:]
    slope = (load_b - load_a) / (b - a)
    if slope <= 0 or len(loads) > 8:
        return min((low + high) // 2, 8 * low)
    return min(max(int(b + (1 - load_b) / slope), low + 1), high - 1)


def _in_a_notebook(line: str) -> None:
    if "ipykernel" in sys.modules:
        print(line, flush=True)


def plan(
    model: str | dict[str, Any] | Workload | OwnStep,
    budget: str | int | None = None,
    *,
    offload: bool = True,
    maxtext: bool = False,
    progress: Say = _in_a_notebook,
    tokens: str | int | None = None,
    price: float | None = None,
    **settings: Any,
) -> Planned:
    """The fastest plan whose compiled peak fits a budget, and whose offloading fits the host.

    Args:
        model: As in a config, a Workload with a `sample_batch`, or what `from_step` returns.
        budget: Per device, such as "40GiB". By default, what JAX may use of the device, less 5%
            on an accelerator.
        offload: With False, no plan keeps tensors or state in the host's memory.
        maxtext: With True, only plans that MaxText can run. The result has `maxtext_flags`.
        progress: Gets a line of text at each stage. By default a notebook prints them.
        tokens: To train on, such as "300B". The result then has `train_hours`.
        price: Of one device for an hour. The result then has `cost`.
        settings: One value each for a config's settings, such as `batch_size` and `target`. With
            `sharding="auto"` or `devices="auto"`, the plan has the `layout` that was chosen.

    Raises:
        NothingFits: With the least that was found.
    """
    set_default_variables()
    if isinstance(model, Workload) and model.sample_batch is None:
        raise InputError("model: has no sample_batch. Add one, to give the batch's shape")
    settings |= {} if budget is None else {"memory_limit": budget}
    limits, is_object = Limits(offload, maxtext), isinstance(model, Workload | OwnStep)
    if maxtext and is_object:
        raise Unsupported("maxtext: MaxText cannot run a model that is given as an object. Name it")
    cell = one_cell("plan", "dummy" if is_object else model, AUTO.name, settings)
    pricing = Pricing.parse({"tokens": tokens, "price": price})
    pricing.check_price([cell.settings()["target"]])
    if not isinstance(model, Workload | OwnStep):
        return with_cost(fastest(cell, progress, limits=limits), pricing)
    given = call_of(cell, model) if isinstance(model, OwnStep) else model
    found = replace(fastest(cell, progress, given, limits), model_code=OWN_CODE, _names_model=False)
    # The cell's seq_len says nothing of a model that brings its own batches.
    found = replace(found, tokens_per_s=None) if "seq_len" not in settings else found
    return with_cost(found, pricing)
