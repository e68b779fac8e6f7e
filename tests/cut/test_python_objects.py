"""What is no array crosses `checkpoint` and `jit` as it crosses plain JAX, or is refused."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import rematlab
from tests.cut.test_checkpoint import arguments, chain
from tests.differential.judge import assert_same_leaves
from tests.helpers import peak_of

W, X = 0.5 * jnp.eye(4), jnp.ones((2, 4))
NOTED = {}


def value(w):
    return jnp.tanh(jnp.tanh(X @ w) @ w).sum()


@dataclasses.dataclass(frozen=True)
class Output:
    loss: object


@dataclasses.dataclass(slots=True)
class Slotted:
    loss: object


def in_a_dataclass(wrap, w):
    return wrap(lambda w: Output([(1, Output(value(w)))]))(w).loss[0][1].loss


def in_a_dict_argument(wrap, w):
    metrics = {"inner": {}}
    wrap(lambda w, out: out["inner"].update(loss=value(w)))(w, out=metrics)
    return metrics["inner"]["loss"]


def in_an_attribute(wrap, w):
    holder = Output([])
    wrap(lambda w, holder: holder.loss.append(value(w)))(w, holder)
    return holder.loss[0]


def in_a_closure(wrap, w):
    found = []
    wrap(lambda w: found.append(value(w)))(w)
    return found[0]


def in_a_global(wrap, w):
    wrap(lambda w: NOTED.update(loss=value(w)))(w)
    return NOTED.pop("loss")


def beside_an_nnx_object(wrap, w):
    metrics, model = {"loss": 0.0}, nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    wrap(lambda model, w, out: out.update(loss=value(model(w))))(model, w, metrics)
    return metrics["loss"]


@pytest.mark.parametrize(
    "loss",
    [in_a_dataclass, in_a_dict_argument, in_an_attribute, in_a_closure, in_a_global,
     beside_an_nnx_object],
)  # fmt: skip
def test_an_array_that_leaves_in_a_python_object_keeps_its_gradient(loss):
    ours, plain = (
        jax.jit(jax.grad(functools.partial(loss, wrap)))(W)
        for wrap in (rematlab.checkpoint, lambda f: f)
    )
    assert plain.any()
    assert_same_leaves(ours, plain)


@pytest.mark.parametrize("hide", [Slotted, lambda x: lambda: x, lambda x: functools.partial(jnp.add, x)])
def test_a_result_that_hides_an_array_is_refused(hide):
    with pytest.raises(rematlab.Unsupported, match="hides an array"):
        rematlab.checkpoint(lambda w: hide(value(w)))(W)


def test_a_change_to_a_dict_around_an_nnx_object_is_refused():
    both = {"model": nnx.Linear(4, 4, rngs=nnx.Rngs(0))}
    with pytest.raises(rematlab.Unsupported, match="argument of its own"):
        rematlab.checkpoint(lambda both: both.update(y=both["model"](X)))(both)


def test_a_rule_that_closes_over_an_array_runs_as_it_is_and_is_refused_for_recomputing():
    def loss(params, x):
        mask = x > 0
        masked = jax.custom_vjp(lambda h: h)
        masked.defvjp(lambda h: (h, None), lambda _, g: (g * mask,))
        return chain(params, masked(x @ params[0]["up"] @ params[0]["down"]))

    args, step = arguments(2), jax.grad(rematlab.checkpoint(loss))
    plain = jax.jit(jax.grad(loss)).lower(*args).compile()
    assert_same_leaves(rematlab.jit(step)(*args), plain(*args))
    with pytest.raises(rematlab.Unsupported, match="custom derivative that closes over"):
        rematlab.jit(step, budget=peak_of(plain) - 1)(*args)


class Scale:
    factor = 2.0

    def __call__(self, x):
        return self.factor * x


@pytest.mark.parametrize(
    "changeable", [Scale(), Scale().__call__, functools.partial(Scale.__call__, Scale())]
)
def test_a_callable_that_could_change_unseen_is_refused_as_jax_refuses_it(changeable):
    for jit in (jax.jit, rematlab.jit):
        with pytest.raises(TypeError):
            jit(lambda f, x: f(x))(changeable, X)


def test_a_function_or_a_value_is_static_and_a_changed_value_is_traced_anew():
    @dataclasses.dataclass(unsafe_hash=True)
    class Settings:
        factor: float

    step, settings = rematlab.jit(lambda f, settings, x: settings.factor * f(x)), Settings(2)
    assert step(jax.nn.relu, settings, 1.0) == 2
    settings.factor = 3
    assert step(jax.nn.relu, settings, 1.0) == 3
    assert step(functools.partial(jnp.multiply, 2), settings, 1.0) == 6


def test_a_step_that_returns_its_arrays_in_a_plain_object_is_refused_as_jax_refuses_it():
    for jit in (jax.jit, rematlab.jit):
        with pytest.raises(TypeError):
            jit(lambda x: Output(2 * x))(X)
