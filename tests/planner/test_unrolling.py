"""The last step of `sharding: auto`."""

import pytest

import rematlab
from rematlab import Plan
from rematlab.cells.estimate.abstract import abstract_model, abstract_step
from rematlab.cells.estimate.row import estimated_row
from rematlab.planner.layouts import cheapest
from rematlab.planner.layouts.estimate import Estimate
from rematlab.planner.layouts.plans import LayoutPlans
from rematlab.planner.layouts.unrolling import _estimates, unrolled
from rematlab.planner.limits import NO_LIMITS, Limits
from rematlab.planner.maxtext import plan_settings
from tests.cells.test_targets import need
from tests.helpers import TINY_LLAMA, cell
from tests.planner.cases import quiet
from tests.planner.fixed_peaks import planned

NAMES = Plan(save=["qkv", "context", "attn_out", "mlp_in"])
SMALL = {"name": "small", "base": "mlp", "layers": 2, "dropout": 0}
# So narrow that a loop's copies take much of the time.
NARROW = {"batch_size": 4, "seq_len": 128, "kernels": "fused_attention", "target": "h100"}


def solved(plan=NAMES, model=TINY_LLAMA, limits=NO_LIMITS, policy="auto", budget=2**40, **settings):
    one = cell(model, policy, **NARROW | settings)
    plans = LayoutPlans(one, abstract_model(one), limits, must_stream=False)
    plans.budget_bytes = budget
    return plans, Estimate.of(abstract_step(one.replace(plan=plan), plans.workload))


@pytest.fixture(scope="module")
def winner():
    plans, looped = solved()
    plans.estimate_bound()
    return plans, looped


def test_unrolled_layers_keep_what_a_loop_would_redo(winner):
    found = unrolled(*winner)
    assert found.cell.plan.describe() == "keep everything; unroll"
    assert found.step_s < 0.98 * winner[1].step_s


@pytest.mark.parametrize(("built_in", "microbatches"), [(True, {1, 2}), (False, {1})])
def test_only_our_own_models_get_microbatches_to_make_room(
    winner, monkeypatch, built_in, microbatches
):
    plans, looped = solved(budget=unrolled(*winner).peak_bytes - 1)
    plans.bound = looped
    monkeypatch.setattr(plans.workload.checks, "built_in", built_in)
    tried = list(_estimates(plans, looped))
    assert {one.cell.plan.microbatches for one in tried} == microbatches
    assert plans.should_fit(tried[-1]) == built_in


def test_a_layout_that_was_given_stays_in_a_loop_as_it_does_with_a_compiler():
    plans = [
        cheapest.estimated_plan(cell(SMALL, "auto", target="h100", sharding=sharding), quiet)
        for sharding in ("auto", "dp")
    ]
    assert [plan.unroll for plan in plans] == [True, None]


def test_keeping_everything_recomputes_nothing_when_unrolled():
    plan = {"name": "mine", "save": "everything", "unroll": True}
    row = estimated_row(cell(TINY_LLAMA | {"lora_rank": 2}, plan, **NARROW))
    assert row["executed_flops"] == row["model_flops"]


@pytest.mark.slow
def test_the_answer_says_what_its_runners_up_are_compared_with():
    need("h100")
    found = rematlab.plan(SMALL, target="h100", devices=2, sharding="auto", batch_size=64)
    assert found.plan.unroll and found.compiles == 2
    assert "not unrolled" in found.runners_up[0]


def test_it_keeps_to_what_maxtext_can_run():
    plans, looped = solved(limits=Limits(maxtext=True))
    plans.bound = looped
    found = unrolled(plans, looped).cell
    settings = plan_settings(found.plan, found)
    assert (settings["remat_policy"], settings["scan_layers"]) == ("none", False)


@pytest.mark.parametrize(
    "case",
    [
        {"plan": Plan(offload="mlp_in")},
        {"plan": Plan.named("binomial")},
        {"plan": Plan(), "policy": "full"},
        {"model": TINY_LLAMA | {"layers": 49}},
        {"model": TINY_LLAMA | {"experts": 2, "experts_per_token": 1}},
    ],
)
def test_what_stays_in_a_loop(case):
    assert unrolled(*solved(**case)) is None


@pytest.mark.parametrize(
    ("fits", "most", "compiles", "is_taken"), [(1, 6, 2, True), (0, 6, 2, False), (1, 1, 1, False)]
)
def test_it_is_the_answer_only_once_it_is_compiled_and_fits(
    monkeypatch, fits, most, compiles, is_taken
):
    def peak_bytes(estimate):
        return estimate.peak_bytes if fits or not estimate.cell.plan.unroll else None

    monkeypatch.setattr(cheapest, "MAX_COMPILES", most)
    one = cell(SMALL, "auto", target="h100", sharding="auto")
    found, _ = planned(monkeypatch, one, peak_bytes)
    assert (bool(found.plan.unroll), found.compiles) == (is_taken, compiles)
    assert any("not unrolled" in line for line in found.runners_up) == is_taken
