"""`rematlab.jit` keeps each library's way of calling a step when the plan has a split."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from jax import P

import rematlab
from tests.split.checks import assert_same, normal, split

B, D, H = 12, 4, 10
PLAN = rematlab.Plan.named("none").replace(splits=[split("tanh", (B, H), 0, 3)])


def test_static_and_keyword_arguments_donation_and_shardings():
    mesh, bias = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,)), normal(H)
    whole, by_rows = jax.NamedSharding(mesh, P()), jax.NamedSharding(mesh, P("data"))

    def step(up, power, x, unused=None, *, scale=1.0, shift=0.0):
        return (
            up - jax.grad(lambda up: (jnp.tanh(scale * x @ up + bias) ** power).sum())(up) + shift
        )

    for options, kwargs in [
        ({"in_shardings": (whole, by_rows, None), "out_shardings": whole}, {}),
        ({}, {"shift": 1.0, "scale": 0.5}),
    ]:
        options |= {"static_argnums": 1, "donate_argnums": 0}
        ups = [jax.device_put(normal(D, H), whole) for _ in range(2)]
        found = rematlab.jit(step, plan=PLAN, **options)(ups[0], 3, normal(B, D), bias, **kwargs)
        expected = jax.jit(step, **options)(ups[1], 3, normal(B, D), bias, **kwargs)
        assert_same(found, expected)
        assert found.sharding == expected.sharding and ups[0].is_deleted() == ups[1].is_deleted()


def test_nnx_objects_are_updated_in_every_call():
    def step(model, optimizer, x):
        loss, grads = nnx.value_and_grad(lambda model: (model(x) ** 2).mean())(model)
        optimizer.update(model, grads)
        return loss

    def trained(jitted):
        rngs = nnx.Rngs(0)
        layers = nnx.Linear(D, H, rngs=rngs), jnp.tanh, nnx.BatchNorm(H, rngs=rngs)
        model = nnx.Sequential(*layers, nnx.Dropout(0.5, rngs=rngs))
        optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
        losses = [jitted(model, optimizer, normal(B, D, seed=call)) for call in range(2)]
        return losses, nnx.state((model, optimizer), nnx.Not(nnx.RngKey))

    assert_same(trained(rematlab.jit(step, plan=PLAN)), trained(nnx.jit(step)))


def test_an_equinox_module_keeps_its_leaves_that_are_no_arrays():
    def step(model, x):
        grads = eqx.filter_grad(lambda model: (jax.vmap(model)(x) ** 2).mean())(model)
        return eqx.apply_updates(model, grads)

    model = eqx.nn.MLP(D, D, H, 1, jnp.tanh, key=jax.random.key(0))
    plan = PLAN.replace(splits=[split("tanh", (B, H), 0, 5)])
    found = rematlab.jit(step, plan=plan)(model, normal(B, D))
    expected = eqx.filter_jit(step)(model, normal(B, D))
    assert found.activation is expected.activation
    assert_same(eqx.filter(found, eqx.is_array), eqx.filter(expected, eqx.is_array))


@pytest.mark.parametrize("options", [{"plan": PLAN}, {"budget": "1GiB"}])
def test_the_first_call_runs_what_was_compiled_to_prove_the_plan(options, caplog):
    def proved_step(x):
        return jnp.tanh(x @ x.T[:, :H]).sum(0)

    with jax.log_compiles():
        rematlab.jit(proved_step, **options)(normal(B, D))
    assert caplog.text.count("Finished XLA compilation of jit(proved_step)") == 1
