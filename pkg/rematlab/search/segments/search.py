"""The search for a user's own step: it corrects its count by the compiled plans on both sides."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from rematlab.analysis.capacity import has_host_memory
from rematlab.analysis.compiler import Compiled, compile_traced
from rematlab.analysis.function_step import Call, FunctionStep
from rematlab.analysis.hlo import Module
from rematlab.analysis.host_budget import host_share_bytes
from rematlab.analysis.jittable import Arguments
from rematlab.analysis.rates import device_rates
from rematlab.analysis.roofline import ResourceTimes, resource_times
from rematlab.analysis.step_reading import StepReading
from rematlab.ir.flops import live
from rematlab.ir.jaxprs import narrowest_dtype
from rematlab.planner.costs import Frame
from rematlab.planner.space import Family
from rematlab.progress import heartbeat
from rematlab.remat.effects import PRINTS_AGAIN, print_count
from rematlab.remat.policy import KEEP_ALL
from rematlab.search.limits import NO_LIMITS, Limits
from rematlab.search.loop import Proposal, Say, Search, Trial
from rematlab.search.segments.advice import nothing_fits
from rematlab.search.segments.model import StepModel
from rematlab.search.solver import Cost
from rematlab.spec.errors import InputError, NothingFits, Unsupported
from rematlab.spec.plan import AUTO, Plan
from rematlab.spec.units import format_bytes
from rematlab.turns import RACE_S, SharedArguments, own_work, typical_seconds

PLAIN = Plan(name=AUTO.name, save=KEEP_ALL.save)
# A proposal leaves this share of its temporaries free, for what the model does not know.
MARGIN = 0.02
# A long shot may be counted this share of its temporaries too large, if it is this much faster.
LONG_SHOT_EXCESS = 0.25
LONG_SHOT_GAIN = 0.03
# A compiler can make any of these the smallest, whatever the count says.
LAST_RESORTS = ("dots", "full", "sqrt")


@contextlib.contextmanager
def _as_unsupported() -> Iterator[None]:
    """The plain step has been traced, so an error in tracing it again is the plan's fault."""
    try:
        yield
    except (InputError, Unsupported):
        raise
    except Exception as error:
        cause = next(iter(str(error).splitlines()), "")
        raise Unsupported(
            f"JAX cannot differentiate the function under a checkpoint ({type(error).__name__}: "
            f"{cause}). Give rematlab.checkpoint a part of the function without that operation"
        ) from error


class StepSearch(Search[FunctionStep]):
    """The ways to cut the functions that a step gives to `checkpoint`.

    Args:
        plain: The step under `PLAIN`.
        inputs: Makes arguments that a race may use up. Without it, nothing is run.
        devices_per_host: By default the target's, or this process's, if the step has so many.
    """

    worth_compiling = 0.005
    # The plain step comes on top of both.
    max_proposals = 4
    enough_compiles = 3

    def __init__(
        self,
        step: Call,
        plain: FunctionStep,
        say: Say,
        capacity_bytes: int,
        inputs: Callable[[], Arguments] | None = None,
        *,
        limits: Limits = NO_LIMITS,
        devices_per_host: int | None = None,
    ) -> None:
        usual = step.target.devices_per_host if step.target else jax.local_device_count()
        per_host = devices_per_host or min(usual, plain.placement.devices)
        host_budget = host_share_bytes(step.target, per_host)
        super().__init__(say, step.target, capacity_bytes, host_budget, limits)
        self.step, self.plain, self.inputs = step, plain, inputs
        self._rates = device_rates(step.target, narrowest_dtype(plain.traced.jaxpr.jaxpr))
        self._attempts = {PLAIN: plain}
        self._frame = Frame(Plan(), 0, 0, 1, ResourceTimes(self._seconds(plain)), 1)
        self._model: StepModel | None = None
        self._without_xla: dict[Plan, Compiled] = {}

    def _under(self, plan: Plan) -> FunctionStep:
        if plan not in self._attempts:
            with _as_unsupported():
                attempt = self.step.under(plan)
            counts = {print_count(one.traced.jaxpr.jaxpr) for one in (attempt, self.plain)}
            if len(counts) > 1:
                raise Unsupported(PRINTS_AGAIN)
            self._attempts[plan] = attempt
        return self._attempts[plan]

    def compile(self, proposal: Proposal) -> Trial[FunctionStep]:
        """Where XLA recomputes by itself to fit the device, also compile the plan without that."""
        trial = super().compile(proposal)
        compiled = trial.compiled
        if compiled.executable and Module(compiled.hlo_text()).rematerialized:
            self.say(f"Compile {self.compiles + 1}: the same, without XLA's own recomputation")
            with heartbeat("compiling"):
                own = compile_traced(trial.program.traced, xla_recomputes=False)
            self.say(f"  needs {format_bytes(own.peak_bytes)}")
            self._without_xla[trial.plan] = own
        return trial

    def attempt(self, proposal: Proposal) -> Trial[FunctionStep] | None:
        trial = super().attempt(proposal)
        if trial is None and proposal.plan.uses_host:
            # The other plans that offload would fail in the same way.
            self._fit_model(can_offload=False)
        return trial

    @property
    def compiles(self) -> int:
        return len(self.trials) + len(self._without_xla)

    def _own(self, trial: Trial[FunctionStep]) -> Compiled:
        """What the plan itself needs."""
        return self._without_xla.get(trial.plan, trial.compiled)

    def fitting(self, budget_bytes: float) -> list[Trial[FunctionStep]]:
        """Not those that fit only because XLA recomputes, at a cost in time that is unknown."""
        return [one for one in super().fitting(budget_bytes) if self._own(one).fits(budget_bytes)]

    def _seconds(self, attempt: FunctionStep) -> float:
        """As if the work were spread evenly over the devices."""
        whole = resource_times(live(attempt.traced.jaxpr), self._rates, at_least=True)
        return whole.step_s / attempt.placement.devices

    def adopt(self, plan: Plan) -> None:
        """Try a plan that is not of the model's, and so has no count of its memory."""
        plan, extra_s = plan.replace(name=AUTO.name), 0.0
        with contextlib.suppress(Unsupported):
            extra_s = self._seconds(self._under(plan)) - self._frame.base.step_s
        point = Cost(math.nan, max(extra_s, 0), dict(plan))
        proposal = Proposal(Family(self._frame, "uniform", [point]), point)
        self.compile(proposal) if plan == PLAIN else self.attempt(proposal)

    def _cut(self) -> None:
        """Build the model once. Raises Unsupported for a function that cannot be cut."""
        if self._model is None and self.plain.has_checkpoint:
            self.say("Cutting the function")
            # The step may keep something on the host by itself.
            on_host = self.trials[0].compiled.host_bytes or 0
            self._frame = dataclasses.replace(self._frame, host_bytes=on_host)
            self._fit_model(self.limits.offload and has_host_memory(self.target))

    def _fit_model(self, can_offload: bool) -> None:
        """The model is fitted to the compiled plain step."""
        with heartbeat("cutting"):
            with _as_unsupported():
                graphs = self.step.graphs
            plain = self._own(self.trials[0])
            self._model = StepModel(graphs, self.plain, plain, self._rates, can_offload)
            self._list_families()

    def _list_families(self) -> None:
        if self._model:
            front = self._model.front(max(self._host_room(self._frame) - self._frame.host_bytes, 0))
            self.families = [Family(self._frame, "segments", front, self._model.fields)]

    def _counted(self) -> list[tuple[float, int]]:
        """The counted temporaries and the real peak of each compiled plan that has a count."""
        assert self._model
        own = (one for one in self.trials if self._alike(one.family, self.families[0]))
        plain = self._model.plain_bytes, self._own(self.trials[0]).peak_bytes
        return sorted([plain, *((one.point.bytes, self._own(one).peak_bytes) for one in own)])

    def _peaks(self, points: Sequence[Cost]) -> np.ndarray:
        counted, peaks = np.array(self._counted()).T
        sizes = np.array([point.bytes for point in points])
        return sizes + np.interp(sizes, counted, peaks - counted)

    def _expected(self, one: Proposal) -> tuple[float, float]:
        return self._peaks([one.point])[0], one.rating_s

    def _hopeful(self, budget_bytes: float, margin: float) -> list[Proposal]:
        """By rising speed, the plans that leave this share of their temporaries free."""
        family = self.families[0]
        missed = min((c for c, peak in self._counted() if peak > budget_bytes), default=math.inf)
        points = [point for point in self._untried(family, family.points) if point.bytes < missed]
        return [
            Proposal(family, point)
            for point, peak in zip(points, self._peaks(points), strict=True)
            if peak + margin * point.bytes <= budget_bytes
        ]

    def proposals(self, budget_bytes: float) -> list[Proposal]:
        misses = sum(peak > budget_bytes for _, peak in self._counted())
        # Each miss backs off further, so that a model that stays wrong still converges.
        margin = MARGIN * (1 if self.fitting(budget_bytes) else misses**2)
        return self._hopeful(budget_bytes, margin)[-1:]

    def _long_shot(self, budget_bytes: float, under_s: float, misses: int) -> Proposal | None:
        """Time jumps where a scan's steps need groups, and the count may put that jump too high."""
        hopeful = self._hopeful(budget_bytes, -LONG_SHOT_EXCESS)
        faster = (one for one in hopeful if one.rating_s * (1 + LONG_SHOT_GAIN) < under_s)
        return None if misses else next(faster, None)

    def smallest(self) -> Iterator[Proposal]:
        self._cut()
        return super().smallest()

    def run(self, budget_bytes: float) -> list[Trial[FunctionStep]]:
        """The plain step first. If no cutting fits, some named policies last."""
        if not self.trials:
            self.adopt(PLAIN)
        # No plan takes anything off the host.
        can_help = self.plain.has_checkpoint and self.trials[0].fits_host
        if can_help and self.trials[0] not in self.fitting(budget_bytes):
            try:
                self._cut()
            except Unsupported:
                if squeezed := self.finalists(budget_bytes):
                    return squeezed
                raise
            super().run(budget_bytes)
            tried = [one.plan for one in (*self.trials, *(one for one, _ in self.refused))]
            for plan in (Plan.named(name).replace(name=AUTO.name) for name in LAST_RESORTS):
                if not self.fitting(budget_bytes) and plan not in tried:
                    self.adopt(plan)
        return self.finalists(budget_bytes)

    def finalists(self, budget_bytes: float) -> list[Trial[FunctionStep]]:
        """If nothing need be recomputed, nothing is. XLA's own recomputation is the last resort."""
        fitting = self.fitting(budget_bytes)
        if self.trials and self.trials[0] in fitting:
            return self.trials[:1]
        return super().finalists(budget_bytes) or super().fitting(budget_bytes)[-1:]

    def can_run(self, trial: Trial[FunctionStep]) -> bool:
        return self.inputs is not None and super().can_run(trial)

    @own_work()
    def race(self, trials: Sequence[Trial[FunctionStep]]) -> list[float]:
        assert self.inputs
        shared = SharedArguments([one.program.jitted for one in trials], *self.inputs())
        return typical_seconds(shared.runs, RACE_S, shared.prepare)

    def estimated_s(self, trial: Trial[FunctionStep]) -> float | None:
        """Only for one device, since nothing tells which work the devices share."""
        if trial.plan in self._without_xla:
            return None
        attempt = trial.program
        is_known = attempt.placement.devices == 1 and StepReading(attempt.traced).flops is not None
        return self._seconds(attempt) if is_known else None

    @functools.cached_property
    def by_hand(self) -> tuple[str, ...]:
        """The best places for a checkpoint of the user's own, unless the plain step is enough."""
        if self._model is None:
            return ()
        reading, temp_bytes = (
            StepReading(self.step.under(None).traced),
            self.trials[0].compiled.temp_bytes,
        )
        return tuple(map(str, reading.wraps(temp_bytes, self.plain.placement.devices)))

    def nothing_fits(self, budget_bytes: int) -> NothingFits:
        plain_bytes = self.trials[0].compiled.peak_bytes
        narrowed_by = self.narrowed_by()
        if self._model and any(graph.printing for graph in self.step.graphs):
            narrowed_by += f". A part was kept whole, since {PRINTS_AGAIN}"
        return nothing_fits(self.least, budget_bytes, plain_bytes, narrowed_by)
