"""Step-time statistics. The process is the replicate, and times are compared as logs."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from scipy import special

# Smaller differences come and go with code layout and the allocator's luck.
SMALLEST_DIFFERENCE = 0.03
# A machine's speed can drift by this much between runs, and only interleaving cancels that.
DRIFT = 0.30
# Of `estimated_step_s`; docs/targets.md derives it.
ESTIMATE_ERROR = 0.15


class Interval(NamedTuple):
    """A geometric mean and its 95% t-interval, which one sample does not have."""

    center: float
    low: float | None
    high: float | None


def _t95(freedom: float) -> float:
    return float(special.stdtrit(freedom, 0.975))


def interval(samples: Sequence[float]) -> Interval:
    """The interval for independent positive samples, such as each process's median."""
    logs = [math.log(sample) for sample in samples]
    mean = statistics.fmean(logs)
    if len(logs) < 2:
        return Interval(math.exp(mean), None, None)
    half = _t95(len(logs) - 1) * statistics.stdev(logs) / math.sqrt(len(logs))
    return Interval(math.exp(mean), math.exp(mean - half), math.exp(mean + half))


def is_faster(a: Mapping[str, Any], b: Mapping[str, Any]) -> bool:
    """Whether row `a` is faster than `b` by Welch's test at 95%, and by enough to matter."""
    if not (a["rounds"] >= 2 and b["rounds"] >= 2):
        return False
    interleaved = max(a["first_timed_at"], b["first_timed_at"]) <= min(
        a["last_timed_at"], b["last_timed_at"]
    )
    gap = math.log(b["step_s"] / a["step_s"]) - (0 if interleaved else math.log1p(DRIFT))
    if gap < math.log1p(SMALLEST_DIFFERENCE):
        return False
    variances = [
        (
            (math.log(row["step_s_high"] / row["step_s"]) / _t95(row["rounds"] - 1)) ** 2,
            row["rounds"],
        )
        for row in (a, b)
    ]
    total = sum(variance for variance, _ in variances)
    if total == 0:
        return True
    freedom = total**2 / sum(variance**2 / (rounds - 1) for variance, rounds in variances)
    return gap > _t95(freedom) * math.sqrt(total)
