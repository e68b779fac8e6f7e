"""The layouts of one device count, and the order in which they are looked at."""

import math

from rematlab.planner.layouts.option import Option
from rematlab.planner.layouts.space import leads_to, relieving
from rematlab.progress import Say, heartbeat
from rematlab.spec.errors import Unsupported
from rematlab.spec.plan import AUTO
from rematlab.spec.units import format_seconds
from rematlab.train.update import microbatch_count


def _outdoes(solved: Option, other: Option) -> bool:
    """Whether the other has a higher bound than a solved layout, and no way to make up for it.

    Split sequences leave each device as many tokens, and help only by allowing less than one
    example at a time. Fewer shards help only where weights are gathered for each microbatch.
    """
    first, second = solved.layout, other.layout
    if not (solved.best and solved.cell.plan == AUTO) or other.bound.step_s < solved.bound.step_s:
        return False
    plan, examples = solved.best.cell.plan, solved.cell.batch_size // first.batch_shards
    microbatches = microbatch_count(plan, examples)
    gathers_once = microbatches == 1 or plan.updates_in_backward
    splits_alike = all(
        getattr(first, key) == getattr(second, key)
        for key in ("tensor_parallel", "expert_parallel")
    )
    sequences, shards = (
        getattr(second, key) - getattr(first, key) for key in ("context_parallel", "weight_shards")
    )
    return (
        splits_alike
        and (sequences == 0 or (sequences > 0 and microbatches < examples))
        and (shards == 0 or (shards < 0 and gathers_once))
    )


class Count:
    """A layout is bounded only after all that lead to it were opened, by having the lowest bound.

    Attributes:
        holds_state: Whether the devices alone can hold it, under some layout.
    """

    def __init__(self, options: list[Option], say: Say) -> None:
        self._waiting, self._say = list(options), say
        self._unopened = list(options)
        self._relieving = relieving([option.layout for option in options])
        self._lost: list[Option] = []
        self.bounded: list[Option] = []
        self.refusals: list[Unsupported] = []
        self.has_layouts = bool(options)
        self.holds_state = not all(option.is_streamed for option in options)

    def _bound(self, option: Option) -> None:
        self._waiting.remove(option)
        try:
            with heartbeat("estimating"):
                _ = option.bound
            self.bounded.append(option)
        except Unsupported as error:
            self.refusals.append(error)
            self._unopened.remove(option)

    def next_under(self, cost: float) -> Option | None:
        """The unsolved layout with the lowest bound, if that is under this cost."""
        while True:
            for option in list(self._waiting):
                is_next = not any(leads_to(one.layout, option.layout) for one in self._unopened)
                if is_next or option.layout in self._relieving:
                    self._bound(option)
            # One that is outdone is not solved, but may lead to one that must be.
            candidates = (
                one
                for one in self.bounded
                if one.cost < cost and self._is_open(one)
                if one in self._unopened or not self._is_outdone(one)
            )
            best = min(candidates, key=lambda one: one.cost, default=None)
            if best not in self._unopened:
                return best
            self._unopened.remove(best)

    def solve(self, option: Option) -> None:
        """Find a layout's plan, and say what came of it."""
        with heartbeat("estimating"):
            option.solve()
        outcome = f"about {format_seconds(option.best.step_s)}" if option.best else "nothing fits"
        self._say(f"Estimate for {option.layout.describe()}: {outcome}")
        simpler = (one for one in self.bounded if one.best and leads_to(one.layout, option.layout))
        if any(one.cost < option.cost for one in simpler):
            # This split lost time, so splitting further in the same way is not tried.
            self._waiting = [x for x in self._waiting if not leads_to(option.layout, x.layout)]
            self._lost.append(option)

    def _is_open(self, option: Option) -> bool:
        is_lost = any(leads_to(one.layout, option.layout) for one in self._lost)
        return not (option.is_solved or is_lost)

    def _is_outdone(self, option: Option) -> bool:
        return any(_outdoes(one, option) for one in self.bounded if one is not option)

    def solve_first(self, cost: float) -> bool:
        """Look for one plan that fits. False if no layout can be under this cost."""
        if not any(option.is_solved for option in self.bounded):
            if not (first := self.next_under(cost)):
                return False
            self.solve(first)
        if self.cost == math.inf:
            self._solve_leanest()
        return True

    def _solve_leanest(self) -> None:
        """Solve the layout that leaves each device least of the state and of an example."""

        def leanness(option: Option) -> tuple[int, ...]:
            layout = option.layout
            shares = layout.context_parallel * layout.tensor_parallel
            experts = min(layout.expert_parallel, layout.per_host)
            return layout.weight_shards, experts, shares, layout.context_parallel

        for option in sorted(self._waiting + self.bounded, key=leanness, reverse=True):
            if option in self._waiting:
                self._bound(option)
            if option in self.bounded:
                return None if option.is_solved else self.solve(option)
        return None

    @property
    def cost(self) -> float:
        """That of its best plan so far."""
        return min((one.cost for one in self.bounded if one.is_solved), default=math.inf)
