"""From a summary to the answer: for each scenario, which policy to use at what memory."""

import json
from collections.abc import Sequence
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
        winner: That policy, if it beats every other one, and does not only win a tie.
    """

    title: str
    rungs: Sequence[Rung]
    winner: str | None
    verdict: str


def step_time(row: Row) -> str:
    """A row's measured time, with its interval."""
    if pd.isna(row["step_s_low"]):
        return f"{format_seconds(row['step_s'])} (one round)"
    middle, low, high = (format_seconds(row[f"step_s{end}"]) for end in ("", "_low", "_high"))
    return f"{middle} ({low} to {high})"


def extra_time(row: Row) -> str:
    """A row's time over its baseline's, such as `+12% (+8% to +16%)`."""
    middle, low, high = (row[f"relative_time{end}"] for end in ("", "_low", "_high"))
    ends = "one round" if pd.isna(low) else f"{low - 1:+z.0%} to {high - 1:+z.0%}"
    return f"{middle - 1:+z.0%} ({ends})"


def _measured_cost(row: Row, top: Row, cost: str) -> str:
    if cost == "step_s":
        extra = f", {row['step_s'] / top['step_s'] - 1:+z.0%} over {top['policy']}"
        return step_time(row) + ("" if row is top else extra)
    if row["policy"] == row["baseline"]:
        return step_time(row)
    extra = f"{extra_time(row)} over {row['baseline']}"
    return f"{step_time(row)}, {extra}" if row is top else extra


def _cost(row: Row, top: Row, cost: str) -> str:
    flops = "FLOPs unknown"
    if pd.notna(row["executed_flops"]):
        extra = row["executed_flops"] / row["model_flops"] - 1
        flops = f"{extra:+.0%} FLOPs" if extra > SAME_FLOPS else "no extra FLOPs"
    if cost in MEASURED:
        return f"{_measured_cost(row, top, cost)}; {flops}"
    if cost == "estimated_step_s":
        return f"about {format_seconds(row[cost])} (estimated); {flops}"
    return f"{flops} (counted, not timed)"


def _planners_plan(row: Row) -> str:
    is_planned = row["policy"].partition(" ")[0] == "auto" or pd.notna(row.get("splits"))
    return f". The plan: {Plan.from_dict(json.loads(row['plan'])).describe()}" if is_planned else ""


def _listing(rows: Sequence[Row]) -> str:
    more = f" and {len(rows) - 4} more" if len(rows) > 4 else ""
    return ", ".join(row["policy"] for row in rows[:4]) + more


def _nothing_fits(rows: Sequence[Row]) -> str:
    if sized := [row for row in rows if row["status"] == "oom" and pd.notna(peak(row))]:
        least = min(sized, key=peak)
        verdict = "Nothing fits, by estimate" if is_estimate(least) else "Nothing fits"
        return f"{verdict}. The smallest is {least['policy']}: {least['reason']}."
    if reasons := [row["reason"] for row in rows if pd.notna(row["reason"])]:
        return f"No usable result: {reasons[0]}."
    return "No usable result: these plans cannot show their saving on this backend."


def _verdict(choice: Choice, cost: str) -> str:
    row, tied = choice
    fastest = f"{'Fastest' if cost in MEASURED else 'Fastest, by estimate'}: {row['policy']}"
    if not tied:
        return f"{fastest}."
    flops = row["executed_flops"]
    if pd.isna(flops):
        reason = ""
    elif all(flops * (1 + SAME_FLOPS) < other["executed_flops"] for other in tied):
        reason = ", and has the fewest FLOPs"
    else:
        reason = ", and has no more FLOPs"
    if cost in MEASURED and row["rounds"] < 2:
        return f"Use {row['policy']}. It was timed only once, so it ties with the others{reason}."
    return f"{fastest}. It ties in time with {_listing(tied)}{reason}."


def host_noise(rows: Sequence[Row]) -> str | None:
    """What shows that the host was noisy while these rows were timed; None if nothing does."""
    signs = []
    for column, limit, words in (
        ("round_spread", stats.NOISY_SPREAD, "a policy's rounds differ by up to {:.0%}"),
        ("other_load", stats.BUSY_HOST, "other processes used up to {:.0%} of the cores"),
    ):
        worst = max((row[column] for row in rows if pd.notna(row.get(column))), default=0)
        if worst > limit:
            signs.append(words.format(worst))
    return f"The host was noisy: {', and '.join(signs)}." if signs else None


def _answer(title: str, rows: Sequence[Row]) -> Answer:
    options, cost = ranking.candidates(rows)
    if not options:
        return Answer(title, [], None, _nothing_fits(rows))
    ladder, winner = ranking.ladder(options, cost), None
    rungs = [Rung(row, _cost(row, ladder[-1], cost) + _planners_plan(row)) for row in ladder]
    if len(options) == 1:
        verdict = "No other policy to compare with."
    elif cost not in TIMES:
        verdict = f"Not timed, so ranked by {'FLOPs' if cost == 'executed_flops' else 'memory'}."
    else:
        choice = ranking.choose(options, cost)
        verdict, winner = _verdict(choice, cost), None if choice.tied else choice.row["policy"]
    return Answer(title, rungs, winner, " ".join(filter(None, (verdict, host_noise(options)))))


def answers(summary: pd.DataFrame) -> list[Answer]:
    """The advice for every scenario."""
    rows: list[Row] = summary.to_dict("records")
    return [_answer(title, [rows[i] for i in own]) for title, own in scenario_places(summary)]
