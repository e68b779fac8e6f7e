"""Why the layouts that came nearest to the winner lost."""

from rematlab.planner.layouts.option import Estimate, Option
from rematlab.planner.layouts.search import TIE, LayoutSearch
from rematlab.results.schema import TIME_PARTS
from rematlab.spec.units import format_bytes

RUNNERS_UP = 5


def _reason(option: Option, winner: Option) -> str:
    if option.is_solved and not option.best:
        if option.compiled:
            return "the compiler found that its plans do not fit"
        return f"no plan fits; the least needs about {format_bytes(option.least.peak_bytes)}"
    extra = option.cost / winner.cost - 1
    is_same_count = option.cell.devices == winner.cell.devices
    if extra < -TIE:
        if option.is_solved:
            return f"it may take {-extra:.0%} fewer device-hours, but no compile was left for it"
        needs = format_bytes(option.bound.peak_bytes)
        return f"not searched; it is ahead only with nothing recomputed, which needs about {needs}"
    if extra < TIE / 4:
        fewer = option.cell.devices > winner.cell.devices
        return "it ties, with more devices" if fewer else "it ties at best"
    own, best = option.time_parts(), winner.time_parts()
    cause = TIME_PARTS[max(own, key=lambda name: own[name] - best[name])]
    loss = f"{extra:.0%} {'slower' if is_same_count else 'more device-hours'}"
    if not option.is_solved:
        return f"at least {loss}, even with nothing recomputed, mostly in {cause}"
    return f"{loss}, mostly in {cause}"


def in_a_loop(looped: Estimate, unrolled: Estimate) -> str:
    """The first runner-up of an unrolled answer."""
    return (
        f"{looped.cell.layout.describe()}, not unrolled ({looped.cell.plan.describe()}): "
        f"{looped.step_s / unrolled.step_s - 1:.0%} slower, and quicker to compile. "
        "Other layouts were not unrolled, and are compared with this one"
    )


def runners_up(search: LayoutSearch, winner: Option) -> tuple[str, ...]:
    """A sentence for each of the nearest layouts, and for the best of each other count."""
    others = sorted(
        (option for option in search.options if option is not winner),
        key=lambda option: (not option.is_solved, option.cost),
    )
    best_of_count = {option.cell.devices: option for option in reversed(others)}
    named = dict.fromkeys([*others[:RUNNERS_UP], *best_of_count.values()])
    return tuple(
        f"{option.layout.describe()}: {_reason(option, winner)}"
        for option in sorted(named, key=lambda option: option.cost)
    )
