"""Which runs of a function's equations are tried as segments."""

import bisect
import itertools
from collections.abc import Sequence
from types import CodeType

from rematlab.analysis.callers import frames_of
from rematlab.analysis.calls import calls_of
from rematlab.remat.cut.graph import Graph

# These keep the work linear: a segment is up to so many pieces, or so many whole blocks.
MAX_PIECES = 3
BLOCK_COUNTS = (1, 2, 3, 4, 8, 16)

Span = tuple[int, int]
"""The index of a run's first equation, and that of the equation after its last."""


def piece_spans(graph: Graph) -> list[Span]:
    """Short runs of pieces and longer runs of blocks, which start where few bytes cross."""
    blocks = graph.blocks
    runs = {(a, a + n) for n in range(1, MAX_PIECES + 1) for a in range(graph.pieces - n + 1)}
    for count in BLOCK_COUNTS:
        starts = range(0, len(blocks) - count, 1 if count <= 4 else count // 2)
        runs |= {(blocks[start], blocks[start + count]) for start in starts}
    allowed = ((a, b) for a, b in runs if b == a + 1 or graph.alone.isdisjoint(range(a, b)))
    return sorted((graph.starts[a], graph.starts[b]) for a, b in allowed)


def call_spans(graph: Graph) -> dict[CodeType, list[Span]]:
    """The calls of each of the user's functions or modules that is called several times.

    A call that holds a piece that must stay alone is left out, as is one without a heavy equation.
    """
    alone = sorted(graph.starts[piece] for piece in graph.alone)
    found = {}
    for code, calls in calls_of(map(frames_of, graph.equations)).items():
        spans = [(call[0], call[-1] + 1) for call in calls]
        spans = [one for one in spans if _holds(one, graph.heavy) and not _holds(one, alone)]
        if len(spans) > 1:
            found[code] = spans
    return found


def _holds(span: Span, rising: Sequence[int]) -> bool:
    return bisect.bisect_left(rising, span[0]) < bisect.bisect_left(rising, span[1])


def spans_around(graph: Graph, calls: Sequence[Span]) -> list[Span]:
    """The rest of the function, in which each loop and each fixed piece is a span of its own."""
    single = [graph.starts[piece] for piece in graph.loops | graph.fixed]
    bounds = [0, *itertools.chain.from_iterable(calls), len(graph.equations)]
    spans: list[Span] = []
    for start, stop in zip(bounds[::2], bounds[1::2], strict=True):
        inside = [index for index in single if start <= index < stop]
        spans += itertools.pairwise(sorted({start, stop, *inside, *(at + 1 for at in inside)}))
    return spans
