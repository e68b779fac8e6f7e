"""Runs a function under splits beside plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np

from rematlab.ir.flops import matmul_flops
from rematlab.ir.jaxprs import equations
from rematlab.ir.pruning import live
from rematlab.spec.plan import Split
from rematlab.split.program import Program


def normal(*shape, seed=0, dtype=jnp.float32):
    return jnp.asarray(np.random.default_rng([seed, *shape]).normal(size=shape), dtype)


def split(operation, shape, axis, pieces, least_size=1):
    return Split(operation=operation, shape=shape, axis=axis, pieces=pieces, least_size=least_size)


def in_pieces(function, args, *splits):
    """The function under splits, as a function of its arguments' leaves."""
    leaves = jax.tree.leaves(args)
    shardings = [getattr(x, "sharding", None) for x in leaves]
    named = [one if isinstance(one, jax.NamedSharding) else None for one in shardings]
    program = Program.of(jax.make_jaxpr(function)(*args), named if any(named) else None)
    for one in splits:
        program = program.with_split(one)
        assert program, f"{one} made no loop"
    return jax.jit(lambda *args: program.run(jax.tree.leaves(args)))


def assert_same(found, expected, tolerance=2e-5):
    for own, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert jax.typeof(own) == jax.typeof(other)
        if jnp.issubdtype(own.dtype, jnp.inexact):
            other = np.asarray(other)
            scale = np.abs(other[np.isfinite(other)]).max(initial=0)
            np.testing.assert_allclose(np.asarray(own), other, atol=tolerance * scale, rtol=0)
        else:
            np.testing.assert_array_equal(own, other)


def largest_size(jitted, args):
    """The elements of the largest tensor that a function makes."""
    made = (var for one in equations(live(jitted.trace(*args).jaxpr)) for var in one.outvars)
    return max(getattr(var.aval, "size", 0) for var in made)


def flops(jitted, args):
    return matmul_flops(live(jitted.trace(*args).jaxpr))


def checked(function, args, *splits):
    """The function under splits, after a comparison with `jax.jit`."""
    jitted = in_pieces(function, args, *splits)
    assert_same(jitted(*args), jax.jit(function)(*args))
    return jitted
