"""Each cell's step time over that of its scenario's baseline, from steps taken in turns.

A round's record pairs a cell with one other. That is the baseline, unless the baseline was added
later or failed in that round; then the ratio is the product along a chain of pairs.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from rematlab.results.ratio import LogRatio
from rematlab.results.stats import ratio_interval
from rematlab.spec.plan import BASELINE
from rematlab.spec.values import Row

APART = "not raced with the baseline, so its scenario is ranked by step_s, which is less sure"


class Pair(NamedTuple):
    """The ratio of a cell's steps to those of the `other` cell, in one round."""

    round: int
    cell: str
    other: str
    ratio: LogRatio


def _over(baseline: str, pairs: Sequence[Pair]) -> dict[str, LogRatio]:
    """Each cell's ratio to the baseline, along the shortest chain of one round's pairs."""
    links: dict[str, list[tuple[str, LogRatio]]] = defaultdict(list)
    for _, cell, other, ratio in pairs:
        links[other].append((cell, ratio))
        links[cell].append((other, LogRatio(-ratio.mean, ratio.variance)))
    found, queue = {baseline: LogRatio(0, 0)}, [baseline]
    for known in queue:
        for cell, ratio in links[known]:
            if cell not in found:
                mean, variance = found[known]
                found[cell] = LogRatio(mean + ratio.mean, variance + ratio.variance)
                queue.append(cell)
    return found


def relative_columns(rows: Sequence[Row], pairs: Sequence[Pair]) -> dict[str, Row]:
    """By cell, `baseline` and `relative_time` with its interval, given one scenario's results."""
    raced = {pair.cell for pair in pairs}
    timed = [row for row in rows if row["status"] == "ok" and row["cell"] in raced]
    if not timed:
        return {}
    by_round = [
        [pair for pair in pairs if pair.round == number]
        for number in sorted({pair.round for pair in pairs})
    ]

    def standing(row: Row) -> tuple[int, bool]:
        """Runs with other policies may have left groups that never met. The largest counts."""
        return len(_over(row["cell"], pairs)), row["policy"] == BASELINE

    baseline = max(timed, key=standing)
    rounds = [_over(baseline["cell"], own) for own in by_round]
    columns = {}
    for row in timed:
        if ratios := [one[row["cell"]] for one in rounds if row["cell"] in one]:
            center, low, high = (1.0, 1.0, 1.0) if row is baseline else ratio_interval(ratios)
            columns[row["cell"]] = {
                "baseline": baseline["policy"],
                "relative_time": center,
                "relative_time_low": low,
                "relative_time_high": high,
            }
        else:
            columns[row["cell"]] = {
                "warnings": " | ".join(filter(None, (row.get("warnings"), APART)))
            }
    return columns
