"""Compiles what the cost model proposes, and corrects the model, until nothing better is left."""

import bisect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from rematlab.analysis.compiler import Compiled, compile_traced
from rematlab.analysis.environment import capacity_bytes
from rematlab.analysis.program import Program
from rematlab.planner.costs import FEATURE_PENALTY, FRAME_FIELDS, CostModel
from rematlab.planner.solver import Point
from rematlab.planner.space import Family, families, point_of
from rematlab.spec.plan import Plan
from rematlab.spec.units import format_bytes

# A plan is compiled only if it is rated this much faster than the best that is known to fit.
WORTH_COMPILING = 0.02
# Before the search ends, it tries clearly faster plans that would fit with this share of the
# workspace, until so many of them have not.
LONG_SHOT_SHARE = 0.7
LONG_SHOT_MISSES = 3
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
        return self.compiled.fits(budget_bytes)

    @property
    def workspace_bytes(self) -> float:
        return self.compiled.peak_bytes - self.family.frame.bytes(self.point)


def _alike(one: Family, other: Family) -> bool:
    """Whether they need the same memory. Chunks of a head that is not the peak change nothing."""
    a, b = one.frame, other.frame
    return (one.schedule, a.workspace_bytes) == (other.schedule, b.workspace_bytes) and all(
        getattr(a.plan, f) == getattr(b.plan, f) for f in FRAME_FIELDS if f != "loss_chunks"
    )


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
            self.families = families(self.model, accumulate, say)
        self.trials: list[Trial] = []

    def _workspace(self, family: Family, caution: float = 1, *, lucky: bool = False) -> float:
        """From the nearest program that was compiled; if `lucky`, the least that may be hoped."""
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
        ratio = frame.workspace_bytes / other.frame.workspace_bytes
        if lucky:
            # Much of it may not grow with the microbatch.
            return LONG_SHOT_SHARE * min(ratio, 1) * max(nearest.workspace_bytes, 0)
        if _alike(family, other):
            return nearest.workspace_bytes
        return caution * ratio * max(nearest.workspace_bytes, 0)

    def _untried(self, family: Family, points: list[Point]) -> list[Point]:
        tried = [trial.point for trial in self.trials if _alike(trial.family, family)]
        return [point for point in points if not any(point is one for one in tried)]

    def proposals(self, budget_bytes: float, caution: float = 1) -> list[Proposal]:
        """Each family's fastest plan that should fit and has not been compiled, best first."""
        found = []
        for family in self.families:
            room = budget_bytes - self._workspace(family, caution)
            failed = [t for t in self.trials if t.family is family and not t.fits(budget_bytes)]
            for trial in failed:
                # Each miss backs off further, so that a model that stays wrong still converges.
                over = max(trial.compiled.peak_bytes - budget_bytes, 1) * 2 ** (len(failed) - 1)
                room = min(room, family.frame.bytes(trial.point) - over)
            count = bisect.bisect_right(family.points, room, key=family.frame.bytes)
            best = self._untried(family, family.points[max(count - 1, 0) : count])
            found += [Proposal(family, point) for point in best]
        return sorted(found, key=lambda proposal: proposal.rating_s)

    def _expected(self, one: Proposal) -> tuple[float, float]:
        return one.family.frame.bytes(one.point) + self._workspace(one.family), one.rating_s

    def _long_shot(self, budget_bytes: float, under_s: float, misses: int) -> Proposal | None:
        """The likeliest to fit of the plans rated under this, whose workspace is in doubt."""
        found = []
        for family in self.families:
            # Keeping a tensor can shrink the workspace, but moving a range's end hardly does.
            is_smooth = family.schedule in ("by layer", "binomial")
            if is_smooth and any(_alike(trial.family, family) for trial in self.trials):
                continue
            room = budget_bytes - self._workspace(family, lucky=True)
            count = bisect.bisect_right(family.points, room, key=family.frame.bytes)
            small = (Proposal(family, p) for p in self._untried(family, family.points[:count]))
            found += [one for one in small if one.rating_s < under_s][:1]
        # A uniform plan shows best what its tensors do to the workspace, so those go first.
        uniform = [one for one in found if one.family.schedule == "uniform"]
        pool = uniform if uniform and misses < LONG_SHOT_MISSES - 1 else found
        return min(pool, key=self._expected, default=None) if misses < LONG_SHOT_MISSES else None

    def smallest(self) -> Iterator[Proposal]:
        """Each time, the plan that should need least of those that have not been compiled."""
        while firsts := [
            Proposal(f, p) for f in self.families for p in self._untried(f, f.points[:1])
        ]:
            best = min(firsts, key=self._expected)
            if self.trials and self._expected(best)[0] >= self.least.compiled.peak_bytes:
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
        last_resorts = misses = 0
        for done in range(MAX_COMPILES + LEAST_TRIES):
            known = self.fitting(budget_bytes)
            under_s = known[0].rating_s / (1 + WORTH_COMPILING) if known else math.inf
            best = self.proposals(budget_bytes)[:1] if done < MAX_COMPILES else []
            if best and best[0].rating_s < under_s:
                self.compile(best[0])
            elif not known and last_resorts < LEAST_TRIES and (one := next(self.smallest(), None)):
                last_resorts += 1
                self.compile(one)
            elif one := self._long_shot(budget_bytes, under_s, misses):
                misses += not self.compile(one).fits(budget_bytes)
            else:
                break
        return self.fitting(budget_bytes)
