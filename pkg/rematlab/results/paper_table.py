"""The main table for a paper: a row for each cell, in words that no format has marked up yet."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import pandas as pd

from rematlab.results import stats
from rematlab.results.answer import Answer, listed
from rematlab.results.cost import HOURS_PER_DAY, three_digits
from rematlab.results.peak import is_estimate, peak
from rematlab.results.scaling import VIRTUAL
from rematlab.results.scenarios import fixed_settings, title_of, varying
from rematlab.results.schema import FITS
from rematlab.spec.values import Row

ABOUT, FRONT, UNKNOWN = "≈", "†", "–"
_BASELINE = "baseline"
_NOT_RUN = {"oom": "does not fit", "wrong": "wrong result", "timeout": "timed out"}


class Line(NamedTuple):
    """One cell's row: its scenario, its policy, and its figures."""

    labels: list[str]
    policy: str
    is_chosen: bool
    is_on_front: bool
    figures: list[str]


class PaperTable(NamedTuple):
    """The lines by scenario. `figures` are the headings after the policy's, each with its unit."""

    labels: list[str]
    figures: list[tuple[str, str]]
    groups: list[list[Line]]
    caption: str


def _number(value: float) -> str:
    """Three digits with their zeros, so that a column reads evenly."""
    if not 0.1 <= value < 100:
        return three_digits(value)
    return f"{value:.{1 if value >= 10 else 2 if value >= 1 else 3}f}"


def _percent(ratio: float) -> str:
    return f"{100 * (ratio - 1):+z.0f}".replace("-", "−")


def _with_interval(row: Row, column: str, words: Callable[[float], str]) -> str:
    low, high = row.get(f"{column}_low"), row.get(f"{column}_high")
    if not (low and high):
        return words(row[column])
    ends = f"{words(low)}, {words(high)}" if stats.is_informative(low, high) else "unknown"
    return f"{words(row[column])} [{ends}]"


class _Figures:
    """The figures of a run's rows. An estimate is marked only in a column that has other values."""

    def __init__(self, rows: Sequence[Row]) -> None:
        sizes = [row for row in rows if pd.notna(peak(row))]
        timed = [row for row in rows if self._seconds(row)]
        self._peak_is_estimated = {is_estimate(row) for row in sizes}
        self._time_is_estimated = {not row.get("step_s") for row in timed}
        is_large = max(map(peak, sizes), default=0) >= 2**30
        self._are_virtual = any(row.get("device_kind") == VIRTUAL for row in rows)
        is_slow = max((self._seconds(row) or 0 for row in timed), default=0) >= 1
        self._byte_unit, self._bytes = ("GiB", 2**30) if is_large else ("MiB", 2**20)
        self._time_unit, self._per_second = ("s", 1) if is_slow else ("ms", 1000)

    @staticmethod
    def _seconds(row: Row) -> float | None:
        return (row.get("step_s") or row.get("estimated_step_s")) if row["status"] in FITS else None

    def _step(self, row: Row, mark: str) -> str | None:
        def words(seconds: float) -> str:
            return _number(seconds * self._per_second)

        if row["status"] not in FITS:
            return _NOT_RUN.get(row["status"], row["status"])
        if row.get("step_s"):
            return _with_interval(row, "step_s", words)
        return mark + words(seconds) if (seconds := self._seconds(row)) else None

    def _throughput(self, row: Row) -> float | None:
        """It is printed without an interval, so only where the step time has a known one."""
        if self._are_virtual or not self._seconds(row):
            return None
        if not row.get("step_s"):
            return row.get("estimated_tokens_per_s")
        low, high = row.get("step_s_low"), row.get("step_s_high")
        return row.get("tokens_per_s") if low and high and stats.is_informative(low, high) else None

    def of(self, row: Row) -> dict[tuple[str, str], str | None]:
        """A row's figures by heading and unit; None where one is unknown."""
        size_mark = ABOUT * (is_estimate(row) and len(self._peak_is_estimated) > 1)
        mark = ABOUT * (not row.get("step_s") and len(self._time_is_estimated) > 1)
        size, seconds, extra = peak(row), self._seconds(row), None
        if seconds and row.get("relative_time"):
            is_baseline = row["policy"] == row["baseline"]
            extra = _BASELINE if is_baseline else _with_interval(row, "relative_time", _percent)
        flops = row.get("executed_flops") and row["executed_flops"] / row["model_flops"]
        # The days say the same, and a page has no room for both.
        rate = None if row.get("tokens") else self._throughput(row)
        days = row.get("train_hours") and row["train_hours"] / HOURS_PER_DAY
        return {
            ("Memory", self._byte_unit): None
            if pd.isna(size)
            else size_mark + _number(size / self._bytes),
            ("Step time", self._time_unit): self._step(row, mark),
            ("Extra time", "%"): extra,
            ("Extra FLOPs", "%"): _percent(flops) if flops else None,
            ("Throughput", "tokens/s"): mark + three_digits(rate) if rate else None,
            ("Training", "days"): mark + _number(days) if days else None,
            ("Cost", ""): mark + three_digits(row["cost"]) if row.get("cost") else None,
        }

    def sources(self) -> list[str]:
        """Sentences on how memory and time were obtained."""
        memory = "Memory is the peak per device, "
        mixed = f", or estimated where marked {ABOUT}"
        sentences = []
        for are_estimated, start, otherwise in (
            (self._peak_is_estimated, memory, "from the compiler"),
            (self._time_is_estimated, "Times are ", "measured"),
        ):
            if are_estimated:
                source = "estimated" if all(are_estimated) else otherwise
                sentences.append(f"{start}{source}{mixed * (len(are_estimated) > 1)}.")
        return sentences


def _caption(summary: pd.DataFrame, settings: list[str], sources: list[str], text: str) -> str:
    """It explains only the marks that the table's `text` has."""
    kinds = list(summary["device_kind"].dropna().unique())
    hardware = f" on {listed(kinds)}" if kinds else ""
    explained = {
        "[": "Brackets hold 95% intervals.",
        "[unknown]": "An interval is unknown if the rounds differ too much to give one.",
        "Extra time": "Extra time is over the baseline's, from steps taken in turns.",
        "Extra FLOPs": "Extra FLOPs are counted, over those without recomputation.",
    }
    sentences = [f"The cost of each policy{hardware}.", *sources]
    sentences += [sentence for mark, sentence in explained.items() if mark in text]
    if "Training" in text:
        tokens = listed([f"{count:,.0f}" for count in summary["tokens"].dropna().unique()])
        cost = ", and its cost follows from the given prices" * ("Cost" in text)
        sentences.append(f"Training is on {tokens} tokens{cost}.")
    if summary["device_kind"].eq(VIRTUAL).any():
        sentences.append("Virtual devices share the same cores, so only their memory scales.")
    sentences.append(
        "The policy to use is in bold"
        + (f", and {FRONT} marks the others on the Pareto front." if FRONT in text else ".")
    )
    if settings:
        sentences.append(f"All rows have {', '.join(settings)}.")
    return " ".join(sentences)


def paper_table(summary: pd.DataFrame, answers: Sequence[Answer]) -> PaperTable:
    """The table of a summary's answers. A column in which nothing is known is left out."""
    known = [
        [{key: value for key, value in row.items() if pd.notna(value)} for row in answer.rows]
        for answer in answers
    ]
    figures = _Figures([row for rows in known for row in rows])
    values = [list(map(figures.of, rows)) for rows in known]
    columns = {key: {one[key] for own in values for one in own} for key in values[0][0]}
    headings = [key for key, texts in columns.items() if texts - {None, _BASELINE}]
    names, groups = ["model", *varying(summary)], []
    for answer, own in zip(answers, values, strict=True):
        first, front = answer.rows[0], [rung.row["policy"] for rung in answer.rungs]
        devices = "auto" if pd.isna(first["devices"]) else f"{int(first['devices']):,}"
        labels = [title_of(names, [first[name] for name in names]), devices]
        groups.append(
            [
                Line(
                    labels,
                    row["policy"],
                    row["policy"] in front[-1:],
                    row["policy"] in front[:-1],
                    [one[key] or UNKNOWN for key in headings],
                )
                for row, one in zip(answer.rows, own, strict=True)
            ]
        )
    lines = [line for group in groups for line in group]
    marks = [name for name, _ in headings] + [FRONT for line in lines if line.is_on_front]
    text = " ".join([*marks, *(figure for line in lines for figure in line.figures)])
    caption = _caption(summary, fixed_settings(summary), figures.sources(), text)
    return PaperTable(["Model", "Devices"], headings, groups, caption)
