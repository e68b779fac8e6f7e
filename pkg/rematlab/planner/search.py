"""Compiles what the cost model proposes, and corrects the model, until nothing better is left."""

import bisect
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from rematlab.measure.compiler import Compiled, compile_traced
from rematlab.measure.environment import capacity_bytes
from rematlab.measure.program import Program
from rematlab.planner.costs import FEATURE_PENALTY, FRAME_FIELDS, CostModel
from rematlab.planner.solver import Point
from rematlab.planner.space import Family, families, point_of
from rematlab.spec.plan import Plan
from rematlab.spec.units import format_bytes

# A plan is compiled only if it is rated this much faster than the best that is known to fit.
WORTH_COMPILING = 0.02
# A family that was never compiled gets the benefit of the doubt.
OPTIMISM = 0.92
MAX_COMPILES = 16
LEAST_TRIES = 3

Say = Callable[[str], None]


@dataclass(frozen=True, eq=False)
class Proposal:
    """A plan of the space."""

    family: Family
    point: Point

    @property
    def plan(self) -> Plan:
        return self.family.plan(self.point)

    @property
    def rating_s(self) -> float:
        features = (self.family.schedule != "uniform") * 2
        return self.family.frame.seconds(self.point) * (1 + FEATURE_PENALTY * features)


@dataclass(frozen=True, eq=False)
class Trial(Proposal):
    """One that was compiled."""

    program: Program
    compiled: Compiled

    def fits(self, budget_bytes: float) -> bool:
        return bool(self.compiled.stats) and self.compiled.peak_bytes <= budget_bytes

    @property
    def workspace_bytes(self) -> float:
        return self.compiled.peak_bytes - self.family.frame.bytes(self.point)


class Search:
    """One cell's space, and all that has been compiled of it, for any number of budgets."""

    def __init__(
        self, program: Program, say: Say, *, measure: bool = True, accumulate: bool = True
    ) -> None:
        self.program, self._say = program, say
        say(
            "Tracing the blocks"
            + (" and timing them" if measure and not program.cell.target else "")
        )
        with program.tracing():
            self.model = CostModel(program, measure)
            self.families = families(self.model, accumulate)
        self.trials: list[Trial] = []

    def _workspace(self, family: Family, doubt: float = OPTIMISM) -> float:
        """From the nearest program that was compiled."""
        frame = family.frame

        def distance(trial: Trial) -> int:
            other = trial.family
            fields = sum(
                getattr(frame.plan, f) != getattr(other.frame.plan, f) for f in FRAME_FIELDS
            )
            return 2 * fields + (family.schedule != other.schedule)

        if not self.trials:
            return frame.workspace_bytes
        nearest = min(reversed(self.trials), key=distance)
        other = nearest.family
        # Chunks of a head that is not the peak change nothing.
        alike = (
            frame.plan.model_copy(update={"loss_chunks": other.frame.plan.loss_chunks})
            == other.frame.plan
        )
        if alike and (family.schedule, frame.workspace_bytes) == (
            other.schedule,
            other.frame.workspace_bytes,
        ):
            return nearest.workspace_bytes
        ratio = nearest.workspace_bytes / other.frame.workspace_bytes
        return doubt * max(ratio, 0) * frame.workspace_bytes

    def _untried(self, family: Family, points: list[Point]) -> list[Point]:
        tried = [trial.point for trial in self.trials if trial.family is family]
        return [point for point in points if not any(point is one for one in tried)]

    def proposals(self, budget_bytes: float, doubt: float = OPTIMISM) -> list[Proposal]:
        """Each family's fastest plan that should fit and has not been compiled, best first."""
        found = []
        for family in self.families:
            room = budget_bytes - self._workspace(family, doubt)
            failed = [t for t in self.trials if t.family is family and not t.fits(budget_bytes)]
            for trial in failed:
                # Each miss backs off further, so that a model that stays wrong still converges.
                over = max(trial.compiled.peak_bytes - budget_bytes, 1) * 2 ** (len(failed) - 1)
                room = min(room, family.frame.bytes(trial.point) - over)
            count = bisect.bisect_right(family.points, room, key=family.frame.bytes)
            best = self._untried(family, family.points[max(count - 1, 0) : count])
            found += [Proposal(family, point) for point in best]
        return sorted(found, key=lambda proposal: proposal.rating_s)

    def smallest(self) -> Iterator[Proposal]:
        """Each time, the plan that should need least of those that have not been compiled."""

        def expected(one: Proposal) -> tuple[float, float]:
            return one.family.frame.bytes(one.point) + self._workspace(one.family), one.rating_s

        while firsts := [
            Proposal(f, p) for f in self.families for p in self._untried(f, f.points[:1])
        ]:
            best = min(firsts, key=expected)
            if self.trials and expected(best)[0] >= self.least.compiled.peak_bytes:
                return
            yield best

    @property
    def least(self) -> Trial:
        """The compiled plan that needs least."""
        return min(self.trials, key=lambda trial: trial.compiled.peak_bytes)

    def compile(self, proposal: Proposal) -> Trial:
        """Compile a plan's whole step, and learn from it."""
        self._say(f"Compile {len(self.trials) + 1}: {proposal.plan.describe()}")
        program = self.program.under(proposal.plan)
        trial = Trial(proposal.family, proposal.point, program, compile_traced(program.traced))
        self._say(f"  needs {format_bytes(trial.compiled.peak_bytes)}")
        self.trials.append(trial)
        return trial

    def adopt(self, plan: Plan) -> None:
        """Compile a plan that came from elsewhere, as one more of the space."""
        with self.program.tracing():
            point = point_of(self.model.layers(1), plan)
            self.compile(Proposal(Family(self.model.frame(plan), plan.schedule, [point]), point))

    def fitting(self, budget_bytes: float) -> list[Trial]:
        """The compiled plans that fit, best rated first."""
        return sorted((t for t in self.trials if t.fits(budget_bytes)), key=lambda t: t.rating_s)

    def run(self, budget_bytes: float) -> list[Trial]:
        """Search, and return `fitting`, which is empty if nothing does."""
        if self.program.cell.target and self.program.cell.target.platform == "tpu":
            budget_bytes = min(budget_bytes, capacity_bytes(self.program.cell))
        last_resorts = 0
        for done in range(MAX_COMPILES + LEAST_TRIES):
            known = self.fitting(budget_bytes)
            proposal = (
                next(iter(self.proposals(budget_bytes)), None) if done < MAX_COMPILES else None
            )
            if known and not (
                proposal and proposal.rating_s * (1 + WORTH_COMPILING) < known[0].rating_s
            ):
                break
            if not proposal:
                last_resorts += 1
                proposal = next(self.smallest(), None)
            if not proposal or last_resorts > LEAST_TRIES:
                break
            self.compile(proposal)
        return self.fitting(budget_bytes)
