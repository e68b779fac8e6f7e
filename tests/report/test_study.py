"""The figures of a study over models, policies and device counts, in which not all cells fit."""

import random

import numpy as np
import pytest

import rematlab
from rematlab.report.canvas import house_style, short_count
from rematlab.report.gallery import drawings
from rematlab.report.marks import policy_styles
from rematlab.results import files
from rematlab.results.cost import cost_columns
from rematlab.spec.catalog import POLICIES
from rematlab.spec.pricing import Pricing
from tests.helpers import frame, grid, made_up_row
from tests.report.legible import faults

LIMIT_MIB = 1024
SIZES = {"vit_t": 1, "vit_s": 3}


def study(policies=("none", "full"), devices=(1, 2, 4), **settings):
    """On n devices a step takes 1 + 4/n seconds, and `none` needs 1500/n MiB, times the size."""
    rows = []
    for one in grid(models=list(SIZES), policies=list(policies), devices=list(devices), **settings):
        size, place = SIZES[one.model.name], policies.index(one.plan.name)
        mib = 1500 * size / one.devices / (1 + place)
        row = made_up_row(one, mib, None, status="oom" if mib > LIMIT_MIB else "compiled")
        row["estimated_step_s"] = size * (1 + 4 / one.devices) * (1 + place / 4)
        rows.append(row | cost_columns(one, row, Pricing(tokens="1B", price=2)))
    return frame(rows)


def points(ax, hollow):
    marked = [line for line in ax.lines if line.get_marker() != "None"]
    own = [line for line in marked if (line.get_markerfacecolor() == "white") == hollow]
    return sorted(point for line in own for point in line.get_xydata().round(6).tolist())


def test_throughput_and_efficiency_are_drawn_from_the_first_count_that_fits():
    figure = rematlab.plot_scaling(study(("none",), (1, 2, 4, 8), batch_size=8, seq_len=30))
    throughput, _, efficiency, _ = figure.axes
    assert points(throughput, hollow=False) == [[2, 80], [4, 120], [8, 160]]
    assert [x for x, _ in points(throughput, hollow=True)] == [1]
    assert throughput.lines[0].get_xydata()[1:].tolist() == [[2, 80], [4, 160], [8, 320]]
    assert points(efficiency, hollow=False) == [[2, 1], [4, 0.75], [8, 0.5]]


def test_on_virtual_devices_only_memory_is_drawn_against_their_number():
    summary = study().assign(device_kind="cpu (virtual)")
    scaling = rematlab.plot_scaling(summary)
    assert "Only memory scales" in scaling.legends[0].get_title().get_text()
    for figure in (scaling, rematlab.plot_growth(summary, "devices")):
        assert ["memory" in ax.get_ylabel() for ax in figure.axes] == [True, True]


def test_models_are_in_rows_and_counts_in_columns_on_one_scale_with_the_limit():
    axes = rematlab.plot_pareto(study()).axes
    assert [ax.get_title() for ax in axes] == ["1 device", "2 devices", "4 devices", "", "", ""]
    assert [axes[i].texts[-1].get_text() for i in (2, 5)] == list(SIZES)
    assert len({(ax.get_xlim(), ax.get_ylim()) for ax in axes}) == 1
    assert all(any(list(line.get_xdata()) == [1, 1] for line in ax.lines) for ax in axes)


def test_growth_shows_every_slice_and_no_cell_that_does_not_fit_as_running():
    axes = rematlab.plot_growth(study(), "params").axes
    assert [len(points(ax, hollow=True)) for ax in axes] == [3, 2, 1, 0, 0, 0]
    assert [len(points(ax, hollow=False)) for ax in axes] == [1, 2, 3, 1, 2, 3]
    for ax in rematlab.plot_growth(study(), "devices").axes[:2]:
        joined = [line.get_ydata() for line in ax.lines if line.get_linestyle() == "-"]
        assert np.nanmax(np.concatenate(joined)) <= 1


@pytest.mark.parametrize("seed", range(3))
def test_policies_look_different_and_keep_their_look_in_any_company(seed):
    names = [*POLICIES, "auto", "mine", "microbatches", "chunks", "every_second_layer"]
    some, styles = random.Random(seed).sample(names, 8), policy_styles(names)
    assert policy_styles(some) == {name: styles[name] for name in some}
    many = policy_styles([*names, *(f"plan {seed} {i}" for i in range(30))])
    assert len({tuple(style.values()) for style in many.values()}) == len(many)


def test_parameters_are_counted_as_models_are_named():
    counts = (8_030_261_248, 124_439_808, 1_557_611_200, 999_900, 12)
    assert list(map(short_count, counts)) == ["8B", "124M", "1.6B", "1M", "12"]


def check_pages(pages, width):
    for page in pages:
        assert files.FIGURE_NAME.fullmatch(page.name)
        with house_style(width):
            figure = page.draw()
            assert not faults(figure), page.name
        assert figure.get_figwidth() == width and figure.get_figheight() <= 9, page.name


def test_the_costs_of_several_policies_are_legible_in_a_column(tmp_path):
    summary = study(("none", "full", "sqrt"), (2, 4, 8))
    (page,) = (one for one in drawings(summary, None, tmp_path, width=3.3) if one.name == "cost")
    check_pages([page], 3.3)
    assert {"none", "full", "sqrt"} < {text.get_text() for text in page.draw().legends[0].texts}


@pytest.mark.slow
@pytest.mark.parametrize("width", [3.3, 6.9])
def test_every_figure_of_a_large_study_is_split_into_legible_pages(tmp_path, width):
    summary = study(tuple(POLICIES)[:5], (1, 2, 4), seq_len=[64, 128, 256])
    pages = drawings(summary, None, tmp_path, width=width)
    assert any(page.more for page in pages)
    check_pages(pages, width)
