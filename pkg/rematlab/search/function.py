"""The fastest plan for a step under `rematlab.jit`: remembered, or else searched for."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from rematlab.analysis.capacity import default_budget, device_capacity
from rematlab.analysis.function_step import Call, FunctionStep
from rematlab.analysis.jittable import Arguments
from rematlab.ir.jaxprs import narrowest_dtype
from rematlab.planner.planning import fastest_of
from rematlab.progress import heartbeat
from rematlab.remat.cut.objects import NnxObjects
from rematlab.runtime.exhaustion import is_out_of_memory
from rematlab.search import remembered
from rematlab.search.limits import Limits
from rematlab.search.loop import Say
from rematlab.search.planned import Planned
from rematlab.search.segments.search import PLAIN, StepSearch
from rematlab.spec.cell import OWN_CODE
from rematlab.spec.errors import InputError
from rematlab.spec.target import Target
from rematlab.spec.units import format_bytes
from rematlab.workload import Tree


class Found(NamedTuple):
    """A plan that fits, and the jitted step that runs under it."""

    planned: Planned
    jitted: Callable[..., Tree]


def _copied(arguments: Arguments) -> Arguments:
    def copy(leaf: Tree) -> Tree:
        return jnp.copy(leaf) if isinstance(leaf, jax.Array) else leaf

    return NnxObjects(arguments).mapped(lambda tree: jax.tree.map(copy, tree)).tree


def _is_worth_racing(search: StepSearch, budget_bytes: int) -> bool:
    """Whether there is a choice, and running the step on copies of its arguments does no harm."""
    finalists = search.finalists(budget_bytes)
    leaves = jax.tree.leaves(search.step.arguments)
    if len(finalists) < 2 or search.plain.traced.jaxpr.effects:
        return False
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves):
        return False
    # The user's own arguments stay on the device meanwhile.
    stats = finalists[0].compiled.stats
    room = search.capacity_bytes - (stats.argument_size_in_bytes if stats else 0)
    return all(one.fits(room) for one in finalists)


def _raced(search: StepSearch, budget_bytes: int) -> Planned:
    """The winner of a race, if there is room for one; otherwise the best by the estimate."""
    if _is_worth_racing(search, budget_bytes):
        search.inputs = lambda: _copied(search.step.arguments)
        try:
            return fastest_of(search, budget_bytes)
        except Exception as error:
            # The program's other arrays may have taken the room.
            if not is_out_of_memory(error):
                raise
        search.say("There is no room to time them, so the estimate decides")
        search.inputs = None
    return fastest_of(search, budget_bytes)


def _target_warnings(target: Target | None, plain: FunctionStep) -> list[str]:
    """What the target lacks for the step, whose dtype is that of its narrowest tensors."""
    if target is None:
        return []
    return target.warnings(narrowest_dtype(plain.traced.jaxpr.jaxpr), plain.placement.devices)


def fastest_step(step: Call, budget_bytes: int | None, say: Say, limits: Limits) -> Found:
    """Raises NothingFits. A remembered plan is compiled too, so none is returned unproved."""
    with heartbeat("tracing"):
        plain = step.under(PLAIN)
    capacity = device_capacity(step.target, plain.placement.devices)
    budget_bytes = budget_bytes or default_budget(capacity, step.target)
    search = StepSearch(step, plain, say, capacity, limits=limits)
    path = remembered.path_of(plain, step.target, budget_bytes, limits)
    if plan := remembered.recall(path):
        say(f"Using the plan in {path}")
        with contextlib.suppress(InputError):
            search.adopt(plan)
    if not search.finalists(budget_bytes):
        search = StepSearch(step, plain, say, capacity, limits=limits)
        if not (finalists := search.run(budget_bytes)):
            raise search.nothing_fits(budget_bytes)
        # Before the race, so that the search outlives a process that is killed in it.
        remembered.remember(path, finalists[0].plan)
        planned = _raced(search, budget_bytes)
        if planned.plan != finalists[0].plan:
            remembered.remember(path, planned.plan)
    else:
        planned = fastest_of(search, budget_bytes)
    warnings = (*_target_warnings(step.target, plain), *planned.warnings)
    planned = dataclasses.replace(planned, model_code=OWN_CODE, warnings=warnings)
    sizes = f"{format_bytes(planned.peak_bytes)} of {format_bytes(budget_bytes)}"
    say(f"Fits in {sizes}: {planned.plan.describe()}")
    return Found(planned, next(t.program.jitted for t in search.trials if t.plan == planned.plan))
