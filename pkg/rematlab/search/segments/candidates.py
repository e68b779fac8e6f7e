"""The candidates for any function: ways to cut it into segments, each under a checkpoint."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator

import jax

from rematlab.analysis.capacity import has_host_memory
from rematlab.analysis.compiler import compile_traced
from rematlab.analysis.function_step import FunctionStep
from rematlab.analysis.hlo import Module
from rematlab.analysis.host_budget import host_share_bytes
from rematlab.analysis.rates import device_rates
from rematlab.analysis.roofline import resource_times
from rematlab.analysis.step_reading import StepReading
from rematlab.ir.flops import live
from rematlab.ir.jaxprs import narrowest_dtype
from rematlab.progress import Say, heartbeat
from rematlab.remat.effects import PRINTS_AGAIN, print_count
from rematlab.remat.policy import KEEP_ALL
from rematlab.search.candidates import Candidate, Source, Trial
from rematlab.search.history import History
from rematlab.search.planned import Planned
from rematlab.search.segments.advice import nothing_fits
from rematlab.search.segments.model import StepModel
from rematlab.search.solver import Cost
from rematlab.spec.errors import InputError, NothingFits, Unsupported
from rematlab.spec.plan import AUTO, Plan
from rematlab.spec.units import format_bytes

PLAIN = Plan(name=AUTO.name, save=KEEP_ALL.save)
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


class SegmentSource(Source[FunctionStep]):
    """The ways to cut the functions that a step gives to `checkpoint`.

    The first candidate is the plain step. If that does not fit, a cost model is fitted to it.

    Args:
        plain: The step under `PLAIN`.
        offload: Whether a plan may keep tensors in the host's memory.
        devices_per_host: By default the target's, or this process's, if the step has so many.
    """

    def __init__(
        self,
        plain: FunctionStep,
        say: Say,
        capacity_bytes: int,
        *,
        offload: bool = True,
        devices_per_host: int | None = None,
    ) -> None:
        self.target, self.capacity_bytes = plain.target, capacity_bytes
        usual = plain.target.devices_per_host if plain.target else jax.local_device_count()
        per_host = devices_per_host or min(usual, plain.devices)
        self.host_budget_bytes = host_share_bytes(plain.target, per_host)
        self._plain, self._say, self._offload = plain, say, offload
        self._rates = device_rates(plain.target, narrowest_dtype(plain.traced.jaxpr.jaxpr))
        self._plain_s = self._seconds(plain)
        self._plain_trial: Trial[FunctionStep] | None = None
        self._steps = {PLAIN: plain}
        self._models: dict[bool, StepModel] = {}
        self._segments = functools.cache(self._list_segments)

    def _seconds(self, step: FunctionStep) -> float:
        """As if the work were spread evenly over the devices."""
        whole = resource_times(live(step.traced.jaxpr), self._rates, at_least=True)
        return max(whole.step_s / step.devices, self._rates.launch_s)

    def _under(self, plan: Plan) -> FunctionStep:
        if plan not in self._steps:
            with _as_unsupported():
                step = self._plain.under(plan)
            if len({print_count(one.traced.jaxpr.jaxpr) for one in (step, self._plain)}) > 1:
                raise Unsupported(PRINTS_AGAIN)
            self._steps[plan] = step
        return self._steps[plan]

    def trace(self, candidate: Candidate) -> FunctionStep:
        return self._under(candidate.plan)

    def compile(self, candidate: Candidate) -> Trial[FunctionStep]:
        """Where XLA recomputes by itself to fit the device, also compile the plan without that."""
        trial = super().compile(candidate)
        if trial.compiled.executable and Module(trial.compiled.hlo_text()).rematerialized:
            own = compile_traced(trial.step.traced, xla_recomputes=False)
            trial = dataclasses.replace(trial, without_xla_remat=own)
        if candidate.plan == PLAIN:
            # Nothing was predicted of it, and now all is known.
            temp_bytes = (trial.without_xla_remat or trial.compiled).temp_bytes or trial.peak_bytes
            sizes = {
                "counted_bytes": trial.peak_bytes - temp_bytes,
                "guessed_bytes": temp_bytes or 1,
            }
            trial = dataclasses.replace(trial, candidate=dataclasses.replace(candidate, **sizes))
            self._plain_trial = trial
        return trial

    def candidate_of(self, plan: Plan, like: Candidate | None = None) -> Candidate:
        """A plan that is not the cost model's. Its memory is taken to be that of `like`."""
        plan = plan.replace(name=AUTO.name)
        return Candidate(
            step_s=self._plain_s if plan == PLAIN else self._seconds(self._under(plan)),
            counted_bytes=like.counted_bytes if like else 0,
            guessed_bytes=like.guessed_bytes if like else 1,
            traits=(None if plan == PLAIN else plan,),
            make_plan=lambda: plan,
        )

    def _list_segments(self, can_offload: bool, host_room_bytes: float) -> list[Candidate]:
        """The cost model's plans, from the smallest. Raises Unsupported if nothing can be cut."""
        plain = self._plain_trial
        assert plain
        if not self._models:
            self._say("Cutting the function")
        with heartbeat("cutting"):
            if can_offload not in self._models:
                with _as_unsupported():
                    graphs = self._plain.call.graphs
                compiled = plain.without_xla_remat or plain.compiled
                self._models[can_offload] = StepModel(
                    graphs, self._plain, compiled, self._rates, can_offload
                )
            model = self._models[can_offload]
            # The step may keep something on the host by itself.
            own_host_bytes = plain.compiled.host_bytes or 0
            front = model.front(max(host_room_bytes - own_host_bytes, 0))

        def candidate(cost: Cost) -> Candidate:
            return Candidate(
                step_s=self._plain_s + cost.seconds,
                counted_bytes=plain.candidate.counted_bytes,
                guessed_bytes=plain.candidate.guessed_bytes
                * (cost.bytes + 1)
                / (model.plain_bytes + 1),
                host_bytes=own_host_bytes + cost.host_bytes,
                traits=(None,),
                make_plan=lambda: Plan(name=AUTO.name, **model.fields(cost)),
            )

        return list(map(candidate, front))

    def candidates(self, budget_bytes: float, history: History[FunctionStep]) -> list[Candidate]:
        if not (plain := next((one for one in history.trials if one.plan == PLAIN), None)):
            return [self.candidate_of(PLAIN)]
        # No plan takes anything off the host.
        if plain.fits(budget_bytes) or not (self._plain.has_checkpoint and plain.fits_host):
            return []
        # If one plan that offloads was refused, the others would fail in the same way.
        can_offload = self._offload and has_host_memory(self.target)
        can_offload &= not any(one.plan.uses_host for one in history.refused)
        try:
            found = self._segments(can_offload, history.host_room_bytes(self.host_budget_bytes))
        except Unsupported:
            if plain.compiled.fits(budget_bytes):
                return []
            raise
        if history.fitting(budget_bytes) or (history.untried(found[:1]) and not history.refused):
            return found
        named = []
        for place, name in enumerate(LAST_RESORTS):
            like = dataclasses.replace(found[0], guessed_bytes=found[0].guessed_bytes / 2**place)
            with contextlib.suppress(Unsupported):
                named.append(self.candidate_of(Plan.named(name), like))
        return named if history.refused else found + named

    @functools.cached_property
    def _by_hand(self) -> tuple[str, ...]:
        """The best places for a checkpoint of the user's own, unless the plain step is enough."""
        if not (self._models and self._plain_trial):
            return ()
        reading = StepReading(self._plain.call.under(None).traced)
        temp_bytes = self._plain_trial.compiled.temp_bytes
        return tuple(map(str, reading.wraps(temp_bytes, self._plain.devices)))

    def annotated(self, planned: Planned) -> Planned:
        return dataclasses.replace(planned, by_hand=self._by_hand)

    def nothing_fits(self, budget_bytes: int, history: History[FunctionStep]) -> NothingFits:
        narrowed_by = "" if self._offload else ". The search had limits: no offloading"
        narrowed_by += history.refusal_text()
        if self._offload and has_host_memory(self.target):
            share = format_bytes(self.host_budget_bytes)
            narrowed_by += f". Each device could keep {share} in its host's memory"
        if self._models and any(graph.printing for graph in self._plain.call.graphs):
            narrowed_by += f". A part was kept whole, since {PRINTS_AGAIN}"
        plain_bytes = history.trials[0].compiled.peak_bytes
        return nothing_fits(history.smallest, budget_bytes, plain_bytes, narrowed_by)
