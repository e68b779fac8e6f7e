"""The fastest plan for a step under `rematlab.jit`: remembered, or else searched for."""

import contextlib
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax

from rematlab.analysis.capacity import default_budget, device_capacity
from rematlab.analysis.compiler import compile_traced
from rematlab.analysis.function_step import Call, FunctionStep
from rematlab.ir.jaxprs import narrowest_dtype
from rematlab.progress import Say, heartbeat
from rematlab.remat.cut.segments import check_applies, needs_no_checkpoint
from rematlab.search import remembered
from rematlab.search.candidates import Candidate, Trial
from rematlab.search.loop import Search
from rematlab.search.planned import Planned
from rematlab.search.segments.candidates import PLAIN, host_budget_of
from rematlab.search.splits.candidates import FunctionSource
from rematlab.spec.cell import OWN_CODE
from rematlab.spec.errors import InputError, NothingFits, Unsupported, quote
from rematlab.spec.plan import Plan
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
    source: FunctionSource, path: Path, budget_bytes: int, say: Say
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


def fastest_step(
    call: Call, budget_bytes: int | None, say: Say, *, split: bool, offload: bool
) -> Found:
    """The fastest plan for a call. A remembered plan is compiled too, so none goes unproved.

    Raises:
        NothingFits: With the least that was found.
    """
    with heartbeat("tracing"):
        plain = call.under(PLAIN)
    capacity = device_capacity(plain.target, plain.devices)
    budget_bytes = budget_bytes or default_budget(capacity, plain.target)
    source = FunctionSource(plain, say, capacity, split=split, offload=offload)
    path = remembered.path_of(plain, budget_bytes, split, offload)
    if not (search := _recalled(source, path, budget_bytes, say)):
        search = Search(source, say)
        search.run_or_raise(budget_bytes)
        # Before the race, so that the search outlives a process that is killed in it.
        remembered.remember(path, search.finalists(budget_bytes)[0].plan)
    source.may_run = _is_worth_racing(search, budget_bytes)
    planned = search.winner(budget_bytes)
    if planned.plan != search.finalists(budget_bytes)[0].plan:
        remembered.remember(path, planned.plan)
    sizes = f"{format_bytes(planned.peak_bytes)} of {format_bytes(budget_bytes)}"
    say(f"Fits in {sizes}: {planned.plan.describe()}")
    step = next(trial.step for trial in search.history.trials if trial.plan == planned.plan)
    return _found(planned, step)


def _found(planned: Planned, step: FunctionStep) -> Found:
    warnings = planned.warnings
    if step.target:
        dtype = narrowest_dtype(step.traced.jaxpr.jaxpr)
        warnings = (*step.target.warnings(dtype, step.devices), *warnings)
    return Found(dataclasses.replace(planned, model_code=OWN_CODE, warnings=warnings), step.jitted)


def step_under(call: Call, plan: Plan, budget_bytes: int | None) -> Found:
    """A call under a given plan, which is compiled and not searched for.

    Raises:
        NothingFits: If it needs more than a budget that was given.
    """
    check_applies(plan.unsplit())
    with heartbeat("compiling"):
        step = call.under(plan)
        if not (step.has_checkpoint or needs_no_checkpoint(plan)):
            raise Unsupported(
                f"plan {quote(plan.name)} recomputes, but the step gives no function to "
                "rematlab.checkpoint without a plan. Wrap its loss function in that"
            )
        if not step.has_checkpoint:
            plan = plan.replace(save=PLAIN.save)
        with step.as_it_runs():
            compiled = compile_traced(step.traced)
    compiled.runnable()
    if budget_bytes and not compiled.fits(budget_bytes):
        raise NothingFits(
            f"plan {quote(plan.name)} needs {format_bytes(compiled.peak_bytes)}, over the budget "
            f"of {format_bytes(budget_bytes)}. Leave out `plan`, to search for one that fits",
            plan,
            compiled.peak_bytes,
        )
    target = step.target
    budget_bytes = budget_bytes or default_budget(device_capacity(target, step.devices), target)
    candidate = Candidate(step_s=0, counted_bytes=0, guessed_bytes=1, make_plan=lambda: plan)
    trial = Trial(candidate, step, compiled, host_budget_of(step))
    return _found(Planned.of(trial, budget_bytes, compiles=1, step_s=None), step)
