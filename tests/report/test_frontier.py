import rematlab
from rematlab.report.pareto import frontier_chart, frontier_rows
from tests.helpers import cell, frame, made_up_row


def summary():
    planned = [
        made_up_row(cell(policy="auto", memory_limit=f"{mib}MiB"), mib, [s, s], plan=str(mib))
        for mib, s in ((40, 4.0), (60, 5.0), (80, 2.0))
    ]
    named = made_up_row(cell(policy="sqrt", memory_limit="80MiB"), 50, [3.0, 3.0])
    return frame([*planned, named])


def colours(figure):
    (legend,) = figure.legends
    pairs = zip(legend.texts, legend.legend_handles, strict=True)
    return {text.get_text(): line.get_color() for text, line in pairs}


def test_the_frontier_joins_the_planners_best_plans_over_all_budgets():
    rows = summary()
    figure = frontier_chart(frontier_rows(rows)).whole()
    (ax,) = figure.axes
    curve, *points = (line.get_xydata().round(6).tolist() for line in ax.lines)
    assert curve[:-1] == [[40, 4], [80, 2]]
    assert points == [[[40, 4], [60, 5], [80, 2]], [[50, 3]]]
    own, elsewhere = colours(figure), colours(rematlab.plot_pareto(rows))
    assert [own[name] for name in ("auto", "sqrt")] == [elsewhere["auto"], elsewhere["sqrt"]]


def test_an_axis_of_memory_limits_is_in_the_unit_of_the_peaks():
    ax = rematlab.plot_growth(summary(), "memory_limit").axes[0]
    assert ax.get_xlabel() == "memory_limit (MiB)"
    assert ax.lines[0].get_xydata().tolist() == [[40, 40], [60, 60], [80, 80]]
