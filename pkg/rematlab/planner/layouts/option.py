"""One layout, and the fastest plan that the estimate finds for it."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from rematlab.analysis.compiler import Compiled
from rematlab.analysis.estimate.memory import peak
from rematlab.analysis.estimate.work import Work, work_of
from rematlab.analysis.host_budget import host_budget_bytes
from rematlab.analysis.rates import device_rates
from rematlab.analysis.roofline import step_s
from rematlab.cells.caveats import as_computed
from rematlab.cells.estimate.speed import time_parts
from rematlab.cells.estimate.step import kernels_of
from rematlab.cells.workload_step import WorkloadStep
from rematlab.planner.candidates import WorkloadSource
from rematlab.planner.limits import Limits
from rematlab.search.candidates import Candidate, Trial
from rematlab.search.loop import Search
from rematlab.spec.cell import Cell
from rematlab.spec.plan import AUTO, Plan
from rematlab.train.mesh import ABSTRACT_DEVICE
from rematlab.workload import Workload

# With more on a device, the loss takes slices so thin that microbatches may be faster.
MANY_TOKENS = 2**16


@dataclass(frozen=True, kw_only=True)
class Estimate(Compiled):
    """What the estimate says of a step, in the form in which a search reads a compiled one."""

    cell: Cell
    on_host_bytes: int
    step_s: float
    work: Work

    @classmethod
    def of(cls, program: WorkloadStep) -> "Estimate":
        """Work that cannot be counted is left out."""
        kernels = kernels_of(program, at_least=True)
        work, cell = work_of(kernels.program), as_computed(program.cell, program.traced.jaxpr.jaxpr)
        return cls(
            peak_bytes=peak(kernels).bytes,
            compile_s=0,
            cell=program.cell,
            on_host_bytes=peak(kernels, on_host=True).bytes,
            step_s=step_s(work, cell, rates=device_rates(cell.target, cell.dtype)),
            work=work,
        )

    def fits(self, budget_bytes: float) -> bool:
        return self.peak_bytes <= budget_bytes

    @property
    def host_bytes(self) -> int:
        return self.on_host_bytes


class _EstimatedSource(WorkloadSource):
    """A Workload's candidates, with the estimate in place of the compiler."""

    def compile(self, candidate: Candidate) -> Trial[WorkloadStep]:
        step = self.trace(candidate)
        return Trial(candidate, step, Estimate.of(step), self.host_budget_bytes)


class Option:
    """A cell under one layout. Its plan is `auto`, or the one that the user gave.

    Args:
        is_streamed: Whether the state is too large for the devices, and must be on their hosts.

    Attributes:
        best: Once it is solved, the fastest plan that should fit, if any.
        scale: The compiler's peak over the estimated one, as far as that is known.
        compiled: The plans that were compiled, each with its peak if it fits, or else None.
    """

    def __init__(
        self, cell: Cell, workload: Workload, limits: Limits, budget_bytes: int, is_streamed: bool
    ) -> None:
        self.cell, self.layout, self.workload = cell, cell.layout, workload
        self._limits, self._budget_bytes, self.is_streamed = limits, budget_bytes, is_streamed
        self.is_solved, self.scale = False, 1.0
        self.best: Estimate | None = None
        self.compiled: dict[Plan, int | None] = {}

    def program(self, plan: Plan) -> WorkloadStep:
        """The step under this layout, on devices that need no compiler."""
        devices = [ABSTRACT_DEVICE] * self.cell.devices
        return WorkloadStep(self.cell.replace(plan=plan), self.workload, devices=devices)

    @functools.cached_property
    def _plain(self) -> WorkloadStep:
        return self.program(Plan.named("none").replace(streamed=self.is_streamed))

    @functools.cached_property
    def bound(self) -> Estimate:
        """The step with no matmul recomputed, fitting or not. May raise Unsupported."""
        cell = self.cell
        if cell.plan != AUTO:
            return Estimate.of(self.program(cell.plan))
        others = map(self.program, self._rivals_of_plain() if self.workload.checks.built_in else ())
        return min(map(Estimate.of, (self._plain, *others)), key=lambda one: one.step_s)

    def _rivals_of_plain(self) -> Iterator[Plan]:
        cell, plain = self.cell, self._plain.cell.plan
        examples = cell.batch_size // cell.batch_shards
        tokens = examples * (cell.seq_len or 1) // cell.context_parallel
        counts = (n for n in range(1, examples) if examples % n == 0 and tokens <= n * MANY_TOKENS)
        if (count := next(counts, examples)) > 1:
            yield plain.replace(microbatches=count)
        if cell.kernels != "tuned":
            # Stock layers keep elementwise results that are quicker to redo than to store.
            yield plain.replace(save=Plan.named("minimal_with_context").save, microbatches=count)

    @functools.cached_property
    def _search(self) -> Search[WorkloadStep]:
        source = _EstimatedSource(self._plain, lambda _: None, measure=False, limits=self._limits)
        return Search(source, lambda _: None, max_compiles=6, min_gain=0.005)

    def estimates(self) -> list[Estimate]:
        """Those of all plans that were tried."""
        trials = self._search.history.trials if "_search" in vars(self) else []
        return [self.bound, *(t.compiled for t in trials if isinstance(t.compiled, Estimate))]

    def should_fit(self, one: Estimate) -> bool:
        """By the compiler if it has seen this plan, or else by the estimate and `scale`."""
        if one.cell.plan in self.compiled:
            return self.compiled[one.cell.plan] is not None
        is_allowed = self._limits.allow(one.cell.plan, self.cell)
        fits_host = one.host_bytes <= host_budget_bytes(self.cell)
        return is_allowed and fits_host and one.fits(self._budget_bytes / self.scale)

    def _fitting(self) -> list[Estimate]:
        return list(filter(self.should_fit, self.estimates()))

    def solve(self) -> None:
        """Find `best`, under the present `scale`."""
        if self.cell.plan == AUTO and not any(one is self.bound for one in self._fitting()):
            budget_bytes = self._budget_bytes / self.scale
            if self._search.run(budget_bytes):
                self._search.widen(budget_bytes)
        self.best = min(self._fitting(), key=lambda one: one.step_s, default=None)
        self.is_solved = True

    @property
    def least(self) -> Estimate:
        """The plan that needs least of a device. Those that fit the host come first."""
        on_host = host_budget_bytes(self.cell)
        allowed = [one for one in self.estimates() if self._limits.allow(one.cell.plan, self.cell)]
        return min(
            allowed or [self.bound], key=lambda one: (one.host_bytes > on_host, one.peak_bytes)
        )

    @property
    def cost(self) -> float:
        """A step's device-seconds: under `best` once it is solved, and before that at least."""
        chosen = self.best if self.is_solved else self.bound
        return chosen.step_s * self.cell.devices if chosen else math.inf

    def time_parts(self) -> dict[str, float]:
        """Where the device-seconds of `cost` go."""
        own, cell = self.best or self.bound, self.cell
        plain = self.bound if cell.plan == AUTO else Estimate.of(self._plain)
        parts = time_parts(own.work, plain.work, cell, device_rates(cell.target, cell.dtype))
        return {name: seconds * cell.devices for name, seconds in parts.items()}
