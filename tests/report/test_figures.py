import pandas as pd
import pytest
from matplotlib.collections import LineCollection, PathCollection
from PIL import Image

import rematlab
from rematlab.report.page import write_report
from tests.helpers import ROOT, cell, frame, made_up_row, raced

PLOTS = ("pareto", "overhead", "growth", "scaling", "fits", "memory_parts", "predicted_memory")


def legend(figure):
    return [text.get_text() for text in figure.legends[0].texts]


def race(error, medians=(1.0, 1.5, 2.0)):
    return frame(
        [
            made_up_row(cell(policy="none"), 90, medians, **raced(1, 0)),
            made_up_row(cell(policy="full"), 50, medians, **raced(1.2, error)),
        ]
    )


def drawn(ax, kind):
    return [one for one in ax.collections if isinstance(one, kind)]


def bars(ax):
    return [
        bar.round(3).tolist() for one in drawn(ax, LineCollection) for bar in one.get_segments()
    ]


def test_the_front_and_the_overhead_show_the_ratios_with_their_intervals():
    (ax,) = rematlab.plot_pareto(race(0.05)).axes
    assert ax.lines[0].get_xydata().tolist()[:2] == [[50, 1.2], [90, 1]]
    assert [[50, 1.143], [50, 1.26]] in bars(ax)
    assert not drawn(ax, PathCollection)
    assert [[0.143, 1], [0.26, 1]] in bars(rematlab.plot_overhead(race(0.05)).axes[0])


def test_a_bar_that_leaves_its_axes_ends_in_a_mark_that_the_legend_explains():
    figure = rematlab.plot_pareto(race(3))
    (ax,) = figure.axes
    marks = [one.get_offsets().tolist() for one in drawn(ax, PathCollection)]
    assert marks == [[[50, edge]] for edge in ax.get_ylim()]
    assert "the interval goes on" in legend(figure)


def test_a_time_without_an_interval_is_not_drawn():
    once = race(0, medians=[1.0])
    assert "FLOPs" in rematlab.plot_pareto(once).axes[0].get_ylabel()
    assert legend(rematlab.plot_overhead(once)) == ["bar: FLOPs, counted"]
    for medians, count in (([1.0], 0), ([1.0, 1.1], 2)):
        summary = frame([made_up_row(cell(devices=n), 10, medians) for n in (1, 2)])
        assert sum(len(bars(ax)) for ax in rematlab.plot_growth(summary, "devices").axes) == count


def test_a_line_joins_only_models_that_differ_in_depth_alone():
    models = ["vanilla", "vit_t", {"name": "deep", "base": "vit_t", "layers": 48}]
    summary = frame([made_up_row(cell(one), 10 + i, []) for i, one in enumerate(models)])
    lines = rematlab.plot_growth(summary).axes[0].lines
    joined = [line for line in lines if line.get_linestyle() == "-"]
    assert [line.get_ydata().tolist() for line in joined] == [[10], [11, 12]]


def test_what_fits_shows_the_limit():
    assert "1.00 GiB" in [text.get_text() for text in rematlab.plot_fits(race(0)).axes[0].texts]


def test_a_table_of_the_first_release_is_drawn_as_pandas_reads_it():
    path = min((ROOT / "tests/release/v1").rglob("summary.parquet"))
    summary = pd.read_parquet(path)
    assert "relative_time" not in summary
    for plot in PLOTS:
        assert getattr(rematlab, f"plot_{plot}")(summary).axes


@pytest.mark.parametrize("plot", PLOTS)
def test_a_frame_without_results_is_said_to_have_nothing_to_draw(plot):
    rows = race(0)[:0] if plot == "fits" else race(0).assign(params=None, status="timeout")
    for summary in (rows, rows[:0]):
        (ax,) = getattr(rematlab, f"plot_{plot}")(summary).axes
        assert "No cell" in ax.texts[0].get_text()


def test_figures_for_a_paper_have_its_width_and_truetype_fonts(tmp_path):
    write_report(race(0.05), tmp_path, "pdf", width=3.25)
    pdfs = list(tmp_path.glob("figures/*.pdf"))
    assert len(pdfs) > 3
    for path in pdfs:
        assert b"/CIDFontType2" in path.read_bytes() and b"/Type3" not in path.read_bytes()
        assert b"/MediaBox [ 0 0 234 " in path.read_bytes()
        with Image.open(path.with_suffix(".png")) as image:
            assert image.width / image.info["dpi"][0] == pytest.approx(3.25, rel=0.01)
