"""Splits inside and through loops and branches of the rarer kinds."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.extend.core import Primitive

from rematlab.split.program import Program
from tests.split.checks import checked, largest_size, normal, split

B, D, H = 11, 4, 20
UP, DOWN = normal(D, H) / 2, normal(H, D) / 4


@pytest.mark.parametrize(("axis", "reads_the_row"), [(0, True), (0, False), (1, False)])
def test_under_vmap_each_example_leaves_a_while_loop_after_its_own_steps(axis, reads_the_row):
    def settled(row, steps):
        def step(carry):
            h, total, count = carry
            return jnp.sin(h), total + h.sum(), count + 1

        def goes_on(carry):
            return carry[2] < (steps + (carry[0][0] > 0) if reads_the_row else steps)

        h, total, _ = lax.while_loop(goes_on, step, (jnp.tanh(row @ UP), 0.0, 0))
        return h @ DOWN, total

    args = normal(B, D), jnp.arange(B) % 4
    jitted = checked(jax.vmap(settled), args, split("tanh", (B, H), axis, 3))
    assert largest_size(jitted, args) < B * H / 2


def test_a_branch_for_another_platform_is_not_lowered():
    elsewhere = Primitive("only_for_a_tpu")
    elsewhere.def_abstract_eval(lambda x: x)

    def function(x):
        return lax.platform_dependent(x, tpu=elsewhere.bind, default=lambda x: (x @ UP) @ DOWN)

    checked(function, (normal(B, D),), split("dot_general", (B, H), 0, 3))


def test_a_maximum_is_compared_with_the_stored_result_of_a_scan_that_runs_again():
    def loss(up, x):
        y, _ = lax.scan(lambda x, _: (jnp.tanh(x @ up) @ DOWN, None), x, length=2)
        return y.max(0).sum()

    # Whether two loops round alike is up to the compiler, so this looks at the graph.
    whole = Program.of(jax.make_jaxpr(jax.grad(loss))(UP, normal(B, D)))
    graph = whole.with_split(split("scan", (2, B, H), 1, 3)).graph
    body = [node.bodies[0] for node in graph.nodes if node.region][-1]
    (equal,) = [node for node in body.nodes if node.name == "eq"]
    assert [node.name for node in body.nodes].count("scan") == 2
    assert equal.operands[0] in body.inputs


def test_a_split_can_end_at_a_scan_that_holds_an_earlier_loop():
    def function(x, scale):
        def step(x, _):
            grown = jnp.sin(jnp.sort(scale))
            inner = jnp.exp(grown[:, None] * jnp.arange(H) / H).sum()
            return x * grown[:, None] + inner, None

        return lax.scan(step, jnp.tanh(x @ UP), length=2)[0].sum(0)

    splits = split("exp", (B, H), 0, 3), split("tanh", (B, H), 0, 2)
    checked(function, (normal(B, D), normal(B)), *splits)
