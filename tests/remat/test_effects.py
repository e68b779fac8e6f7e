"""Prints and callbacks run as often as under plain JAX, or the plan is refused."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import rematlab
from rematlab import Plan
from tests.helpers import peak_of

WEIGHTS, X = 0.5 * jnp.stack([jnp.eye(8)] * 5), jnp.ones((256, 8))


def block(w, x, shared=None, ctx=None):
    hidden = jnp.tanh(x @ w)
    jax.debug.print("{:.4f}", hidden.mean())
    return jnp.sin(hidden)


def unrolled(weights, x, block=block):
    for w in weights:
        x = block(w, x)
    return x.sum()


def scanned(weights, x):
    return lax.scan(lambda x, w: (block(w, x), None), x, weights)[0].sum()


def under_its_own_checkpoint(weights, x):
    return unrolled(weights, x, jax.checkpoint(block))


def in_a_while_loop(weights, x):
    def looping(w, x):
        steps = lax.while_loop(lambda n: n < 2, lambda n: jax.debug.print("{}", n) or n + 1, 0)
        return jnp.sin(jnp.tanh(x @ w)) / steps

    return unrolled(weights, x, looping)


@pytest.fixture
def printed(capsys):
    def lines(loss):
        jax.block_until_ready(jax.jit(jax.grad(loss))(WEIGHTS, X))
        jax.effects_barrier()
        return sorted(capsys.readouterr().out.split())

    return lines


@pytest.mark.parametrize("plan", ["full", "sqrt"])
@pytest.mark.parametrize("loss", [unrolled, scanned, under_its_own_checkpoint, in_a_while_loop])
def test_a_function_prints_what_it_prints_without_a_plan(printed, loss, plan):
    expected = printed(loss)
    assert len(expected) >= 5 and printed(rematlab.checkpoint(loss, plan)) == expected


@pytest.mark.parametrize("plan", ["full", Plan(layers=[{"start": -2, "save": "dots"}])])
def test_a_stack_prints_what_a_python_loop_prints(printed, plan):
    assert printed(lambda w, x: rematlab.apply_stack(block, w, x, plan).sum()) == printed(unrolled)


@pytest.mark.parametrize("plan", ["sqrt", "binomial"])
def test_a_schedule_that_would_print_again_is_refused(printed, plan):
    with pytest.raises(rematlab.Unsupported, match="repeat its prints"):
        printed(lambda w, x: rematlab.apply_stack(block, w, x, plan).sum())


def test_the_search_takes_no_plan_that_repeats_a_rules_print(capsys):
    def forward(x):
        jax.debug.print("{}", x.sum())
        return x, None

    told = jax.custom_vjp(lambda x: x)
    told.defvjp(forward, lambda _, g: (g,))

    def loss(weights, x):
        return unrolled(weights, x, lambda w, x: jnp.sin(told(jnp.tanh(x @ w))))

    budget = peak_of(jax.jit(jax.grad(loss)).lower(WEIGHTS, X).compile()) // 2
    with pytest.raises(rematlab.NothingFits, match="in a custom derivative"):
        rematlab.jit(jax.grad(rematlab.checkpoint(loss)), budget=budget, split=False)(WEIGHTS, X)
