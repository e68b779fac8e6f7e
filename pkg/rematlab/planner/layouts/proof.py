"""Compiles the best few that the estimate found, until the best of them is seen to fit."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

from rematlab.analysis.compiler import Compiled, compile_lowered, compile_traced, embedded_bytes
from rematlab.analysis.host_budget import host_budget_bytes, job_can_hold
from rematlab.cells.analysis import estimated_s
from rematlab.cells.environment import budget_of, capacity_bytes
from rematlab.cells.estimate.row import EXPERTS_MEMORY_ERROR
from rematlab.cells.estimate.step import abstract_model
from rematlab.cells.steps import Model
from rematlab.cells.workload_step import WorkloadStep
from rematlab.planner.advice import nothing_fits
from rematlab.planner.layouts.explain import in_a_loop, runners_up
from rematlab.planner.layouts.option import Estimate, Option
from rematlab.planner.layouts.search import TIE, LayoutSearch
from rematlab.planner.layouts.unrolling import unrolled
from rematlab.planner.limits import NO_LIMITS, Limits
from rematlab.planner.planned import PlannedCell, for_cell
from rematlab.planner.timing import race
from rematlab.progress import Say, heartbeat
from rematlab.search.planned import Planned, compiled_warnings
from rematlab.search.race import MAX_RACED_STEP_S
from rematlab.spec.cell import Cell
from rematlab.spec.errors import Unsupported
from rematlab.spec.plan import AUTO, Plan
from rematlab.spec.units import format_bytes
from rematlab.workload import Workload

MAX_COMPILES = 6
RIVALS_AFTER_A_MISS = 2
# After each miss, the next plan must leave so much more room, times the square of the misses.
BACK_OFF = 0.01


class _Proof(NamedTuple):
    option: Option
    estimate: Estimate
    program: WorkloadStep
    compiled: Compiled
    fits: bool

    @property
    def cost(self) -> float:
        return self.estimate.step_s * self.estimate.cell.devices


def _searched(cell: Cell, model: Model, say: Say, limits: Limits) -> LayoutSearch:
    if not isinstance(model, Workload):
        raise Unsupported(
            f"{'devices' if cell.chooses_devices else 'sharding'}: auto cannot choose for a "
            "from_step model, whose own code shards it. Give a number of devices, and no sharding"
        )
    limits.check(cell)
    search = LayoutSearch(cell, model, limits, say)
    search.run()
    return search


def _plan_of(asked: Cell, estimate: Estimate) -> Plan:
    """As it is stored: with its layout, under the name of the policy that was asked for."""
    layout = estimate.cell.layout if asked.chooses_layout else None
    return estimate.cell.plan.replace(name=asked.plan.name, layout=layout)


def estimated_plan(cell: Cell, say: Say) -> Plan:
    """The plan and layout that the estimate rates best; if none fits, the smallest."""
    model = abstract_model(cell)
    if not (cell.chooses_layout or isinstance(model, Workload)):
        raise Unsupported("auto: needs a compiler for a from_step model. Name a policy, or compile")
    search = _searched(cell, model, say, NO_LIMITS)
    leader = search.leader()
    if not (leader and leader.best):
        return _plan_of(cell, search.smallest().least)
    faster = unrolled(leader, leader.best) if cell.chooses_layout else None
    return _plan_of(cell, faster or leader.best)


class _Begun(NamedTuple):
    """A compile that another thread is working on."""

    option: Option
    estimate: Estimate
    program: WorkloadStep
    compiled: Future[Compiled]


def _proof(
    option: Option, estimate: Estimate, number: int, say: Say, begun: _Begun | None = None
) -> _Proof:
    cell = estimate.cell
    say(f"Compile {number}: {option.layout.describe()}; {cell.plan.describe()}")
    with heartbeat("compiling"):
        program = begun.program if begun else WorkloadStep(cell, option.workload)
        compiled = begun.compiled.result() if begun else compile_traced(program.traced)
    fits = compiled.fits(budget_of(cell)) and (compiled.host_bytes or 0) <= host_budget_bytes(cell)
    on_host = (
        f", and {format_bytes(compiled.host_bytes)} on the host" if compiled.host_bytes else ""
    )
    say(
        f"  needs {format_bytes(compiled.peak_bytes)}{on_host}; the estimate was "
        f"{format_bytes(estimate.peak_bytes)}{'' if fits else '; it does not fit'}"
    )
    option.compiled[cell.plan] = compiled.peak_bytes if fits else None
    return _Proof(option, estimate, program, compiled, fits)


def _relax(search: LayoutSearch, scale: float) -> None:
    """Take back what the first guess asked of uncompiled layouts beyond this."""
    for option in search.options:
        if option.scale > scale and not option.compiled:
            option.scale = scale
            option.solve()


def _proofs(search: LayoutSearch, begun: _Begun | None = None) -> list[_Proof]:
    """Each compile corrects the estimate of its layout's memory, and a miss that of all others.

    Experts compile slowly, so their first plan leaves room for the estimate's error.
    A compile that has `begun` counts as one. If no leader asks for it, it comes last.
    """
    proofs: list[_Proof] = []
    caution = 1 + EXPERTS_MEMORY_ERROR * search.cell.has_experts
    while len(proofs) + bool(begun) < MAX_COMPILES:
        option = search.leader()
        if option and not option.compiled and option.scale < caution:
            option.scale, cost = caution, option.cost
            option.solve()
            if not proofs and option.cost > (1 + TIE) * cost and search.leader() in (option, None):
                search.run(RIVALS_AFTER_A_MISS)
            continue
        option = option or search.smallest()
        estimate = option.best or option.least
        proven = min((one.cost for one in proofs if one.fits), default=None)
        is_worth_it = not proven or option.cost * (1 + TIE) < proven
        if estimate.cell.plan in option.compiled or not is_worth_it:
            break
        is_begun = begun and begun.estimate.cell == estimate.cell
        proof = _proof(option, estimate, len(proofs) + 1, search.say, begun if is_begun else None)
        proofs.append(proof)
        begun = None if is_begun else begun
        option.scale = proof.compiled.peak_bytes / estimate.peak_bytes
        if len(proofs) == 1:
            caution = max(option.scale, 1)
            _relax(search, caution)
        if not proof.fits:
            option.scale *= 1 + BACK_OFF * sum(not one.fits for one in proofs) ** 2
            caution = max(caution, option.scale)
        with heartbeat("estimating"):
            option.solve()
        if not proof.fits:
            search.run(RIVALS_AFTER_A_MISS)
    if begun:
        proofs.append(_proof(begun.option, begun.estimate, len(proofs) + 1, search.say, begun))
        if proofs[-1].fits and not begun.option.best:
            begun.option.best = begun.estimate
    return proofs


def _smaller(search: LayoutSearch, devices: int) -> list[Option]:
    """Those that should fit on fewer devices than these, from the fewest."""
    smaller = (option for option in search.options if option.best and option.cell.devices < devices)
    return sorted(smaller, key=lambda one: (one.cell.devices, one.least.peak_bytes))


def _first_proofs(search: LayoutSearch) -> list[_Proof]:
    """Those of the best plan. Meanwhile, a second thread compiles for the fewest devices.

    Only for a target: the compiler of a device that is here tunes on it, and needs it alone.
    """
    leader = search.leader()
    smaller = _smaller(search, leader.cell.devices) if leader and search.cell.target else []
    if not smaller:
        return _proofs(search)
    option, estimate = smaller[0], smaller[0].least
    with heartbeat("compiling"):
        program = WorkloadStep(estimate.cell, option.workload)
        # Lowering reads JAX's settings, and another thread would not have the caller's.
        lowered, embedded = program.traced.lower(), embedded_bytes(program.traced)
    with ThreadPoolExecutor(1) as pool:
        compiled = pool.submit(compile_lowered, lowered, embedded)
        return _proofs(search, _Begun(option, estimate, program, compiled))


def _fewest(search: LayoutSearch, proofs: list[_Proof]) -> int:
    """The fewest devices that are seen to fit. It adds to the proofs, while compiles are left."""
    fewest = min(one.option.cell.devices for one in proofs if one.fits)
    for option in _smaller(search, fewest):
        if len(proofs) < MAX_COMPILES and option.least.cell.plan not in option.compiled:
            proofs.append(_proof(option, option.least, len(proofs) + 1, search.say))
            if proofs[-1].fits:
                return option.cell.devices
    return fewest


def _unrolled_if_better(winner: _Proof, proofs: list[_Proof], say: Say) -> _Proof:
    """It adds to the proofs, if a compile is left."""
    if len(proofs) < MAX_COMPILES and (estimate := unrolled(winner.option, winner.estimate)):
        proofs.append(_proof(winner.option, estimate, len(proofs) + 1, say))
        if proofs[-1].fits:
            return proofs[-1]
    return winner


def _planned(asked: Cell, proof: _Proof, compiles: int) -> Planned:
    """Raced if it can run here."""
    cell, compiled = proof.estimate.cell, proof.compiled
    can_run = not cell.target and compiled.fits(capacity_bytes(cell)) and job_can_hold(compiled)
    is_raced = can_run and proof.estimate.step_s < MAX_RACED_STEP_S
    return Planned(
        _plan_of(asked, proof.estimate),
        None,
        compiled.peak_bytes,
        budget_of(cell),
        compiles,
        step_s=race(proof.program, [compiled.runnable()])[0] if is_raced else None,
        estimated_step_s=estimated_s(proof.program, compiled),
        host_bytes=compiled.host_bytes or None,
        host_budget_bytes=host_budget_bytes(cell) if compiled.host_bytes else None,
        warnings=compiled_warnings(cell.target, compiled),
    )


def cheapest(cell: Cell, say: Say, model: Model, limits: Limits) -> PlannedCell:
    """The layout and plan that take the fewest device-hours, and fit by the compiler.

    Raises:
        NothingFits: With the least that was compiled.
    """
    search = _searched(cell, model, say, limits)
    proofs = _first_proofs(search)
    fitting = [one for one in proofs if one.fits]
    if not fitting:
        least = min(proofs, key=lambda one: one.compiled.peak_bytes)
        hint = "" if cell.plan == AUTO else f", with the policy {cell.plan.name}"
        narrowed_by = f". That was on {least.option.layout.describe()}{hint}"
        raise nothing_fits(least.program, least.compiled, budget_of(least.option.cell), narrowed_by)
    winner = min(fitting, key=lambda one: one.cost)
    winner.option.best = winner.estimate
    fewest = _fewest(search, proofs) if cell.chooses_devices else None
    answer = _unrolled_if_better(winner, proofs, say)
    found = for_cell(_planned(cell, answer, len(proofs)), answer.program.cell, model, limits)
    others = runners_up(search, winner.option)
    if answer is not winner:
        others = (in_a_loop(winner.estimate, answer.estimate), *others)
    return replace(found, fewest_devices=fewest, runners_up=others)
