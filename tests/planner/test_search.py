import itertools
import json

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rematlab
from rematlab import Plan
from rematlab.analysis.compiler import peak_bytes
from rematlab.cells.workload_step import WorkloadStep
from rematlab.planner import planning
from rematlab.planner.costs import CostModel
from rematlab.planner.space import frame_fields
from rematlab.planner.workload_search import WorkloadSearch
from rematlab.search.solver import Cost, best_ranges, pareto, pareto_with_host
from tests.helpers import TINY, cell, compiled_memory
from tests.helpers import rematlab as command
from tests.planner.cases import Remembering, quiet, real_peak, searched, shortfalls

MLP = {"name": "mlp", "width": 32, "layers": 8}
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


def test_a_returned_plan_fits_when_compiled_anew():
    one, search = cell(MLP, batch_size=1021), None
    most = real_peak(one, Plan.named("none"))
    for budget in (0.6 * most, 0.8 * most):
        search, best = searched(one, budget, search)
        assert real_peak(one, best.plan) <= budget


def test_a_short_sequence_may_be_chunked_as_minimum_memory_does():
    for model, seq_len, counts in ((TINY, 8, [1, 4]), (TINY, 3, [1]), (MLP, 8, [1])):
        program = WorkloadStep(cell(model, batch_size=1, seq_len=seq_len))
        with program.tracing():
            assert frame_fields(CostModel(program, measure=False), True)["mlp_chunks"] == counts


def test_no_plan_that_fits_is_rated_clearly_faster():
    one = cell(MLP | {"layers": 3, "dropout": 0}, batch_size=1021)
    assert max(shortfalls(one, [1], [0.1, 0.5, 0.9])) < 0.03


@pytest.mark.slow
def test_a_workspace_that_was_guessed_too_large_does_not_hide_a_faster_plan():
    one = cell({"name": "mlp", "width": 64, "layers": 4}, batch_size=512)
    full = Plan.named("full")
    search = Remembering(one)
    search.families = [f for f in search.families if not f.frame.plan.fused_update]
    (whole,) = (f for f in search.families if (f.schedule, f.frame.plan) == ("uniform", Plan()))
    budget = real_peak(one, full)
    assert whole.frame.bytes(whole.points[0]) + whole.frame.workspace_bytes > 1.5 * budget
    best = searched(one, budget, search)[1]
    assert best.rating_s < 1.03 * whole.frame.seconds(whole.points[0])


@pytest.mark.slow
def test_the_command_prints_a_plan_that_was_timed_and_can_be_used(tmp_path):
    flags = ["--batch-size", 1021, "--budget", "2.5MiB", "--json", "-o", "my plan.yaml"]
    done = command("plan", json.dumps(MLP), *flags, cwd=tmp_path)
    found = json.loads(done.stdout)
    assert found["peak_bytes"] <= found["budget_bytes"] == 2.5 * 2**20
    assert found["step_s"] > 0 and "estimated_step_s" not in found
    assert done.stderr.count("Compile ") == found["compiles"]
    assert cell(MLP, str(tmp_path / "my plan.yaml")).plan.to_dict() == found["plan"]


@pytest.mark.slow
def test_when_nothing_fits_the_command_says_what_would_help():
    done = command(
        "plan", "mlp", "--optimizer", "adamw", "--batch-size", 1, "--budget", "1MiB", check=False
    )
    assert done.returncode == 1
    assert "optimizer 6.50 MiB" in done.stderr
    assert "adafactor saves up to 6.50 MiB" in done.stderr


@pytest.mark.slow
def test_the_largest_batch_fits_and_the_next_does_not():
    one = cell(MLP | {"layers": 2}, memory_limit="1MiB")
    found = planning.largest_batch(one, quiet)
    assert found.plan.microbatches == 1 and found.peak_bytes <= 2**20
    larger = one.replace(plan=found.plan, batch_size=found.batch_size + 1)
    assert peak_bytes(compiled_memory(larger)) > 2**20


def test_the_frontier_measures_every_plan_but_those_rated_too_slow(monkeypatch):
    monkeypatch.setattr(planning, "FRONTIER_BUDGETS", 2)
    monkeypatch.setattr(WorkloadSearch, "can_run", lambda self, one: one.plan.microbatches == 1)
    monkeypatch.setattr(WorkloadSearch, "race", lambda self, trials: [1e-9] * len(trials))
    least, *_, fastest = planning.frontier(cell(MLP | {"layers": 2}, batch_size=1021), quiet)
    assert least.peak_bytes < fastest.peak_bytes
    assert least.estimated_step_s > 0 and least.step_s is None
    assert (fastest.step_s, fastest.estimated_step_s) == (1e-9, None)


def test_python_takes_a_workload_and_refuses_an_axis():
    workload = rematlab.make_workload(MLP | {"layers": 2})
    with pytest.raises(rematlab.NothingFits) as caught:
        rematlab.plan(workload, 100, batch_size=1)
    assert caught.value.peak_bytes > 4 * 7 * 32 * 32
    with pytest.raises(rematlab.InputError, match="devices"):
        rematlab.plan(workload, devices=[1, 2])


def test_a_model_with_a_while_loop_and_a_ragged_matmul_gets_a_plan_and_no_estimate(monkeypatch):
    def block(w, x, shared, ctx):
        still, start = jax.lax.stop_gradient((w[0], x))
        z = jax.lax.while_loop(lambda z: abs(z).max() > 0.1, lambda z: 0.1 * z @ still, start)
        return x + z + jax.lax.ragged_dot(x, w, jnp.array([1, len(x) - 1]))

    workload = rematlab.Workload(
        init=lambda key: {"outer": {}, "stacks": (jnp.full((2, 2, 4, 4), 0.1),)},
        embed=lambda outer, batch, ctx: (batch, None),
        stacks=(rematlab.Stack(block, 2),),
        head=lambda outer, x, batch, ctx: ((x**2).sum(), x.size),
        sample_batch=lambda key, size: jnp.ones((size, 4)),
    )
    monkeypatch.setattr("rematlab.search.loop.MAX_RACED_STEP_S", 0)
    found = rematlab.plan(workload, "1MiB", batch_size=2)
    assert found.peak_bytes < 2**20 and found.estimated_step_s is None
