import pytest

from rematlab.results import schema
from rematlab.results.best import with_best
from rematlab.results.store import to_table

ESTIMATED = {"estimated_peak_bytes": 3, "estimated_step_s": 0.3}
COMPILED = ESTIMATED | {"peak_bytes": 2}
MEASURED = COMPILED | {"measured_peak_bytes": 1, "step_s": 0.1}


@pytest.mark.parametrize(
    ("status", "known", "expected"),
    [
        ("ok", MEASURED, [1, "measured", 0.1, "measured"]),
        ("ok", MEASURED | {"measured_peak_bytes": 0}, [2, "compiler", 0.1, "measured"]),
        ("compiled", COMPILED, [2, "compiler", 0.3, "estimated"]),
        ("compiled", {"peak_bytes": 2}, [2, "compiler", None, None]),
        ("estimated", ESTIMATED, [3, "estimated", 0.3, "estimated"]),
        ("oom", ESTIMATED, [3, "estimated", None, None]),
        ("pending", {}, [None] * 4),
    ],
)
def test_the_best_known_figures_say_how_they_were_obtained(status, known, expected):
    (row,) = with_best(to_table([known | {"status": status}], schema.SUMMARY)).to_pylist()
    names = ("best_peak_bytes", "best_peak_source", "best_step_s", "best_step_source")
    assert [row[name] for name in names] == expected
