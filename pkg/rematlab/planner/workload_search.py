"""The search for a Workload: it learns each family's workspace from the nearest compiled plan."""

import bisect
from collections.abc import Sequence

from rematlab.analysis.host_budget import host_budget_bytes
from rematlab.cells.analysis import estimated_s
from rematlab.cells.environment import capacity_bytes
from rematlab.cells.workload_step import WorkloadStep
from rematlab.ir.flops import Uncountable, live, matmul_flops
from rematlab.planner.advice import nothing_fits
from rematlab.planner.costs import FRAME_FIELDS, CostModel
from rematlab.planner.space import Family, frames_and_fronts, point_of
from rematlab.planner.timing import race
from rematlab.progress import heartbeat
from rematlab.search.limits import NO_LIMITS, Limits
from rematlab.search.loop import RACE_WITHIN, RACERS, Proposal, Say, Search, Trial
from rematlab.spec.errors import NothingFits
from rematlab.spec.plan import Plan

# Before the search ends, it tries clearly faster plans that would fit with this share of the
# workspace, until so many of them have not.
LONG_SHOT_SHARE = 0.7
LONG_SHOT_MISSES = 3
# Rivals for the race are compiled only up to so many compiles.
USUAL_COMPILES = 6
# A rival tests another frame, and is not worth a second compile, so it gets more workspace.
RIVAL_CAUTION = 1.2


class WorkloadSearch(Search[WorkloadStep]):
    """One cell's space, with all strategies that are exact for its model."""

    def __init__(
        self,
        program: WorkloadStep,
        say: Say,
        *,
        measure: bool = True,
        accumulate: bool = True,
        limits: Limits = NO_LIMITS,
    ) -> None:
        cell = program.cell
        super().__init__(say, cell.target, capacity_bytes(cell), host_budget_bytes(cell), limits)
        self.program = program
        say("Tracing the blocks" + (" and timing them" if measure and not self.target else ""))
        with heartbeat("working on the blocks"), program.tracing():
            self.model = CostModel(program, measure)
            self._frames, self._fronts = frames_and_fronts(self.model, accumulate, limits, say)
        self._list_families()

    def _list_families(self) -> None:
        self.families = []
        for frame in self._frames:
            fronts = self._fronts[frame.plan.mlp_chunks]
            self.families += fronts.families(frame, self._host_room(frame))

    def _under(self, plan: Plan) -> WorkloadStep:
        return self.program.under(plan)

    @staticmethod
    def _alike(one: Family, other: Family) -> bool:
        """Whether they need the same memory. Chunks of a head below the peak change nothing."""
        a, b = one.frame, other.frame
        return (one.schedule, a.workspace_bytes) == (other.schedule, b.workspace_bytes) and all(
            getattr(a.plan, f) == getattr(b.plan, f) for f in FRAME_FIELDS if f != "loss_chunks"
        )

    def _workspace(self, family: Family, caution: float = 1, *, lucky: bool = False) -> float:
        """From the nearest program that was compiled; if `lucky`, the least that may be hoped."""
        frame = family.frame

        def distance(trial: Trial[WorkloadStep]) -> int:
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
        if self._alike(family, other):
            return nearest.workspace_bytes
        return caution * ratio * max(nearest.workspace_bytes, 0)

    def proposals(self, budget_bytes: float, caution: float = 1) -> list[Proposal]:
        """Each family's fastest plan that should fit and has not been compiled, best first."""
        found = []
        for family in self.families:
            room = budget_bytes - self._workspace(family, caution)
            own = (trial for trial in self.trials if Search._alike(trial.family, family))
            failed = [trial for trial in own if not trial.compiled.fits(budget_bytes)]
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
            if is_smooth and any(self._alike(trial.family, family) for trial in self.trials):
                continue
            room = budget_bytes - self._workspace(family, lucky=True)
            count = bisect.bisect_right(family.points, room, key=family.frame.bytes)
            small = (Proposal(family, p) for p in self._untried(family, family.points[:count]))
            found += [one for one in small if one.rating_s < under_s][:1]
        # A uniform plan shows best what its tensors do to the workspace, so those go first.
        uniform = [one for one in found if one.family.schedule == "uniform"]
        pool = uniform if uniform and misses < LONG_SHOT_MISSES - 1 else found
        return min(pool, key=self._expected, default=None) if misses < LONG_SHOT_MISSES else None

    def proposal_of(self, plan: Plan) -> Proposal:
        """A plan that came from elsewhere, as one more of the space."""
        with self.program.tracing():
            point = point_of(self.model.layers(1), plan)
            return Proposal(Family(self.model.frame(plan), plan.schedule, [point]), point)

    def adopt(self, plan: Plan) -> None:
        """Compile such a plan."""
        self.compile(self.proposal_of(plan))

    def finalists(self, budget_bytes: float) -> list[Trial[WorkloadStep]]:
        """The best few, from different frames, since that is where the model is least sure."""

        def distinct() -> list[Trial[WorkloadStep]]:
            close = self._close(budget_bytes)
            return [
                t for t in close if t is next(o for o in close if o.family.frame is t.family.frame)
            ]

        while len(distinct()) < RACERS and len(self.trials) < USUAL_COMPILES:
            best, counts = distinct()[0], {t.family.frame.plan.microbatches for t in distinct()}
            rivals = [
                proposal
                for proposal in self.proposals(budget_bytes, RIVAL_CAUTION)
                if proposal.family.frame.plan.microbatches not in counts
                and proposal.rating_s <= (1 + RACE_WITHIN) * best.rating_s
            ]
            if not rivals or not self.can_run(best):
                break
            self.compile(rivals[0])
        return distinct()[:RACERS]

    def race(self, trials: Sequence[Trial[WorkloadStep]]) -> list[float]:
        return race(trials[0].program, [trial.compiled.runnable() for trial in trials])

    def estimated_s(self, trial: Trial[WorkloadStep]) -> float | None:
        try:
            matmul_flops(live(trial.program.traced.jaxpr))
        except Uncountable:
            return None
        return estimated_s(trial.program, trial.compiled) or trial.rating_s

    def nothing_fits(self, budget_bytes: int) -> NothingFits:
        return nothing_fits(
            self.least.program, self.least.compiled, budget_bytes, self.narrowed_by()
        )
