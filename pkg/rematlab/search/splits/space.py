"""Finds the splits that are worth weighing: those of the tensors that hold a step's peak."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from rematlab.analysis.roofline import Rates
from rematlab.search.solver import Cost, pareto
from rematlab.search.splits.costs import Costs
from rematlab.spec.plan import Split
from rematlab.split.graph import Body, Tensor
from rematlab.split.loops import seeds_of, spread_from
from rematlab.split.program import Program

MAX_PIECES = 4096
# So many splits are combined, and so many programs with each number of them are split further.
MAX_DEPTH = 4
BEAM = 2
# Of the shapes that hold most of the peak, so many are tried.
SEEDS = 2
# More pieces are offered, and tensors of one shape are tried, only for this share of the peak.
MIN_SAVING = 0.03


def _counts(least: int, units: int) -> list[int]:
    """Numbers of pieces. Each power of two stands for those near it, and gives way to a divisor."""
    most = min(units, MAX_PIECES)
    divisors = [n for n in range(least, most + 1) if units % n == 0]
    found = set(divisors[:3])
    for power in (2**n for n in range(1, most.bit_length() + 1)):
        nearest = min(divisors, key=lambda n: abs(math.log(n / power)), default=math.inf)
        if abs(math.log2(nearest / power)) <= 0.5:
            found.add(int(nearest))
        elif least <= power <= most:
            found.add(math.ceil(units / math.ceil(units / power)))
    return sorted(n for n in found if n >= least) or [least]


def _outline(program: Program) -> int:
    """A hash of how a program's last split cuts its heavy nodes, or its seeds if it has none."""
    ways = {
        key: way
        for one in program.regions(len(program.splits) - 1)
        for key, way in one.ways.items()
    }
    heavy = (node.key for node in program.graph.every_node() if node.traits.is_heavy)
    cuts = frozenset((key, ways[key].parts) for key in heavy if key in ways)
    return hash(cuts or (program.splits[-1].shape, program.splits[-1].axis))


class Splitting:
    """Some splits of a step, whose numbers of pieces are still open.

    Args:
        parent: The same without the last split.
        last_counts: The numbers of pieces for that split.

    Attributes:
        counts: The numbers of pieces to choose from: a column for each split, from the most.
        peak_bytes: The counted temporaries for each row of those.
        step_s: Likewise the counted time.
        outline: For each split, how it cuts the heavy nodes. Splittings that agree in this differ
            only in the light work that their loops take in, and so compile much alike.
    """

    def __init__(
        self,
        program: Program,
        rates: Rates,
        parent: "Splitting | None" = None,
        last_counts: Sequence[int] = (),
    ) -> None:
        self.program, self.costs = program, Costs(program, rates)
        self.counts: np.ndarray = np.zeros((1, 0), int)
        before_bytes, before_s = np.full(1, np.inf), np.zeros(1)
        self.outline: tuple[int, ...] = ()
        if parent:
            self.outline = (*parent.outline, _outline(program))
            # With many splits, every other number will do.
            own = last_counts[:: -1 if len(program.splits) < MAX_DEPTH else -2]
            rows = np.repeat(np.arange(len(parent.counts)), len(own))
            self.counts = np.column_stack([parent.counts[rows], np.resize(own, len(rows))])
            before_bytes, before_s = parent.peak_bytes[rows], parent.step_s[rows]
        self.peak_bytes: np.ndarray = self.costs.peak_bytes(self.counts)
        self.step_s: np.ndarray = np.maximum(self.costs.step_s(self.counts), before_s)
        self._saves = self.peak_bytes < (1 - MIN_SAVING) * before_bytes

    def is_like(self, other: "Splitting") -> bool:
        """Whether neither is worth a compile once the other has had one."""
        if self.outline != other.outline or not np.array_equal(self.counts, other.counts):
            return False
        pairs = (self.peak_bytes, other.peak_bytes), (self.step_s[-1], other.step_s[-1])
        return all(np.allclose(own, others, rtol=MIN_SAVING, atol=0) for own, others in pairs)

    @functools.cached_property
    def front(self) -> list[int]:
        """The rows of `counts` that are worth their time, from the fastest to the smallest."""
        rows = (Cost(self.peak_bytes[n], self.step_s[n], n) for n in np.flatnonzero(self._saves))
        kept: list[Cost] = []
        for one in reversed(pareto(rows)):
            if not kept or one.bytes < (1 - MIN_SAVING) * kept[-1].bytes:
                kept.append(one)
        return [one.choice for one in kept]

    def at_peak(self, under_s: float = math.inf) -> list[tuple[Body, Tensor, float]]:
        """What holds the least peak within a time: a tensor of each shape, with the bytes of all.

        Pieces are left out if there could simply be more of them.
        """
        counts = self.counts[np.where(self.step_s < under_s, self.peak_bytes, np.inf).argmin()]
        could_shrink = sum(1 << int(n) for n in np.flatnonzero(counts < self.counts[0]))
        totals: dict[tuple[Body, tuple[int, ...]], tuple[Tensor, float]] = {}
        for body, buffer, size in self.costs.memory.at_peak(self.costs.shares(counts[None])):
            if not buffer.mask & could_shrink:
                first, total = totals.get(key := (body, buffer.tensor.shape), (buffer.tensor, 0))
                totals[key] = first, total + size
        return sorted(((key[0], *one) for key, one in totals.items()), key=lambda one: -one[2])


def _origin(body: Body, tensor: Tensor) -> Tensor:
    """Where a tensor's size first arises, as that of probabilities does in their scores."""
    seen, waiting = {tensor: None}, [tensor]
    while waiting:
        maker = body.makers[own := waiting.pop(0)]
        if maker.traits.is_heavy and not maker.region:
            return own
        for one in maker.operands if not maker.region else ():
            if one.size == tensor.size and one in body.makers and one not in seen:
                seen[one] = None
                waiting.append(one)
    return next((one for one in reversed(seen) if not body.makers[one].region), tensor)


def _least_sizes(sizes: Sequence[int], seed_size: int) -> list[int]:
    """How far a split may spread, from furthest. Each leaves a quarter of what the next leaves."""
    totals = Counter(sizes)
    left = whole = sum(sizes)
    found: list[int] = []
    left_before = math.inf
    for size in sorted(totals, reverse=True):
        left -= size * totals[size]
        if size <= seed_size and left <= left_before / 4:
            found.append(size)
            left_before = left
            if left < MIN_SAVING**2 * whole:
                break
    # Spreading everywhere also reaches the large tensors that only small ones lead to.
    return [1, *found[:-1][::-1]] if found[1:] else [1, *found]


def _splits_of(program: Program, body: Body, seed: Tensor) -> Iterator[Split]:
    """The splits of one tensor, each with its fewest pieces. The usual winners come first.

    Those are gradient accumulation, and then a loop around this tensor alone.
    """
    operation, axes = body.makers[seed].name, [a for a, size in enumerate(seed.shape) if size > 1]
    widest = [Split(operation=operation, shape=seed.shape, axis=a, pieces=2) for a in axes]
    usual = [*widest[:1], *(one.replace(least_size=seed.size) for one in widest)]
    yield from usual
    for split in widest:
        while True:
            spread = spread_from(body, seeds_of(body, split), split, program.shards, ())[0]
            sizes = [one.size for one in spread.cuts if one in body.makers]
            others = (split.replace(least_size=size) for size in _least_sizes(sizes, seed.size))
            yield from (one for one in others if spread.ways and one not in usual)
            if not 0 < spread.units < seed.shape[split.axis]:
                break
            # With more pieces than a reshape allows, the split stops short of that reshape.
            split = split.replace(pieces=spread.units + 1)


class SplitSpace:
    """The splittings of one step, which are found one after another as the search needs them.

    Attributes:
        plain: The step without splits.
        work: How many nodes it has gone through so far.
    """

    def __init__(self, program: Program, rates: Rates) -> None:
        self.plain, self._rates = Splitting(program, rates), rates
        self._open, self.work = [self.plain], 0
        self._nodes = sum(1 for _ in program.graph.every_node())
        self._found: list[Splitting] = []
        self._opened: Counter[int] = Counter()
        self._children: Iterator[Splitting] = iter(())

    def next(self, under_s: float) -> Splitting | None:
        """One more splitting, or None if none is left that could be counted faster than this."""

        def is_new(splitting: Splitting) -> bool:
            return not any(map(splitting.is_like, self._found))

        while not (found := next(filter(is_new, self._children), None)):
            self._open = [one for one in self._open if self._opened[len(one.program.splits)] < BEAM]
            if not (faster := [one for one in self._open if one.step_s.min() < under_s]):
                return None
            # A fifth more time weighs as much as twice the memory.
            parent = min(faster, key=lambda one: one.peak_bytes.min() * one.step_s.min() ** 4)
            self._open.remove(parent)
            self._opened[len(parent.program.splits)] += 1
            self._children = self._split_further(parent, under_s)
        self._found.append(found)
        if len(found.program.splits) < MAX_DEPTH:
            self._open.append(found)
        return found

    def _split_further(self, parent: Splitting, under_s: float) -> Iterator[Splitting]:
        least_bytes, helped = parent.peak_bytes[parent.step_s < under_s].min(), 0
        tried = set()
        for body, tensor, size in parent.at_peak(under_s)[: 2 * SEEDS]:
            if size < MIN_SAVING * least_bytes or helped == SEEDS:
                return
            seed = _origin(body, tensor)
            if body.makers[seed].region or (body.makers[seed].name, seed.shape) in tried:
                continue
            tried.add((body.makers[seed].name, seed.shape))
            children = self._along_each_axis(parent, body, seed)
            # Another tensor may hold a second peak that is as high.
            useful = (one for one in children if one.peak_bytes.min() <= least_bytes)
            if first := next(useful, None):
                helped += 1
                yield from itertools.chain([first], useful)

    def _along_each_axis(self, parent: Splitting, body: Body, seed: Tensor) -> Iterator[Splitting]:
        for split in _splits_of(parent.program, body, seed):
            self.work += self._nodes
            if child := parent.program.with_split(split):
                units = min(one.units for one in child.regions(len(parent.program.splits)))
                yield Splitting(child, self._rates, parent, _counts(split.pieces, units))
