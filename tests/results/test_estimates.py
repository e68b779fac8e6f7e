"""Rows of `compile: false`, whose memory is an estimate, in all that reads a summary."""

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rematlab
from rematlab import InputError
from rematlab.cli.report import report_folders
from rematlab.results import schema
from rematlab.results.answer import answers
from rematlab.results.compare import compare
from rematlab.results.peak import are_estimates, is_estimate, peak, peaks
from rematlab.results.store import write_rows
from rematlab.spec.target import resolve_target
from tests.helpers import cell, frame, made_up_row
from tests.spec.test_target import RELEASED_H100

MIB = 2**20


def compiled(policy, peak_mib, seconds=1.0, devices=1, **more):
    one = cell(policy=policy, target="h100", devices=devices)
    absent = {"platform": "gpu", "device_kind": "H100", "host": None, "estimated_step_s": seconds}
    return made_up_row(one, peak_mib, [], **absent | more)


def estimated(policy, peak_mib, seconds=1.0, **more):
    moved = {"status": "estimated", "peak_bytes": None, "estimated_peak_bytes": peak_mib * MIB}
    return compiled(policy, peak_mib, seconds, **moved | more)


SIZES = st.none() | st.integers(1, 2**50)


@settings(max_examples=20)
@given(st.lists(st.tuples(SIZES, SIZES), min_size=1, max_size=4))
def test_the_compilers_figure_wins_in_a_row_and_in_a_table_alike(pairs):
    table = frame([{"peak_bytes": a, "estimated_peak_bytes": b} for a, b in pairs])
    rows = table.to_dict("records")
    expected = pd.Series([a or b for a, b in pairs], dtype=float)
    assert expected.equals(peaks(table)) and expected.equals(
        pd.Series(map(peak, rows), dtype=float)
    )
    flags = [a is None and b is not None for a, b in pairs]
    assert list(are_estimates(table)) == list(map(is_estimate, rows)) == flags


def test_estimates_are_ranked_and_called_estimates():
    rows = [estimated("none", 900, 1), estimated("dots", 950, 1.5), estimated("full", 300, 2)]
    (answer,) = answers(frame(rows))
    ladder = [(rung.row["policy"], rung.memory) for rung in answer.rungs]
    assert ladder == [("full", "about 300 MiB"), ("none", "about 900 MiB")]
    assert (answer.verdict, answer.rungs[-1].cost) == ("", "about 1.00 s; no extra FLOPs")
    (answer,) = answers(frame([compiled("none", 900, estimated_peak_bytes=5)]))
    assert answer.rungs[0].memory == "900 MiB"


def test_where_nothing_fits_the_smallest_estimate_is_named():
    sizes = {"none": 9000, "full": 3000}
    rows = [estimated(name, size, status="oom", reason="large") for name, size in sizes.items()]
    (answer,) = answers(frame(rows))
    assert answer.verdict == "Nothing fits. The smallest policy is full: large."


def test_figures_draw_the_estimate_and_say_so():
    summary = frame([estimated("none", 900, 2), estimated("full", 300, 3)])
    (ax,) = rematlab.plot_pareto(summary).axes
    assert ax.lines[0].get_xydata().tolist()[:2] == [[300, 1.5], [900, 1]]
    assert ax.get_xlabel() == "peak memory per device, estimated (MiB)"
    (ax,) = rematlab.plot_memory_parts(summary).axes
    assert [text.get_text() for text in ax.texts] == ["300", "900"]
    assert "estimated" in ax.get_xlabel()
    (ax,) = rematlab.plot_fits(summary).axes
    assert {text.get_text() for text in ax.texts} == {"≈300 MiB", "≈900 MiB", "1.00 GiB"}
    growing = frame([estimated("full", 300), estimated("full", 200, devices=2)])
    memory, _ = rematlab.plot_growth(growing, "devices").axes
    assert memory.lines[0].get_xydata().tolist() == [[1, 300], [2, 200]]
    assert "estimated" in memory.get_ylabel()


def test_the_page_and_the_terminal_never_credit_the_compiler(tmp_path, capsys):
    write_rows(tmp_path / "summary.parquet", [estimated("full", 300)], schema.SUMMARY)
    report_folders([tmp_path], None, None, "png")
    said, page = capsys.readouterr().out, (tmp_path / "report.html").read_text()
    assert "about 300 MiB" in said and "Nothing was compiled" in said
    assert "from about 300 MiB" in page and "Nothing was compiled" in page
    assert "rom the compiler" not in page and ">compiler<" not in page
    assert "the figures are for rematlab&#39;s tuned kernels" in page and "Saved" not in page


def changes(before, after, metric="all"):
    found = compare(frame([before]), frame([after]), metric, 0.03)
    return {c["column"]: c["regression"] for one in found["changed"] for c in one["changes"]}


def test_an_estimate_is_compared_only_with_an_estimate():
    grown = {"estimated_peak_bytes": True}
    assert changes(estimated("full", 100), estimated("full", 120)) == grown
    both = compiled("full", 50, estimated_peak_bytes=120 * MIB)
    assert changes(estimated("full", 100), both) == grown
    assert changes(compiled("full", 50, estimated_peak_bytes=MIB), both) == {}
    assert changes(estimated("full", 100), compiled("full", 120)) == {}
    with pytest.raises(InputError, match="same `compile`"):
        changes(estimated("full", 100), compiled("full", 120), "memory")


def test_another_host_is_a_change_of_target_and_the_older_releases_text_is_none():
    before = compiled("full", 100, target_spec=RELEASED_H100)
    for host, expected in (({}, []), ({"host_memory": "1TB"}, ["target_spec changed"])):
        target = resolve_target({"name": "h100", "base": "h100"} | host)
        after = compiled("full", 120, target_spec=target.model_dump_json())
        (changed,) = compare(frame([before]), frame([after]), "all", 0.03)["changed"]
        assert changed["environment"] == expected
