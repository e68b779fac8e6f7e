"""Finds the fastest choices for ranges of layers, and for chains of segments, at every budget.

Each result is a Pareto front: the options that no other beats in both memory and time.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations, pairwise
from typing import Any, NamedTuple

import numpy as np

# This bounds the work: at each cut, so many chains are followed, evenly spread over their peaks.
MAX_CHAINS = 1000
# Each range is a loop of its own in the program. A third gains less than one layer's time.
MAX_RANGES = 2


class Cost(NamedTuple):
    """An option, described by `choice`, with its bytes on a device and its host, and its time."""

    bytes: float
    seconds: float
    choice: Any = ()
    host_bytes: float = 0


def pareto(points: Iterable[Cost]) -> list[Cost]:
    """The Pareto front of bytes and seconds, by rising bytes. Of equal options, the first stays."""
    front: list[Cost] = []
    for point in sorted(points, key=lambda point: (round(point.bytes), round(point.seconds, 12))):
        if not front or point.seconds < front[-1].seconds - 1e-12:
            front.append(point)
    return front


def pareto_with_host(points: Iterable[Cost]) -> list[Cost]:
    """The options that are on the Pareto front under some limit on the host, by rising bytes."""
    front: list[Cost] = []
    for point in sorted(points, key=lambda p: (round(p.bytes), round(p.seconds, 12), p.host_bytes)):
        if not any(
            one.seconds <= point.seconds + 1e-12 and one.host_bytes <= point.host_bytes
            for one in front
        ):
            front.append(point)
    return front


def _pareto_indices(sizes: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """By rising size, the indices of those that are faster than all before them."""
    order = sizes.argsort(kind="stable")
    least_s = np.minimum.accumulate(seconds[order])
    return order[np.diff(least_s, prepend=math.inf) < -1e-12]


def _may_win(tables: Sequence[np.ndarray]) -> list[np.ndarray]:
    """For tables of bytes and seconds: which rows no smaller row of any table clearly beats."""
    sizes, seconds, *_ = np.concatenate(tables).T
    order = sizes.argsort(kind="stable")
    kept = np.empty(len(order), bool)
    kept[order] = seconds[order] <= np.minimum.accumulate(seconds[order]) + 1e-9
    return np.split(kept, np.cumsum([len(table) for table in tables[:-1]], dtype=int))


def best_ranges(
    costs: Sequence[Sequence[Cost]], max_ranges: int = MAX_RANGES, host_bytes: float = math.inf
) -> list[Cost]:
    """The Pareto front over all ways to cut layers into ranges, within a limit on the host.

    `costs[option][layer]` is what an option costs in one layer. Each result's `choice` holds
    `(option, layers)` for each range.
    """
    table = np.array([[(p.bytes, p.seconds, p.host_bytes) for p in row] for row in costs], float)
    options, depth, _ = table.shape
    parts = []
    for cuts in (one for n in range(max_ranges) for one in combinations(range(1, depth), n)):
        spans = list(pairwise((0, *cuts, depth)))
        # A row for each way to give every range an option.
        ways = np.indices([options] * len(spans)).reshape(len(spans), -1).T
        totals = np.sum([table[:, a:b].sum(1)[ways[:, i]] for i, (a, b) in enumerate(spans)], 0)
        allowed = np.flatnonzero(totals[:, 2] <= host_bytes)
        best = allowed[_pareto_indices(totals[allowed, 0], totals[allowed, 1])]
        parts.append((totals[best], ways[best], [b - a for a, b in spans]))
    # Most ways lose to one with other cuts, and are dropped before each becomes a Cost.
    may_win = _may_win([totals for totals, _, _ in parts])
    return pareto(
        Cost(size, seconds, tuple(zip(way, lengths, strict=True)), on_host)
        for (totals, ways, lengths), kept in zip(parts, may_win, strict=True)
        for (size, seconds, on_host), way in zip(
            totals[kept].tolist(), ways[kept].tolist(), strict=True
        )
    )


def thinned(front: Sequence[Cost], most: int) -> list[Cost]:
    """At most so many options of a front, evenly spread, with both its ends."""
    return [front[index] for index in _spread(np.array([point.bytes for point in front]), most)]


def _spread(rising: np.ndarray, most: int) -> np.ndarray:
    """The indices of at most so many of some rising numbers, evenly spread over their range."""
    if len(rising) <= most:
        return np.arange(len(rising))
    levels = np.linspace(rising[0], rising[-1], most)
    return np.unique(np.searchsorted(rising, levels, "right") - 1)


class Link(NamedTuple):
    """One way to run a part of a chain.

    Attributes:
        kept_bytes: What it holds while later parts run.
        peak_bytes: The most that it holds during its own backward pass.
        choice: A tuple that describes it. A chain's is the concatenation of its links'.
    """

    kept_bytes: float
    peak_bytes: float
    seconds: float
    choice: tuple[Any, ...]
    host_bytes: float = 0


def in_series(links: Iterable[Link]) -> Link:
    """Some links, one after the other, as one."""
    kept_bytes = peak_bytes = seconds = host_bytes = 0.0
    choice: list[Any] = []
    for link in links:
        peak_bytes = max(peak_bytes, kept_bytes + link.peak_bytes)
        kept_bytes += link.kept_bytes
        seconds += link.seconds
        host_bytes += link.host_bytes
        choice += link.choice
    return Link(kept_bytes, peak_bytes, seconds, tuple(choice), host_bytes)


class _Front(NamedTuple):
    """For each best way to run the rest of a chain: its first link, and the way that follows it."""

    peaks: np.ndarray
    seconds: np.ndarray
    host_bytes: np.ndarray
    link: np.ndarray
    follower: np.ndarray


def _joined(links: Sequence[tuple[Link, _Front]]) -> _Front:
    """The best chains that start with one of these links, each given with what can follow it."""
    parts = []
    for index, (link, rest) in enumerate(links):
        # Of the ways that stay under this link's own peak, only the fastest counts.
        free_bytes = link.peak_bytes - link.kept_bytes
        first = max(int(np.searchsorted(rest.peaks, free_bytes, "right")) - 1, 0)
        peaks = np.maximum(link.kept_bytes + rest.peaks[first:], link.peak_bytes)
        followers = np.arange(first, len(rest.peaks))
        seconds = link.seconds + rest.seconds[first:]
        on_host = link.host_bytes + rest.host_bytes[first:]
        parts.append((peaks, seconds, on_host, np.full(len(peaks), index), followers))
    every = _Front(*map(np.concatenate, zip(*parts, strict=True)))
    best = _pareto_indices(every.peaks, every.seconds)
    best = best[np.append(np.diff(every.peaks[best]) > 0, True)]
    best = best[_spread(every.peaks[best], MAX_CHAINS)]
    return _Front(*(column[best] for column in every))


def best_chains(links: Mapping[tuple[int, int], Sequence[Link]], end: int) -> list[Cost]:
    """The Pareto front over all ways to get from 0 to `end`, by dynamic programming from the end.

    `links[start, stop]` are the ways to run that part. Each result's `choice` is a function that
    joins the `choice` of its links.
    """
    leaving: dict[int, list[tuple[int, Link]]] = defaultdict(list)
    for (start, stop), ways in links.items():
        leaving[start] += [(stop, link) for link in ways]
    fronts = {end: _Front(*np.zeros((5, 1)))}
    for start in sorted(leaving, reverse=True):
        fronts[start] = _joined([(link, fronts[stop]) for stop, link in leaving[start]])

    def path(index: int) -> list[Any]:
        found: list[Any] = []
        start = 0
        while start != end:
            front = fronts[start]
            (start, link), index = leaving[start][front.link[index]], front.follower[index]
            found += link.choice
        return found

    rows = enumerate(np.transpose(fronts[0][:3]).tolist())
    return [Cost(peak, s, functools.partial(path, i), on_host) for i, (peak, s, on_host) in rows]
