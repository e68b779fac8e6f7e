"""What the cost model takes a backward pass to read and hold, against derivatives on paper."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from rematlab.ir.jaxprs import bodies
from rematlab.search.segments.backward import Backward

X = jnp.ones((4, 4))


@jax.custom_vjp
def keeps_its_row_sums(x):
    return x


keeps_its_row_sums.defvjp(lambda x: (x, x.sum(1)), lambda sums, g: (g * sums,))


@jax.custom_jvp
def straight_through(x):
    return jnp.round(x)


straight_through.defjvp(lambda xs, ts: (straight_through(*xs), *ts))


def backward_of(function, *args):
    """Only the first argument has a gradient."""
    jaxpr = jax.make_jaxpr(function)(*args).jaxpr
    return jaxpr, Backward(jaxpr, {jaxpr.invars[0]})


@pytest.mark.parametrize(
    ("function", "expected", "inner_bytes"),
    [
        (lambda x, y: x + y, set(), 0),
        (lambda x, y: x @ y, {"y"}, 0),
        (lambda x, y: x / y, {"y"}, 0),
        (lambda x, y: jnp.sin(x), {"x"}, 0),
        (lambda x, y: jnp.exp(x), {"result"}, 0),
        (lambda x, y: jnp.exp(y), set(), 0),
        (lambda x, y: jax.nn.relu(x), {"x"}, 0),
        (lambda x, y: straight_through(x), set(), 0),
        (lambda x, y: keeps_its_row_sums(x), set(), X[0].nbytes),
        (lambda x, y: lax.fori_loop(0, 5, lambda _, x: jnp.sin(x), x), set(), 5 * X.nbytes),
    ],
)
def test_an_equation_reads_what_its_derivative_needs(function, expected, inner_bytes):
    jaxpr, backward = backward_of(function, X, X)
    names = dict(zip([*jaxpr.invars, *jaxpr.outvars], ["x", "y", "result"], strict=True))
    (reads,) = backward.reads
    assert ({names[var] for var in reads.tensors}, reads.inner_bytes) == (expected, inner_bytes)


def test_nothing_is_read_after_a_gradient_is_stopped_inside_a_call():
    _, backward = backward_of(lambda x: jnp.sin(jax.jit(lax.stop_gradient)(x)), X)
    assert [reads.tensors for reads in backward.reads] == [[], []]


def test_a_sum_over_devices_reads_nothing():
    mesh = jax.sharding.Mesh(jax.devices()[:1], "d")
    summed = jax.shard_map(
        lambda x: lax.psum(jnp.sin(x), "d"), mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P()
    )
    body = bodies(jax.make_jaxpr(summed)(X).eqns[0])[0].jaxpr
    reads = Backward(body, set(body.invars)).reads
    assert [one.tensors for one in reads] == [list(body.invars), []]


def test_the_gradient_of_a_skip_connection_is_held_all_along_it():
    def skipping(x):
        skip = jnp.sin(x)
        return jnp.sin(jnp.sin(skip)) + skip

    _, backward = backward_of(skipping, X)
    assert list(backward.gradient_bytes[2:]) == [2 * X.nbytes] * 2
