"""One model as a Workload and as a step of the user's own: the grid treats both alike."""

import math

import jax
import jax.numpy as jnp
import pytest

import rematlab
from rematlab.analysis import rates
from rematlab.analysis.roofline import Rates
from rematlab.cells.analysis import analyse
from rematlab.cells.steps import step_of
from rematlab.cells.user_step import call_of
from rematlab.ir.scopes import partly_useful
from rematlab.spec.plan import Plan
from tests.helpers import cell

LAYERS, BATCH, WIDTH = 3, 4, 8
# Of one pass through the layers. The backward pass makes two such, and `full` one more.
PASS_FLOPS = LAYERS * 2 * BATCH * WIDTH**2
CELL = cell("dummy", "none", batch_size=BATCH, optimizer="sgd")


def layer(w, x):
    return jnp.sin(x @ w)


def weights(key):
    return jax.random.normal(key, (LAYERS, WIDTH, WIDTH))


def batch(key, size):
    return jax.random.normal(key, (size, WIDTH))


def as_workload(layer):
    return rematlab.Workload(
        init=lambda key: {"outer": jnp.ones(()), "stacks": (weights(key),)},
        embed=lambda outer, x, ctx: (outer * x, None),
        stacks=(rematlab.Stack(lambda w, x, shared, ctx: layer(w, x), LAYERS),),
        head=lambda outer, x, batch, ctx: (x.sum(), len(x)),
        sample_batch=batch,
    )


def as_user_step(layer):
    @rematlab.checkpoint
    def loss(ws, x):
        return jax.lax.scan(lambda x, w: (layer(w, x), None), x, ws)[0].sum()

    def make_args(key, size):
        return weights(key), batch(key, size)

    return call_of(CELL, rematlab.from_step(jax.grad(loss, (0, 1)), make_args))


@pytest.fixture(params=[as_workload, as_user_step])
def step_with(request, monkeypatch):
    only_matmuls = Rates({2: 1e9, 4: 1e9}, math.inf, math.inf, launch_s=0)
    monkeypatch.setattr(rates, "local_rates", lambda dtype: only_matmuls)
    return lambda layer: step_of(CELL, request.param(layer))


def test_a_step_is_estimated_at_the_rates_of_the_local_device(step_with):
    step = step_with(layer).under(Plan.named("full"))
    assert step.cell.plan.name == "full"
    assert step.estimated_s(step.compiled) == pytest.approx(4 * PASS_FLOPS / 1e9)


def test_a_step_with_a_loop_of_unknown_length_has_no_estimate(step_with):
    def looping(w, x):
        fixed = jax.lax.stop_gradient(w)
        return layer(w, x) + jax.lax.while_loop(lambda m: m[0, 0] > 1, lambda m: m @ m, fixed)[0]

    step = step_with(looping)
    assert step.estimated_s(step.compiled) is None


def test_padding_is_not_among_the_useful_flops(step_with):
    def half_padding(w, x):
        with partly_useful(1, 2):
            return layer(w, x)

    row = analyse(step_with(half_padding)).row
    assert (row["model_flops"], row["useful_flops"]) == (3 * PASS_FLOPS, 1.5 * PASS_FLOPS)
