"""What splitting would free in a step, for `inspect`. It is counted, and nothing is compiled."""

import math
from collections.abc import Iterator

from rematlab.analysis.function_step import FunctionStep
from rematlab.analysis.roofline import rates_of
from rematlab.analysis.saved_text import SplitAdvice
from rematlab.runtime.collector import without_collecting
from rematlab.search.splits.names import Names
from rematlab.search.splits.space import SplitSpace, Splitting
from rematlab.spec.target import resolve_target

# The search for more splittings ends once it has gone through so many nodes: after a few seconds.
MAX_WORK_NODES = 20_000
# The advice has the fewest splits that free this share of the most that any choice frees,
NEARLY_ALL = 0.9
# unless that is less than this share of the temporaries.
MIN_FREED = 0.1


def _splittings(space: SplitSpace) -> Iterator[Splitting]:
    while space.work < MAX_WORK_NODES and (splitting := space.next(math.inf)):
        yield splitting


@without_collecting()
def split_advice(step: FunctionStep, temp_bytes: int | None) -> SplitAdvice:
    """The splits to suggest for a step without any, given the compiler's temporaries."""
    if not temp_bytes or step.plan != step.plan.unsplit():
        return SplitAdvice()
    # Rates only rank the choices, and measuring those of this machine would run work on it.
    target, program = step.target or resolve_target("h100"), step.unsplit.program
    assert target
    space = SplitSpace(program, rates_of(target))
    scale = temp_bytes / max(space.plain.peak_bytes[0], 1)
    choices = [
        (splitting, row, temp_bytes - float(left_bytes))
        for splitting in _splittings(space)
        for row, left_bytes in enumerate(splitting.costs.peak_bytes(splitting.counts, scale))
    ]
    most_bytes = max((freed_bytes for *_, freed_bytes in choices), default=0)
    if most_bytes < MIN_FREED * temp_bytes:
        return SplitAdvice(freed_by_splits_bytes=0)
    splitting, row, freed_bytes = min(
        (one for one in choices if one[2] >= NEARLY_ALL * most_bytes),
        key=lambda one: (len(one[0].program.splits), one[0].step_s[one[1]]),
    )
    names = Names(program.graph, step.traced.jaxpr.jaxpr.debug_info.arg_names or ())
    pairs = zip(splitting.program.splits, splitting.counts[row].tolist(), strict=True)
    splits = [one.replace(pieces=pieces, what=names.of(one)) for one, pieces in pairs]
    return SplitAdvice([one.describe() for one in splits], round(freed_bytes))
