import itertools

from hypothesis import given
from hypothesis import strategies as st

from rematlab.search.solver import Cost, best_ranges, pareto, pareto_with_host

costs = st.builds(Cost, st.integers(0, 9), st.integers(0, 9), st.none(), st.integers(0, 3))


@given(
    st.lists(st.lists(costs, min_size=5, max_size=5), min_size=1, max_size=3),
    st.integers(1, 3),
    st.integers(0, 15),
)
def test_the_solver_finds_every_optimum_that_fits_the_host(table, ranges, host_bytes):
    def total(options, field):
        return sum(getattr(table[option][layer], field) for layer, option in enumerate(options))

    every = [
        Cost(total(options, "bytes"), total(options, "seconds"))
        for options in itertools.product(range(len(table)), repeat=5)
        if len(list(itertools.groupby(options))) <= ranges
        and total(options, "host_bytes") <= host_bytes
    ]
    found = best_ranges(table, ranges, host_bytes)
    assert [point[:2] for point in found] == [point[:2] for point in pareto(every)]
    for point in found:
        options = [option for option, count in point.choice for _ in range(count)]
        assert total(options, "bytes") == point.bytes
        assert total(options, "host_bytes") == point.host_bytes


@given(st.lists(costs), st.integers(0, 3))
def test_no_choice_is_dropped_that_some_host_would_need(points, host_bytes):
    def front(some):
        return [p[:2] for p in pareto(p for p in some if p.host_bytes <= host_bytes)]

    assert front(pareto_with_host(points)) == front(points)
