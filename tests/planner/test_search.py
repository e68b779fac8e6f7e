import json

import jax
import jax.numpy as jnp
import pytest

import rematlab
from rematlab import Plan
from rematlab.analysis.compiler import peak_bytes
from rematlab.cells.workload_step import WorkloadStep
from rematlab.planner import planning
from rematlab.planner.costs import CostModel
from rematlab.planner.largest_batch import largest_batch
from rematlab.planner.space import allowed_settings
from rematlab.search import loop
from tests.helpers import TINY, cell, compiled_memory
from tests.helpers import rematlab as command
from tests.planner.cases import Remembering, quiet, real_peak, searched

MLP = {"name": "mlp", "width": 32, "layers": 8}


def test_a_returned_plan_fits_when_compiled_anew():
    source = Remembering(one := cell(MLP, batch_size=1021))
    most = real_peak(one, Plan.named("none"))
    for budget in (0.6 * most, 0.8 * most):
        best = searched(source, budget)[1]
        assert real_peak(one, best.plan) <= budget


def test_a_short_sequence_may_be_chunked_as_minimum_memory_does():
    for model, seq_len, counts in ((TINY, 8, [1, 4]), (TINY, 3, [1]), (MLP, 8, [1])):
        program = WorkloadStep(cell(model, batch_size=1, seq_len=seq_len))
        with program.tracing():
            assert allowed_settings(CostModel(program, measure=False), True)["mlp_chunks"] == counts


@pytest.mark.slow
def test_a_workspace_that_was_guessed_too_large_does_not_hide_a_faster_plan():
    one = cell({"name": "mlp", "width": 64, "layers": 4}, batch_size=512)
    source, budget = Remembering(one), real_peak(one, Plan())
    full = source.candidate_of(Plan())
    assert full.counted_bytes + full.guessed_bytes > 1.5 * budget
    assert searched(source, budget)[1].candidate.step_s < 1.03 * full.step_s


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
    found = largest_batch(one, quiet)
    assert found.plan.microbatches == 1 and found.peak_bytes <= 2**20
    larger = one.replace(plan=found.plan, batch_size=found.batch_size + 1)
    assert peak_bytes(compiled_memory(larger)) > 2**20


def test_the_frontier_measures_every_plan_but_those_rated_too_slow(monkeypatch):
    monkeypatch.setattr(planning, "FRONTIER_BUDGETS", 2)
    for module in (planning, loop):
        monkeypatch.setattr(module, "can_race", lambda _, trials: trials[0].plan.microbatches == 1)
    monkeypatch.setattr(loop, "race", lambda trials, say: [1e-9] * len(trials))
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
    monkeypatch.setattr("rematlab.search.race.MAX_RACED_STEP_S", 0)
    found = rematlab.plan(workload, "1MiB", batch_size=2)
    assert found.peak_bytes < 2**20 and found.estimated_step_s is None
