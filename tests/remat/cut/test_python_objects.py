"""What is no array crosses `checkpoint` and `jit` as it crosses plain JAX, or is refused."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import pytest
from flax import linen, nnx, struct

import rematlab
from tests.differential.judge import assert_same_leaves
from tests.helpers import peak_of
from tests.remat.cut.test_checkpoint import arguments, chain

W, X = 0.5 * jnp.eye(4), jnp.ones((2, 4))


def value(w):
    return jnp.tanh(jnp.tanh(X @ w) @ w).sum()


@dataclasses.dataclass(frozen=True)
class Output:
    loss: object


@dataclasses.dataclass(slots=True)
class Slotted:
    loss: object


class Unlisted(struct.PyTreeNode):
    loss: object = struct.field(pytree_node=False)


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


def in_a_returned_argument(wrap, w):
    metrics = {}
    returned = wrap(lambda w, out: out.update(loss=value(w)) or out)(w, metrics)
    returned["loss"] += (w**2).sum()
    return metrics["loss"]


def in_a_static_field(wrap, w):
    return wrap(lambda w: Unlisted(value(w)))(w).loss


def in_a_partial(wrap, w):
    return wrap(lambda w: jax.tree_util.Partial(jnp.add, value(w)))(w)(1)


def in_a_returned_nnx_argument(wrap, w):
    model = nnx.Sequential(nnx.Linear(4, 4, rngs=nnx.Rngs(0)))
    loss, layer = wrap(lambda model, w: (value(model(w)), model.layers[0]))(model, w)
    assert layer is model.layers[0]
    return loss


def beside_an_nnx_object(wrap, w):
    metrics, model = {"loss": 0.0}, nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    wrap(lambda model, w, out: out.update(loss=value(model(w))))(model, w, metrics)
    return metrics["loss"]


@pytest.mark.parametrize(
    "loss",
    [in_a_dataclass, in_a_dict_argument, in_an_attribute, in_a_returned_argument,
     in_a_static_field, in_a_partial, in_a_returned_nnx_argument, beside_an_nnx_object],
)  # fmt: skip
def test_an_array_that_leaves_in_a_python_object_keeps_its_gradient(loss):
    ours, plain = (
        jax.jit(jax.grad(functools.partial(loss, wrap)))(W)
        for wrap in (rematlab.checkpoint, lambda f: f)
    )
    assert plain.any()
    assert_same_leaves(ours, plain)


def in_a_closed_over_list(w):
    found = []
    rematlab.checkpoint(lambda w: found.append(value(w)))(w)
    return found[0]


@pytest.mark.parametrize(
    "loss",
    [
        in_a_closed_over_list,
        lambda w: rematlab.checkpoint(lambda w: Slotted(value(w)))(w).loss,
        lambda w: rematlab.checkpoint(lambda w: (lambda x: lambda: x)(value(w)))(w)(),
    ],
)
@pytest.mark.parametrize("differentiate", [jax.grad, jax.jacrev])
def test_an_array_that_leaks_in_another_way_is_refused_and_gives_no_zeros(loss, differentiate):
    with pytest.raises(rematlab.Unsupported, match="an array leaks"):
        jax.jit(differentiate(loss))(W)


def test_a_leak_that_nothing_reads_does_no_harm():
    noted = []

    def loss(w):
        noted.append(y := X @ w)
        ones = jax.custom_vjp(lambda h: h)
        ones.defvjp(lambda h: (h, None), lambda _, g: (jnp.ones(y.shape, y.dtype),))
        return jnp.tanh(ones(y) @ w).sum()

    assert_same_leaves(jax.jit(jax.grad(rematlab.checkpoint(loss)))(W), jax.grad(loss)(W))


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
        rematlab.jit(step, budget=peak_of(plain) - 1, split=False)(*args)


class Scale:
    factor = 2.0

    def __call__(self, x):
        return self.factor * x


@pytest.mark.parametrize(
    "changeable",
    [
        Scale(),
        Scale().__call__,
        functools.partial(Scale.__call__, Scale()),
        functools.update_wrapper(Scale(), value),
        Output(Scale()),
    ],
)
def test_a_callable_that_could_change_unseen_is_refused_as_jax_refuses_it(changeable):
    for jit in (jax.jit, rematlab.jit):
        with pytest.raises(TypeError):
            jit(lambda f, x: x)(changeable, X)


def test_a_function_or_a_value_is_static_and_a_changed_value_is_traced_anew():
    @dataclasses.dataclass(unsafe_hash=True)
    class Settings:
        factor: float

    step, settings = rematlab.jit(lambda f, settings, x: settings.factor * f(x)), Settings(2)
    assert step(jax.nn.relu, settings, 1.0) == 2
    settings.factor = 3
    assert step(jax.nn.relu, settings, 1.0) == 3
    assert step(functools.partial(jnp.multiply, 2), settings, 1.0) == 6


def test_a_method_is_static_and_follows_its_object():
    @dataclasses.dataclass
    class Factors:
        each: list

        def apply(self, x, *, more):
            return x * self.each[0] * more[0]

    step, factors = rematlab.jit(lambda f, *args: f(*args)), Factors([2])
    method = functools.partial(factors.apply, more=[jnp.float32(5)])
    assert step(method, 1.0) == 10
    factors.each[0] = 3
    assert step(method, 1.0) == 15
    model = linen.Sequential([linen.Dense(2), jnp.tanh])
    params = model.init(jax.random.key(0), X)
    assert_same_leaves(step(model.apply, params, X), model.apply(params, X))


def test_a_step_that_returns_its_arrays_in_a_plain_object_is_refused_as_jax_refuses_it():
    for jit in (jax.jit, rematlab.jit):
        with pytest.raises(TypeError):
            jit(lambda x: Output(2 * x))(X)
