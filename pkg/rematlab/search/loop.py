"""Compiles what the cost model proposes, and corrects the model, until nothing better is left."""

import abc
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import jax

from rematlab.analysis.capacity import has_host_memory
from rematlab.analysis.compiler import Compiled, compile_traced
from rematlab.analysis.host_budget import job_can_hold
from rematlab.planner.costs import FEATURE_PENALTY, Frame
from rematlab.planner.space import Family
from rematlab.progress import heartbeat
from rematlab.search.limits import Limits
from rematlab.search.solver import Cost
from rematlab.spec.errors import NothingFits, Unsupported
from rematlab.spec.plan import Plan
from rematlab.spec.target import Target
from rematlab.spec.units import format_bytes

LEAST_TRIES = 3
# Up to so many plans, rated within this of the best, are raced.
RACERS = 3
RACE_WITHIN = 0.10
MAX_RACED_STEP_S = 10

Say = Callable[[str], None]


class _Traced(Protocol):
    @property
    def traced(self) -> jax.stages.Traced: ...


Step = TypeVar("Step", bound=_Traced)
"""A whole step under one plan."""


@dataclass(frozen=True, eq=False)
class Proposal:
    """A plan of the space."""

    family: Family
    point: Cost

    @property
    def plan(self) -> Plan:
        return self.family.plan(self.point)

    @property
    def host_bytes(self) -> float:
        """What one device keeps on its host, by count."""
        return self.family.frame.host_bytes + self.family.frame.share * self.point.host_bytes

    @property
    def rating_s(self) -> float:
        features = (self.family.schedule != "uniform") * 2
        return self.family.frame.seconds(self.point) * (1 + FEATURE_PENALTY * features)


@dataclass(frozen=True, eq=False)
class Trial(Proposal, Generic[Step]):
    """One that was compiled."""

    program: Step
    compiled: Compiled
    host_budget_bytes: int

    @property
    def fits_host(self) -> bool:
        return (self.compiled.host_bytes or 0) <= self.host_budget_bytes

    def fits(self, budget_bytes: float) -> bool:
        """Whether it fits so many bytes of a device, and its host too."""
        return self.compiled.fits(budget_bytes) and self.fits_host

    @property
    def workspace_bytes(self) -> float:
        return self.compiled.peak_bytes - self.family.frame.bytes(self.point)


class Search(abc.ABC, Generic[Step]):
    """A space of plans, and all that has been compiled of it, for any number of budgets.

    A subclass lists the space, and says how compiled plans correct the memory of the others.

    Attributes:
        capacity_bytes: Of one device.
        host_budget_bytes: What one device may keep on its host.
        refused: The proposals that could not be traced or compiled, and why.
    """

    # A plan is compiled only if it is rated this much faster than the best that is known to fit.
    worth_compiling = 0.02
    # For one budget, it takes no proposal after so many compiles, and ends after the second number
    # if a plan fits by then.
    max_proposals = 16
    enough_compiles = math.inf

    def __init__(
        self,
        say: Say,
        target: Target | None,
        capacity_bytes: int,
        host_budget_bytes: int,
        limits: Limits,
    ) -> None:
        self.say, self.target, self.limits = say, target, limits
        self.capacity_bytes, self.host_budget_bytes = capacity_bytes, host_budget_bytes
        self.families: list[Family] = []
        self.trials: list[Trial[Step]] = []
        self.refused: list[tuple[Proposal, Unsupported]] = []

    @abc.abstractmethod
    def _list_families(self) -> None:
        """Set `families` to the plans whose count of the host is within `_host_room`."""

    @abc.abstractmethod
    def _under(self, plan: Plan) -> Step:
        """Trace the step."""

    @abc.abstractmethod
    def _expected(self, one: Proposal) -> tuple[float, float]:
        """The peak that the compiler should give, and the rating."""

    @abc.abstractmethod
    def proposals(self, budget_bytes: float) -> list[Proposal]:
        """Each family's fastest plan that should fit and has not been compiled, best first."""

    @abc.abstractmethod
    def _long_shot(self, budget_bytes: float, under_s: float, misses: int) -> Proposal | None:
        """A plan rated under `under_s` that should not fit, and still may."""

    @abc.abstractmethod
    def race(self, trials: Sequence[Trial[Step]]) -> list[float]:
        """Their step times, from steps in turns."""

    @abc.abstractmethod
    def estimated_s(self, trial: Trial[Step]) -> float | None:
        """Its step time by the roofline; None if the step does work that cannot be counted."""

    @abc.abstractmethod
    def nothing_fits(self, budget_bytes: int) -> NothingFits:
        """The error that names `least`, what holds it, and what would help."""

    @staticmethod
    def _alike(one: Family, other: Family) -> bool:
        """Whether they need the same memory."""
        return one.frame is other.frame and one.schedule == other.schedule

    def _compiled(self, program: Step) -> Compiled:
        return compile_traced(program.traced)

    def _host_room(self, frame: Frame) -> float:
        """The host's budget, lowered by as much as like plans that missed it were undercounted."""
        shares = [
            trial.host_bytes / (trial.compiled.host_bytes or 1)
            for trial in self.trials
            if not trial.fits_host and trial.plan.streamed == frame.plan.streamed
        ]
        return self.host_budget_bytes * min([1, *shares])

    def _untried(self, family: Family, points: list[Cost]) -> list[Cost]:
        done = [*self.trials, *(proposal for proposal, _ in self.refused)]
        tried = [one.point for one in done if self._alike(one.family, family)]
        return [point for point in points if point not in tried]

    def smallest(self) -> Iterator[Proposal]:
        """Each time, the plan that should need least of those that have not been compiled."""
        while firsts := [
            Proposal(f, p) for f in self.families for p in self._untried(f, f.points[:1])
        ]:
            best = min(firsts, key=self._expected)
            peaks = [trial.compiled.peak_bytes for trial in self.trials if trial.fits_host]
            if self._expected(best)[0] >= min(peaks, default=math.inf):
                return
            yield best

    @property
    def compiles(self) -> int:
        """How many whole steps it has compiled."""
        return len(self.trials)

    @property
    def least(self) -> Trial[Step]:
        """The compiled plan that needs least of a device. Those that fit the host come first."""
        return min(self.trials, key=lambda trial: (not trial.fits_host, trial.compiled.peak_bytes))

    def compile(self, proposal: Proposal) -> Trial[Step]:
        """Compile a plan's whole step, and learn from it."""
        self.say(f"Compile {self.compiles + 1}: {proposal.plan.describe()}")
        with heartbeat("compiling"):
            program = self._under(proposal.plan)
            compiled = self._compiled(program)
        trial = Trial(proposal.family, proposal.point, program, compiled, self.host_budget_bytes)
        line = f"  needs {format_bytes(compiled.peak_bytes)}"
        if compiled.host_bytes:
            line += f", and {format_bytes(compiled.host_bytes)} on the host"
        self.say(line if trial.fits_host else f"{line}, which is too much")
        self.trials.append(trial)
        if not trial.fits_host:
            self._list_families()
        return trial

    def attempt(self, proposal: Proposal) -> Trial[Step] | None:
        """`compile`, or None for a plan that this step cannot run. The search goes on after it."""
        try:
            return self.compile(proposal)
        except Unsupported as error:
            self.say(f"  cannot be used: {error}")
            self.refused.append((proposal, error))
            return None

    def fitting(self, budget_bytes: float) -> list[Trial[Step]]:
        """The compiled plans that fit, best rated first."""
        return sorted((t for t in self.trials if t.fits(budget_bytes)), key=lambda t: t.rating_s)

    def run(self, budget_bytes: float) -> list[Trial[Step]]:
        """Search, and return `fitting`, which is empty if nothing does."""
        if self.target and self.target.platform == "tpu":
            budget_bytes = min(budget_bytes, self.capacity_bytes)
        last_resorts = misses = 0
        for done in range(self.max_proposals + LEAST_TRIES):
            known = self.fitting(budget_bytes)
            if known and done >= self.enough_compiles:
                break
            under_s = known[0].rating_s / (1 + self.worth_compiling) if known else math.inf
            best = self.proposals(budget_bytes)[:1] if done < self.max_proposals else []
            if best and best[0].rating_s < under_s:
                self.attempt(best[0])
            elif not known and last_resorts < LEAST_TRIES and (one := next(self.smallest(), None)):
                last_resorts += 1
                self.attempt(one)
            elif one := self._long_shot(budget_bytes, under_s, misses):
                misses += not ((trial := self.attempt(one)) and trial.fits(budget_bytes))
            else:
                break
        if self.refused and not self.trials:
            raise self.refused[0][1]
        return self.fitting(budget_bytes)

    def _close(self, budget_bytes: float) -> list[Trial[Step]]:
        fitting = self.fitting(budget_bytes)
        return [one for one in fitting if one.rating_s <= (1 + RACE_WITHIN) * fitting[0].rating_s]

    def finalists(self, budget_bytes: float) -> list[Trial[Step]]:
        """The plans that fit, and that the ratings cannot tell from the best."""
        return self._close(budget_bytes)[:RACERS]

    def narrowed_by(self) -> str:
        """Sentences on what kept plans out of the search, to follow "no plan fits"; or nothing."""
        text = ""
        if limits := self.limits.describe():
            text += f". The search had limits: {limits}"
        if self.refused:
            text += f". Some plans could not be used: {self.refused[0][1]}"
        if self.limits.offload and has_host_memory(self.target):
            share = format_bytes(self.host_budget_bytes)
            text += f". Each device could keep {share} in its host's memory"
        return text

    def can_run(self, trial: Trial[Step]) -> bool:
        """Whether it can be raced here."""
        fits_here = not self.target and trial.fits(self.capacity_bytes)
        return fits_here and trial.rating_s < MAX_RACED_STEP_S and job_can_hold(trial.compiled)
