"""What the page and the terminal both say of a run. What holds for all rows is said once."""

import dataclasses
from typing import NamedTuple

import pandas as pd

from rematlab.results import stats
from rematlab.results.answer import Answer, answers
from rematlab.results.peak import are_estimates
from rematlab.results.policy_map import PolicyMap, policy_map, policy_remarks
from rematlab.results.scaling import scaling_remarks
from rematlab.results.schema import FITS
from rematlab.spec.units import count_of

HOW_TO_READ = (
    "Each line gives the fastest policy for a device that has at least that much memory. A policy "
    "is left out if it is no better than one that needs less. Of policies that tie in time, the "
    "one with the fewest FLOPs is chosen."
)


class Overview(NamedTuple):
    """The answer to a whole run.

    Attributes:
        answers: One for each scenario, without a verdict that they all share.
        shared_verdict: That verdict; empty if there is none.
        findings: Sentences on when the best policy changes, and on scaling.
        notes: Sentences on how far to trust the numbers.
        shared_warnings: Those that every cell that fits has. They are among the notes.
    """

    answers: list[Answer]
    shared_verdict: str
    policy_map: PolicyMap
    findings: list[str]
    notes: list[str]
    shared_warnings: list[str]


def _said_once(found: list[Answer]) -> tuple[list[Answer], str]:
    """The answers without the verdict that all with a policy share, and that verdict."""
    alike = [answer for answer in found if answer.rungs] or found
    verdict = alike[0].verdict
    if len(alike) < 2 or not verdict or any(answer.verdict != verdict for answer in alike):
        return found, ""
    where = "In every scenario" if len(alike) == len(found) else "Wherever a policy can be used"
    rest = [dataclasses.replace(a, verdict="") if a.verdict == verdict else a for a in found]
    return rest, f"{where}, {verdict[0].lower()}{verdict[1:]}"


def _shared_warnings(summary: pd.DataFrame) -> list[str]:
    texts = summary.loc[summary["status"].isin(FITS), "warnings"].fillna("")
    each = [text.split(" | ") for text in texts]
    return [one for one in each[0] if one and all(one in own for own in each)] if each[1:] else []


def _host_noise(summary: pd.DataFrame) -> list[str]:
    """What shows that the host was noisy while the cells were timed, if anything does."""
    limits = (
        ("round_spread", stats.NOISY_SPREAD, "a policy's rounds differ by up to {:.0%}"),
        ("other_load", stats.BUSY_HOST, "other processes used up to {:.0%} of the cores"),
    )
    signs = [
        words.format(summary[name].max())
        for name, limit, words in limits
        if summary[name].gt(limit).any()
    ]
    baselines = summary.get("baseline", summary["policy"])
    were_raced = (baselines.notna() & baselines.ne(summary["policy"])).any()
    effect = (
        "Ratios between policies come from steps taken in turns, which cancels most of that, but "
        "the times themselves are less sure."
        if were_raced
        else "That makes the times less sure."
    )
    return [f"The host was noisy: {', and '.join(signs)}. {effect}"] if signs else []


def _notes(summary: pd.DataFrame, shared_warnings: list[str]) -> list[str]:
    notes = []
    if unfinished := summary["missing"].notna().sum():
        notes.append(f"The run is unfinished: {count_of(unfinished, 'cell')} still to complete.")
    if wrong := summary["status"].eq("wrong").sum():
        notes.append(f"Wrong gradients in {wrong} of the cells keep them out of the advice.")
    notes += _host_noise(summary)
    if estimates := are_estimates(summary).sum():
        cells = "Nothing was" if estimates == len(summary) else f"{estimates} of the cells were not"
        notes.append(
            f"{cells} compiled, so memory and time are estimates. Confirm a close fit with "
            "`compile: true`."
        )
    return notes + [f"Every cell that fits has this warning: {one}." for one in shared_warnings]


def overview(summary: pd.DataFrame) -> Overview:
    """Work out the answer to a run."""
    found, shared_verdict = _said_once(answers(summary))
    laid_out, warnings = policy_map(summary, found), _shared_warnings(summary)
    findings = [*policy_remarks(laid_out), *scaling_remarks(summary)]
    return Overview(found, shared_verdict, laid_out, findings, _notes(summary, warnings), warnings)
