"""The last step of `sharding: auto`."""

from types import SimpleNamespace

import pytest

from rematlab import Plan
from rematlab.analysis.estimate.step import abstract_model, abstract_program
from rematlab.planner.layouts import proof
from rematlab.planner.layouts.option import Estimate, Option
from rematlab.planner.layouts.unrolling import unrolled
from rematlab.planner.limits import NO_LIMITS, Limits
from tests.helpers import TINY_LLAMA, cell
from tests.planner.cases import quiet

NAMES = Plan(save=["qkv", "context", "attn_out", "mlp_in"])
# So narrow that a loop's copies take much of the time.
NARROW = {"batch_size": 4, "seq_len": 128, "kernels": "fused_attention", "target": "h100"}


def solved(plan=NAMES, model=TINY_LLAMA, limits=NO_LIMITS, policy="auto", **settings):
    one = cell(model, policy, **NARROW | settings)
    option = Option(one, abstract_model(one), limits, 2**40, is_streamed=False)
    return option, Estimate.of(abstract_program(one.replace(plan=plan), option.workload))


@pytest.fixture(scope="module")
def winner():
    return solved()


def test_unrolled_layers_keep_what_a_loop_would_redo(winner):
    found = unrolled(*winner)
    assert found.cell.plan.describe() == "keep everything; unroll"
    assert found.step_s < 0.98 * winner[1].step_s


def test_it_keeps_to_what_maxtext_can_run():
    option, looped = solved(limits=Limits(maxtext=True))
    option.bound = looped
    assert unrolled(option, looped).cell.plan == NAMES.replace(unroll=True)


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


@pytest.mark.parametrize(("fits", "earlier", "is_taken"), [(1, 1, 1), (0, 1, 0), (1, 6, 0)])
def test_it_is_the_answer_only_once_it_is_compiled_and_fits(
    winner, monkeypatch, fits, earlier, is_taken
):
    monkeypatch.setattr(proof, "unrolled", lambda option, looped: looped)
    monkeypatch.setattr(proof, "_proof", lambda *_: SimpleNamespace(fits=fits))
    looped = proof._Proof(*winner, None, None, True)
    proofs = [looped] * earlier
    assert (proof._unrolled_if_better(looped, proofs, quiet) is not looped) == is_taken
    assert len(proofs) == min(earlier + 1, 6)
