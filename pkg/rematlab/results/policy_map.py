"""The policy to use by model and device count, and sentences on when it changes."""

import itertools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import pandas as pd

from rematlab.results.answer import Answer, listed
from rematlab.results.scenarios import describe, title_of, varying
from rematlab.results.schema import FITS
from rematlab.spec.units import count_of

# The map shows the rest.
MAX_SENTENCES = 3


class PolicyMap(NamedTuple):
    """A run's answers in rows and columns.

    Attributes:
        columns: The device counts in words, rising.
        rows: By the model, with any other settings that the grid varies, and then by column.
    """

    columns: list[str]
    rows: dict[str, dict[str, Answer]]


def _row_settings(summary: pd.DataFrame) -> list[str]:
    """The settings that name a row. One that only follows the model or the count is left out."""
    names = varying(summary)
    scenarios = summary[["model", "devices", *names]].drop_duplicates()
    for name in reversed(names.copy()):
        if not (fewer := scenarios.drop(columns=name)).duplicated().any():
            scenarios = fewer
            names.remove(name)
    return ["model", *names]


def policy_map(summary: pd.DataFrame, answers: Sequence[Answer]) -> PolicyMap:
    """Lay out the answers to this summary."""
    names = _row_settings(summary)
    rows: dict[str, dict[str, Answer]] = {}
    for answer in answers:
        first = answer.rows[0]
        own = rows.setdefault(title_of(names, [first[name] for name in names]), {})
        own[describe("devices", first["devices"])] = answer
    counts = summary["devices"].drop_duplicates().sort_values()
    return PolicyMap([describe("devices", count) for count in counts], rows)


def _is_best(policy: str, answer: Answer) -> bool:
    return policy in (answer.policy, *answer.tied)


def _has_lost(policy: str, answer: Answer) -> bool:
    """Whether it is beaten, or does not fit. One that has no result there has not lost."""
    judged = (row["policy"] for row in answer.rows if row["status"] in (*FITS, "oom"))
    return not _is_best(policy, answer) and policy in judged


def _changes(answers: Collection[Answer]) -> bool:
    """Whether each policy that is chosen in one of these scenarios has lost in another."""
    chosen = {answer.policy for answer in answers}
    return bool(chosen) and all(any(_has_lost(one, a) for a in answers) for one in chosen)


def _along_counts(model: str, line: Mapping[str, Answer]) -> str:
    parts = []
    for policy, run in itertools.groupby(line.values(), lambda answer: answer.policy):
        first, *more = (int(answer.rows[0]["devices"]) for answer in run)
        counts = f"{first} to {count_of(more[-1], 'device')}" if more else count_of(first, "device")
        parts.append(f"{policy} on {counts}")
    return f"For {model}, the best policy changes with the device count: {listed(parts)}."


def _along_models(devices: str, line: Mapping[str, Answer]) -> str:
    models = {answer.rows[0]["model"] for answer in line.values()}
    axis = "the model" if len(models) == len(line) else "the scenario"
    if len(line) > MAX_SENTENCES + 1:
        return f"On {devices}, the best policy changes with {axis}, as the map shows."
    parts = [f"{answer.policy} for {model}" for model, answer in line.items()]
    return f"On {devices}, the best policy changes with {axis}: {'; '.join(parts)}."


def policy_remarks(found: PolicyMap) -> list[str]:
    """Whether the best policy changes with the model or the count. A tie is no change."""
    rows = {
        model: {one: own[one] for one in found.columns if one in own and own[one].rungs}
        for model, own in found.rows.items()
    }
    usable = [answer for own in rows.values() for answer in own.values()]
    if len(usable) < 2 or len({row["policy"] for one in usable for row in one.rows}) < 2:
        return []
    by_wins = (policy for policy, _ in Counter(answer.policy for answer in usable).most_common())
    if best := next((one for one in by_wins if all(_is_best(one, a) for a in usable)), None):
        is_all = len(usable) == sum(map(len, found.rows.values()))
        where = "in every scenario" if is_all else "wherever a policy can be used"
        if all(answer.policy == best for answer in usable):
            return [f"The policy {best} is the best {where}."]
        return [f"The policy {best} is the best, or ties with the best, {where}."]
    remarks = [_along_counts(model, own) for model, own in rows.items() if _changes(own.values())]
    if (more := len(remarks) - MAX_SENTENCES) > 0:
        remarks[MAX_SENTENCES:] = [f"It does so in {count_of(more, 'more row')} of the map."]
    columns = {one: {m: own[one] for m, own in rows.items() if one in own} for one in found.columns}
    if changing := [one for one, line in columns.items() if _changes(line.values())]:
        remarks.append(_along_models(changing[-1], columns[changing[-1]]))
    return remarks or ["No one policy is the best in every scenario."] * _changes(usable)
