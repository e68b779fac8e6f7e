"""Searches device counts and layouts on the estimate alone.

No plan beats a layout's step without recomputation, and one trace gives that bound. So layouts are
solved in the order of their bounds, until the next bound is no better than a plan that fits.
"""

import bisect
import math

from rematlab.analysis.capacity import has_host_memory
from rematlab.analysis.host_budget import host_budget_bytes
from rematlab.cells.analysis import state_row
from rematlab.cells.environment import budget_of
from rematlab.cells.workload_step import WorkloadStep
from rematlab.planner.layouts.count import Count
from rematlab.planner.layouts.option import Option
from rematlab.planner.layouts.space import device_counts, layouts_of
from rematlab.planner.limits import Limits
from rematlab.progress import Say
from rematlab.spec.cell import Cell
from rematlab.spec.errors import NothingFits, Unsupported
from rematlab.spec.layout import Layout
from rematlab.spec.plan import AUTO, Plan
from rematlab.spec.units import count_of, format_bytes
from rematlab.train.mesh import ABSTRACT_DEVICE
from rematlab.workload import Workload

# Counts whose device-hours are this close tie, and a layout must promise this much to be solved.
TIE = 0.02
# Beyond the first that fits each count, at most so many layouts are solved.
MAX_RIVALS = 8


class LayoutSearch:
    """For a cell whose sharding or device count is `auto`, at its global batch."""

    def __init__(self, cell: Cell, workload: Workload, limits: Limits, say: Say) -> None:
        self.cell, self.limits, self.say, self._workload = cell, limits, say, workload
        self._by_devices: dict[int, Count] = {}
        alone = cell.laid_out(Layout()).replace(plan=Plan(), batch_size=1)
        program = WorkloadStep(alone, workload, devices=[ABSTRACT_DEVICE])
        row = state_row(program)
        self._state_bytes = row["param_bytes"] + row["optimizer_bytes"]
        wants_to_stream = limits.allow(Plan(streamed=True), alone) and cell.plan == AUTO
        self._can_stream = cell.plan.streamed or (
            wants_to_stream and program.train_step.can_fuse and has_host_memory(cell.target)
        )
        self._most_shards = 0

    def _option(self, layout: Layout) -> Option | None:
        """None if the state alone does not fit."""
        cell, shards = self.cell.laid_out(layout), layout.weight_shards
        self._most_shards = max(self._most_shards, shards)
        budget, state = budget_of(cell), self._state_bytes / shards
        if state > budget + (host_budget_bytes(cell) if self._can_stream else 0):
            return None
        return Option(cell, self._workload, self.limits, budget, is_streamed=state > budget)

    def _count(self, devices: int) -> Count:
        if devices not in self._by_devices:
            layouts = layouts_of(self.cell, self._workload, devices)
            options = list(filter(None, map(self._option, layouts)))
            self._by_devices[devices] = Count(options, self.say)
        return self._by_devices[devices]

    @property
    def _counts(self) -> list[Count]:
        return list(self._by_devices.values())

    @property
    def _cheapest(self) -> float:
        return min((count.cost for count in self._counts), default=math.inf)

    @property
    def _to_beat(self) -> float:
        return self._cheapest / (1 + TIE)

    def _go_up(self) -> None:
        """From the fewest devices that hold the state."""
        for devices in device_counts(self.cell):
            count = self._count(devices)
            # With yet more devices, each has less work to hide its transfers behind.
            if count.holds_state and not count.solve_first(self._to_beat) and count.bounded:
                break

    def _go_down(self) -> None:
        """Counts that stream their state, while they may win. Then only the fewest matter."""

        def fits(count: Count) -> bool:
            return count.solve_first(math.inf) and count.cost < math.inf

        counts = [count for count in self._counts if count.has_layouts and not count.holds_state]
        larger = next((one for one in self._counts if one.holds_state and one.bounded), None)
        while counts and not (larger and larger.cost == math.inf):
            if larger and larger.cost > (1 + TIE) * self._cheapest:
                bisect.bisect_left(counts, True, key=fits)
                return
            count = counts.pop()
            larger = count if count.solve_first(math.inf) else larger

    def _solve_rivals(self, most: int) -> int:
        """Other layouts of the counts that have a plan. Returns how many more may be solved."""
        for count in sorted(self._counts, key=lambda one: one.cost):
            while most and count.cost < math.inf and (rival := count.next_under(self._to_beat)):
                count.solve(rival)
                most -= 1
        return most

    def run(self, most_rivals: int = MAX_RIVALS) -> None:
        """Find a plan for each count that may be the cheapest, and then try other layouts.

        Once a compile has refuted a plan, a further call goes on with what may now be better.
        """
        self._go_up()
        most_rivals = self._solve_rivals(most_rivals)
        self._go_down()
        self._solve_rivals(most_rivals)
        if not self.options:
            raise self._why_none()

    @property
    def options(self) -> list[Option]:
        """All that have a bound."""
        return [option for count in self._counts for option in count.bounded]

    def leader(self) -> Option | None:
        """The cheapest that should fit, on the fewest devices among those that tie."""
        fitting = [option for option in self.options if option.best]
        cheapest = min((option.cost for option in fitting), default=0)
        tied = (option for option in fitting if option.cost <= (1 + TIE) * cheapest)
        return min(tied, key=lambda option: (option.cell.devices, option.cost), default=None)

    def smallest(self) -> Option:
        """The solved one that comes nearest to fitting."""
        solved = (option for option in self.options if option.is_solved)
        return min(solved, key=lambda option: option.least.peak_bytes)

    def _why_none(self) -> Unsupported | NothingFits:
        cell = self.cell
        refusals = [error for count in self._counts for error in count.refusals]
        if refusals and cell.batch_size % cell.devices == 0:
            return refusals[0]
        if not (self._most_shards or cell.chooses_devices):
            try:
                cell.replace(sharding="fsdp_tp").layout.mesh_shape()
            except Unsupported as error:
                return error
        if refusals or not self._most_shards:
            devices = "any number of devices" if cell.chooses_devices else f"{cell.devices} devices"
            return Unsupported(
                f"batch_size: no layout splits a batch of {cell.batch_size} of this model over "
                f"{devices}. Use a multiple of the devices"
            )
        each = self._state_bytes // self._most_shards
        return NothingFits(
            f"no layout fits. Weights and optimizer state alone take {format_bytes(each)} on each "
            f"of {count_of(self._most_shards, 'device')}, and the budget is "
            f"{format_bytes(budget_of(cell))}. Use more devices, param_dtype bfloat16, or the "
            "optimizer adafactor",
            None,
            each,
        )
