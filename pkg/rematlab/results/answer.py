"""From a summary to the answer: for each scenario, which policy to use at what memory."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pandas as pd

from rematlab.results import ranking, stats
from rematlab.results.peak import is_estimate, peak
from rematlab.results.ranking import MEASURED, SAME_FLOPS, TIMES, Choice
from rematlab.results.scenarios import scenario_places
from rematlab.spec.plan import Plan
from rematlab.spec.units import format_bytes, format_seconds
from rematlab.spec.values import Row


@dataclass(frozen=True)
class Rung:
    """Use `row`'s policy from its peak memory up to the next rung's."""

    row: Row
    cost: str

    @property
    def memory(self) -> str:
        """That peak, in words."""
        size = format_bytes(peak(self.row))
        return f"about {size}" if is_estimate(self.row) else size


@dataclass(frozen=True)
class Answer:
    """One scenario's advice. The last rung is the fastest policy that fits.

    Attributes:
        rows: All of the scenario's.
        tied: The policies whose cost cannot be told from the last rung's.
        verdict: Why there is no rung, or what makes the last less than a clear winner; or empty.
    """

    title: str
    rows: Sequence[Row]
    rungs: Sequence[Rung]
    tied: Sequence[str]
    verdict: str

    @property
    def policy(self) -> str:
        """The last rung's policy, or a few words in its place."""
        if self.rungs:
            return self.rungs[-1].row["policy"]
        return "nothing fits" if any(row["status"] == "oom" for row in self.rows) else "no result"


def _with_interval(row: Row, column: str, words: Callable[[float], str]) -> str:
    """One round has no interval, and its cell a warning that says so."""
    middle, low, high = (row[f"{column}{end}"] for end in ("", "_low", "_high"))
    if pd.isna(low):
        return words(middle)
    if not stats.is_informative(low, high):
        return f"{words(middle)} (interval unknown)"
    return f"{words(middle)} ({words(low)} to {words(high)})"


def step_time(row: Row) -> str:
    """A row's measured time, with its interval."""
    return _with_interval(row, "step_s", format_seconds)


def extra_time(row: Row) -> str:
    """A row's time over its baseline's, such as `+12% (+8% to +16%)`."""
    return _with_interval(row, "relative_time", lambda ratio: f"{ratio - 1:+z.0%}")


def _measured_cost(row: Row, top: Row, cost: str) -> str:
    if cost == "step_s":
        extra = f", {row['step_s'] / top['step_s'] - 1:+z.0%} time over {top['policy']}"
        return step_time(row) + ("" if row is top else extra)
    if row["policy"] == row["baseline"]:
        return step_time(row)
    extra = f"{extra_time(row)} time over {row['baseline']}"
    return f"{step_time(row)}, {extra}" if row is top else extra


def _cost(row: Row, top: Row, cost: str) -> str:
    flops = "FLOPs unknown"
    if pd.notna(row["executed_flops"]):
        extra = row["executed_flops"] / row["model_flops"] - 1
        flops = f"{extra:+.0%} FLOPs" if extra > SAME_FLOPS else "no extra FLOPs"
    if cost in MEASURED:
        return f"{_measured_cost(row, top, cost)}; {flops}"
    if cost == "estimated_step_s":
        return f"about {format_seconds(row[cost])}; {flops}"
    return flops


def _planners_plan(row: Row) -> str:
    is_planned = row["policy"].partition(" ")[0] == "auto" or pd.notna(row.get("splits"))
    return f". The plan: {Plan.from_dict(json.loads(row['plan'])).describe()}" if is_planned else ""


def listed(words: Sequence[str]) -> str:
    """`a, b and c`."""
    return " and ".join(filter(None, (", ".join(words[:-1]), words[-1])))


def _listing(rows: Sequence[Row]) -> str:
    more = [f"{len(rows) - 4} more"] if len(rows) > 4 else []
    return listed([row["policy"] for row in rows[:4]] + more)


def _nothing_fits(rows: Sequence[Row]) -> str:
    if sized := [row for row in rows if row["status"] == "oom" and pd.notna(peak(row))]:
        least = min(sized, key=peak)
        return f"Nothing fits. The smallest policy is {least['policy']}: {least['reason']}."
    if reasons := [row["reason"] for row in rows if pd.notna(row["reason"])]:
        return f"There is no usable result: {reasons[0]}."
    return "There is no usable result: these plans cannot show their saving on this backend."


def _tie(choice: Choice, cost: str) -> str:
    row, tied = choice
    if cost in MEASURED and row["rounds"] < 2:
        return f"The policy {row['policy']} was timed only once, so it ties with the others."
    return f"The policy {row['policy']} ties in time with {_listing(tied)}."


def _answer(title: str, rows: Sequence[Row], has_choice: bool) -> Answer:
    options, cost = ranking.candidates(rows)
    if not options:
        return Answer(title, rows, [], [], _nothing_fits(rows))
    ladder, choice, verdict = ranking.ladder(options, cost), ranking.choose(options, cost), ""
    rungs = [Rung(row, _cost(row, ladder[-1], cost) + _planners_plan(row)) for row in ladder]
    if len(options) == 1 and has_choice:
        others_fail = sum(row["status"] == "oom" for row in rows) == len(rows) - 1 > 0
        verdict = f"No other policy {'fits' if others_fail else 'has a result to compare'}."
    elif cost not in TIMES:
        by = "their counted FLOPs" if cost == "executed_flops" else "their memory"
        verdict = "No step was timed" + f", so policies are ranked by {by}" * has_choice + "."
    elif choice.tied:
        verdict = _tie(choice, cost)
    return Answer(title, rows, rungs, [row["policy"] for row in choice.tied], verdict)


def answers(summary: pd.DataFrame) -> list[Answer]:
    """The advice for every scenario."""
    rows: list[Row] = summary.to_dict("records")
    has_choice = summary["policy"].nunique() > 1
    return [
        _answer(title, [rows[i] for i in own], has_choice)
        for title, own in scenario_places(summary)
    ]
