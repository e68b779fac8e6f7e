"""The search for the fastest plan that fits a budget: predict, compile, correct, and race.

A source lists candidates, each with a predicted time and a rough prediction of its peak memory.
Only the compiler knows the real peak, and a compile may take minutes. So the search repeats:

1. Predict each candidate's chance to fit, from the similar ones that were compiled (history.py).
2. Compile the one with the greatest expected gain: that chance, times the speed that it would add
   to the fastest plan that is known to fit.
3. Record its real peak, which corrects the next predictions.

It stops when no clearly faster candidate is worth a compile, and no simpler form of the best, such
as one with fewer pieces, is likely to fit. If nothing fits by then, it compiles the smallest
candidates and the source's last resorts, since predictions can be wholly wrong.

Predicted times are rough too, most of all between timing groups, such as plans with different
numbers of microbatches. So if the step can run here, the best plans of a few groups are compiled
and timed in a race (race.py).

Up to the race, the same candidates and the same compiled peaks always give the same decisions.
"""

import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Generic

import numpy as np

from rematlab.progress import Say, heartbeat
from rematlab.search.candidates import AnyStep, Candidate, Source, Trial
from rematlab.search.history import LIKELY, History
from rematlab.search.planned import Planned
from rematlab.search.race import can_race, race
from rematlab.spec.errors import Unsupported
from rematlab.spec.units import format_bytes

# A candidate is compiled only if it is predicted to be this much faster than the best that fits,
MIN_GAIN = 0.025
# and if its chance to fit, times the share of the step's time that it would save, is at least this.
MIN_EXPECTED_SAVING = 0.002
MAX_COMPILES = 16
# A race is between so many plans at most, which are predicted to be within this of the best.
RACERS = 3
RACE_WITHIN = 0.10


class Search(Generic[AnyStep]):
    """A search among one source's candidates. What it has compiled serves all later budgets.

    Args:
        say: Gets a line of text before and after each compile.
        max_compiles: For one budget.
        min_gain: Lower it where a compile is cheap, and raise it where it is very slow.
        min_chance: Skip candidates that are less likely than this to fit.
    """

    def __init__(
        self,
        source: Source[AnyStep],
        say: Say,
        *,
        max_compiles: int = MAX_COMPILES,
        min_gain: float = MIN_GAIN,
        min_chance: float = 0,
    ) -> None:
        self.source, self.say = source, say
        self.history: History[AnyStep] = History()
        self._max_compiles, self._min_gain, self._min_chance = max_compiles, min_gain, min_chance

    def fastest(self, budget_bytes: int) -> Planned:
        """The whole search, with its race. Raises NothingFits."""
        self.run_or_raise(budget_bytes)
        return self.winner(budget_bytes)

    def run_or_raise(self, budget_bytes: int) -> None:
        """Search without a race, and raise NothingFits unless there are finalists."""
        self.run(budget_bytes)
        if not self.finalists(budget_bytes):
            raise self.source.nothing_fits(budget_bytes, self.history)

    def run(self, budget_bytes: float) -> list[Trial[AnyStep]]:
        """Compile while that may pay. Returns the trials that fit, from the fastest."""
        if self.source.target and self.source.target.platform == "tpu":
            # A TPU's compiler refuses what exceeds the device.
            budget_bytes = min(budget_bytes, self.source.capacity_bytes)
        for left in reversed(range(self._max_compiles)):
            candidate = self._most_promising(budget_bytes) or self._simpler(budget_bytes)
            if not (self.history.fitting(budget_bytes) or (candidate and left)):
                candidate = self._smaller(budget_bytes) or candidate
            if not candidate:
                break
            self.compile(candidate)
        if not self.history.fitting(budget_bytes):
            for candidate in self.history.untried(self.source.last_resorts()):
                if (trial := self.compile(candidate)) and trial.fits(budget_bytes):
                    break
        if self.history.refused and not self.history.trials:
            raise next(iter(self.history.refused.values()))
        return self.history.fitting(budget_bytes)

    def _most_promising(self, budget_bytes: float) -> Candidate | None:
        """The candidate to compile next, if any is worth it."""
        fitting = self.history.fitting(budget_bytes)
        best_s = fitting[0].candidate.step_s if fitting else math.inf
        faster = self._untried(budget_bytes, under_s=best_s / (1 + self._min_gain))
        if not faster:
            return None
        seconds = np.array([one.step_s for one in faster])
        chances = self.history.predict(faster).chances(budget_bytes)
        is_worth_it = chances * (1 - seconds / best_s) >= MIN_EXPECTED_SAVING
        is_worth_it &= chances >= self._min_chance
        expected_gains = is_worth_it * chances * (1 / seconds - 1 / best_s)
        return faster[expected_gains.argmax()] if is_worth_it.any() else None

    def _simpler(self, budget_bytes: float) -> Candidate | None:
        """The fastest of the best trial's simpler forms that is likely to fit."""
        best = self.history.fitting(budget_bytes)[:1]
        forms = self.history.untried([one for trial in best for one in self.source.simpler(trial)])
        if not forms:
            return None
        is_likely = self.history.predict(forms).chances(budget_bytes) >= LIKELY
        return min(itertools.compress(forms, is_likely), key=lambda one: one.step_s, default=None)

    def _untried(self, budget_bytes: float, under_s: float = math.inf) -> list[Candidate]:
        offered = self.source.candidates(budget_bytes, self.history)
        return self.history.untried([one for one in offered if one.step_s < under_s])

    def _smaller(self, budget_bytes: float) -> Candidate | None:
        """The smallest candidate, if it should need less than any plan compiled so far."""
        if not (candidates := self._untried(budget_bytes)):
            return None
        peaks = self.history.predict(candidates).peak_bytes
        index = int(np.lexsort(([one.step_s for one in candidates], peaks))[0])
        seen = (trial.peak_bytes for trial in self.history.trials if trial.fits_host)
        return candidates[index] if peaks[index] < min(seen, default=math.inf) else None

    def smallest(self) -> Trial[AnyStep]:
        """Search for the plan that needs least of a device, however slow it is."""
        self.run(budget_bytes=0)
        return self.history.smallest

    def compile(self, candidate: Candidate) -> Trial[AnyStep] | None:
        """Compile a candidate, and record the result. None if the step cannot run under it."""
        plan = candidate.plan
        layout = f"{plan.layout.describe()}; " if plan.layout else ""
        self.say(f"Compile {self.history.compiles + 1}: {layout}{plan.describe()}")
        try:
            with heartbeat("compiling"):
                trial = self.source.compile(candidate)
        except Unsupported as error:
            self.say(f"  cannot be used: {error}")
            self.history.refused[candidate] = error
            return None
        self.history.trials.append(trial)
        self.say(_needs(trial))
        return trial

    def finalists(self, budget_bytes: float) -> list[Trial[AnyStep]]:
        """The trials that fit and that predictions cannot tell from the best; one of each group.

        If there is none, a trial will do that fits only because XLA recomputes, at an unknown cost.
        """
        if not (fitting := self.history.fitting(budget_bytes)):
            squeezed = (
                trial
                for trial in self.history.trials
                if trial.fits_host and trial.compiled.fits(budget_bytes)
            )
            # The plan that needs least by itself leaves XLA least to recompute.
            return sorted(squeezed, key=lambda trial: trial.peak_bytes)[:1]
        groups: dict[Hashable, Trial[AnyStep]] = {}
        for trial in fitting:
            if trial.candidate.step_s <= (1 + RACE_WITHIN) * fitting[0].candidate.step_s:
                groups.setdefault(trial.candidate.timing_group or trial, trial)
        return list(groups.values())[:RACERS]

    def widen(self, budget_bytes: float) -> None:
        """Compile the best candidates of other timing groups, which may really be faster.

        A search that has been long already is not made longer.
        """
        spare_compiles = 2 * RACERS - self.history.compiles
        for _ in range(min(RACERS - len(self.finalists(budget_bytes)), spare_compiles)):
            finalists = [trial.candidate for trial in self.finalists(budget_bytes)]
            covered = {None, *(one.timing_group for one in finalists)}
            close = self._untried(budget_bytes, under_s=(1 + RACE_WITHIN) * finalists[0].step_s)
            others = [one for one in close if one.timing_group not in covered]
            if not others:
                return
            chances = self.history.predict(others).chances(budget_bytes)
            best = np.argmax(chances / [one.step_s for one in others])
            if chances[best] < LIKELY:
                return
            self.compile(others[best])

    def winner(self, budget_bytes: int) -> Planned:
        """The fastest of the finalists: timed if they can run here, and otherwise estimated."""
        if can_race(self.source, self.finalists(budget_bytes)[:1]):
            self.widen(budget_bytes)
        results = self.results(self.finalists(budget_bytes), budget_bytes)
        return min(results, key=lambda one: one.step_s or one.estimated_step_s or math.inf)

    def results(self, trials: Sequence[Trial[AnyStep]], budget_bytes: int) -> list[Planned]:
        """Each trial as a result, with its time from a race, or else from the estimate."""
        measured = race(trials, self.say) if can_race(self.source, trials) else None
        seconds: Sequence[float | None] = measured or [None for _ in trials]
        return [
            self.source.annotated(Planned.of(trial, budget_bytes, self.history.compiles, step_s))
            for trial, step_s in zip(trials, seconds, strict=True)
        ]


def _needs(trial: Trial[AnyStep]) -> str:
    line = f"  needs {format_bytes(trial.compiled.peak_bytes)}"
    if trial.without_xla_remat:
        line += f" with XLA's own recomputation, and {format_bytes(trial.peak_bytes)} without"
    if trial.compiled.host_bytes:
        line += f", and {format_bytes(trial.compiled.host_bytes)} on the host"
    return line if trial.fits_host else f"{line}, which is too much"
