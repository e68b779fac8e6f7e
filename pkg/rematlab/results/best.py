"""The summary's columns that hold the best known memory and time, and how each was obtained."""

import pyarrow as pa
import pyarrow.compute as pc

from rematlab.results.schema import BEST, FITS, SUMMARY

_PEAKS = ("measured_peak_bytes", "peak_bytes", "estimated_peak_bytes")
_TIMES = ("step_s", "estimated_step_s")


def _first_known(
    summary: pa.Table, names: tuple[str, ...], applies: pa.ChunkedArray | bool
) -> tuple[pa.ChunkedArray, pa.ChunkedArray]:
    """In each row that this applies to, the first of these columns' values, and its source."""
    # A process's high-water mark does not rise during a very small step, which measures nothing.
    are_known = [pc.and_(pc.greater(summary[name], 0), applies) for name in names]
    cases = pc.make_struct(*are_known, field_names=names)
    values = pc.case_when(cases, *(summary[name] for name in names))
    return values, pc.case_when(cases, *(SUMMARY[name].source for name in names))


def with_best(summary: pa.Table) -> pa.Table:
    """A summary that has every column, with those named `best_*` worked out from the others."""
    fits = pc.is_in(summary["status"], pa.array(FITS))
    columns = (*_first_known(summary, _PEAKS, True), *_first_known(summary, _TIMES, fits))
    for name, column in zip(BEST, columns, strict=True):
        summary = summary.set_column(summary.column_names.index(name), name, column)
    return summary
