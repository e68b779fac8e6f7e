"""The fastest plan for a step under `rematlab.jit`: remembered, or else searched for."""

import contextlib
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax

from rematlab.analysis.capacity import default_budget, device_capacity
from rematlab.analysis.function_step import Call, FunctionStep
from rematlab.ir.jaxprs import narrowest_dtype
from rematlab.progress import Say, heartbeat
from rematlab.search import remembered
from rematlab.search.loop import Search
from rematlab.search.planned import Planned
from rematlab.search.segments.candidates import PLAIN, SegmentSource
from rematlab.spec.cell import OWN_CODE
from rematlab.spec.errors import InputError, Unsupported
from rematlab.spec.units import format_bytes
from rematlab.workload import Tree


class Found(NamedTuple):
    """A plan that fits, and the jitted step that runs under it."""

    planned: Planned
    jitted: Callable[..., Tree]


def _is_worth_racing(search: Search[FunctionStep], budget_bytes: int) -> bool:
    """Whether there is a choice, and running the step on copies of its arguments does no harm."""
    first, *others = finalists = search.finalists(budget_bytes)
    if not others or first.step.traced.jaxpr.effects:
        return False
    leaves = jax.tree.leaves(first.step.call.arguments)
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves):
        return False
    # The user's own arguments stay on the device meanwhile.
    stats = first.compiled.stats
    room = search.source.capacity_bytes - (stats.argument_size_in_bytes if stats else 0)
    return all(one.fits(room) for one in finalists)


def _recalled(
    source: SegmentSource, path: Path, budget_bytes: int, say: Say
) -> Search[FunctionStep] | None:
    """A search that has compiled only the remembered plan, if there is one and it fits."""
    if not (plan := remembered.recall(path)):
        return None
    say(f"Using the plan in {path}")
    search = Search(source, say)
    with contextlib.suppress(InputError, Unsupported):
        search.compile(source.candidate_of(plan))
    if search.finalists(budget_bytes):
        return search
    say("That plan no longer fits, so the search starts anew")
    return None


def fastest_step(call: Call, budget_bytes: int | None, say: Say, offload: bool) -> Found:
    """The fastest plan for a call. A remembered plan is compiled too, so none goes unproved.

    Raises:
        NothingFits: With the least that was found.
    """
    with heartbeat("tracing"):
        plain = call.under(PLAIN)
    capacity = device_capacity(plain.target, plain.devices)
    budget_bytes = budget_bytes or default_budget(capacity, plain.target)
    source = SegmentSource(plain, say, capacity, offload=offload)
    path = remembered.path_of(plain, budget_bytes, offload)
    if not (search := _recalled(source, path, budget_bytes, say)):
        search = Search(source, say)
        search.run_or_raise(budget_bytes)
        # Before the race, so that the search outlives a process that is killed in it.
        remembered.remember(path, search.finalists(budget_bytes)[0].plan)
    source.may_run = _is_worth_racing(search, budget_bytes)
    planned = search.winner(budget_bytes)
    if planned.plan != search.finalists(budget_bytes)[0].plan:
        remembered.remember(path, planned.plan)
    warnings = planned.warnings
    if plain.target:
        dtype = narrowest_dtype(plain.traced.jaxpr.jaxpr)
        warnings = (*plain.target.warnings(dtype, plain.devices), *warnings)
    sizes = f"{format_bytes(planned.peak_bytes)} of {format_bytes(budget_bytes)}"
    say(f"Fits in {sizes}: {planned.plan.describe()}")
    step = next(trial.step for trial in search.history.trials if trial.plan == planned.plan)
    return Found(dataclasses.replace(planned, model_code=OWN_CODE, warnings=warnings), step.jitted)
