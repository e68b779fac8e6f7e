"""What splitting would free in a step, for `inspect`. It is counted, and nothing is compiled."""

import itertools
import math

from rematlab.analysis.function_step import FunctionStep
from rematlab.analysis.roofline import rates_of
from rematlab.analysis.saved_text import SplitAdvice
from rematlab.search.splits.names import Names
from rematlab.search.splits.space import SplitSpace
from rematlab.spec.target import resolve_target

# Finding a splitting takes time in proportion to the graph, so a large step gets fewer of them.
MAX_SPLITTINGS = 24
MAX_NODES = 50_000
# The advice is the fastest choice that frees this share of the most that any frees,
NEARLY_ALL = 0.9
# unless that is less than this share of the temporaries.
MIN_FREED = 0.1


def split_advice(step: FunctionStep, temp_bytes: int | None) -> SplitAdvice:
    """The splits to suggest for a step without any, given the compiler's temporaries."""
    if not temp_bytes or step.plan != step.plan.unsplit():
        return SplitAdvice()
    # Rates only rank the choices, and measuring those of this machine would run work on it.
    target, program = step.target or resolve_target("h100"), step.unsplit.program
    assert target
    space = SplitSpace(program, rates_of(target))
    scale = temp_bytes / max(space.plain.peak_bytes[0], 1)
    nodes = sum(1 for _ in program.graph.every_node())
    count = min(math.ceil(MAX_NODES / max(nodes, 1)), MAX_SPLITTINGS)
    choices = [
        (splitting, row, temp_bytes - float(left_bytes))
        for splitting in itertools.islice(iter(lambda: space.next(math.inf), None), count)
        for row, left_bytes in enumerate(splitting.costs.peak_bytes(splitting.counts, scale))
    ]
    most_bytes = max((freed_bytes for *_, freed_bytes in choices), default=0)
    if most_bytes < MIN_FREED * temp_bytes:
        return SplitAdvice(freed_by_splits_bytes=0)
    splitting, row, freed_bytes = min(
        (one for one in choices if one[2] >= NEARLY_ALL * most_bytes),
        key=lambda one: one[0].step_s[one[1]],
    )
    names = Names(program.graph, step.traced.jaxpr.jaxpr.debug_info.arg_names or ())
    pairs = zip(splitting.program.splits, splitting.counts[row].tolist(), strict=True)
    splits = [one.replace(pieces=pieces, what=names.of(one)) for one, pieces in pairs]
    return SplitAdvice([one.describe() for one in splits], round(freed_bytes))
