import collections
import itertools

import jax
import numpy as np
import pytest

from rematlab.analysis.compiler import compile_traced
from rematlab.cells.workload_step import WorkloadStep
from rematlab.measure import timing
from rematlab.turns import CompiledTrainStep, in_turns, sharing_inputs, turns
from tests.helpers import cell, distance


def noisy_turns(seconds, noise):
    rng = np.random.default_rng(0)
    return (list(seconds * rng.lognormal(0, noise, len(seconds))) for _ in itertools.count())


def test_each_runs_once_a_turn_and_in_every_order():
    ran = []
    runs = [lambda name=name: ran.append(name) for name in "abc"]
    list(itertools.islice(turns(runs), 120))
    orders = collections.Counter(zip(ran[::3], ran[1::3], ran[2::3], strict=True))
    assert set(orders) == set(itertools.permutations("abc"))


def test_a_round_stops_early_once_the_order_is_settled():
    assert timing.until_settled(noisy_turns(np.array([0.01, 0.015]), 0.03)).sum() < 1.3


@pytest.mark.parametrize(("noise", "bound_s"), [(0.12, 8), (0.6, 16)])
def test_a_tie_goes_on_until_the_stated_bound_and_no_longer(noise, bound_s):
    taken = timing.until_settled(noisy_turns(np.array([0.05, 0.05]), noise))
    assert taken.sum() == pytest.approx(bound_s, abs=0.3)


def test_slow_steps_take_three_turns():
    assert len(timing.until_settled(noisy_turns(np.array([30.0, 30.0]), 0.3))) == 3


@pytest.mark.parametrize("optimizer", ["adamw", "adafactor"])
def test_plans_train_one_state_between_them_and_no_second_one_is_held(optimizer):
    model = {"name": "mlp", "width": 24, "layers": 5}
    names = ("none", "streamed", "fused_update")
    steps = [WorkloadStep(cell(model, name, optimizer=optimizer)) for name in names]
    compiled = [compile_traced(one.traced, run_once=True).runnable() for one in steps]
    state, batch = steps[0].inputs()
    for _ in range(2 * len(compiled)):
        state, _ = compiled[0](state, batch)
    expected = jax.device_get(state.params)

    def weights_held():
        return sum(x.shape == (5, 24, 24) and not x.is_deleted() for x in jax.live_arrays())

    before = weights_held()
    shared = sharing_inputs([CompiledTrainStep(one, steps[0].inputs) for one in compiled])
    one_state = weights_held() - before
    in_turns(shared.runs, 2, before_each=shared.prepare)
    assert 0 < weights_held() - before <= one_state
    assert distance(shared._results[0].params, expected) < 1e-4
