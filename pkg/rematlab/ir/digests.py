"""Hashes that tell whether two jaxprs compute the same."""

import hashlib
import re
from collections.abc import Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from rematlab.ir.interpret import interpret
from rematlab.ir.jaxprs import bodies, equations
from rematlab.ir.primitives import Kind, kind_of


def _hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def constant_digest(value: Any) -> str:
    """A hash of a literal's or a constant's dtype, shape and contents."""
    if isinstance(value, jax.core.Tracer):
        return _hash("traced", id(value))
    if jnp.issubdtype(getattr(value, "dtype", float), jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    return _hash(array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest())


def settings_digest(equation: JaxprEqn) -> str:
    """A hash of an equation's parameters, with the jaxprs among them."""

    def describe(value: object) -> object:
        if type(value) is tuple:
            return tuple(map(describe, value))
        if isinstance(value, ClosedJaxpr | Jaxpr) or callable(value):
            return None
        return re.sub(r"0x[0-9a-f]+", "", repr(value))

    inner = [digests(body, range(len(body.jaxpr.invars))) for body in bodies(equation)]
    return _hash({key: describe(value) for key, value in equation.params.items()}, inner)


def digests(closed: ClosedJaxpr, labels: Sequence[object]) -> list[object]:
    """For each output, a hash of the formula that gives it from inputs with these labels.

    Equal hashes mean equal values. An input that is passed on unchanged keeps its label. An
    elementwise formula has the same hash at any shape.
    """

    def of_literal(atom: object) -> object:
        return constant_digest(cast(Literal, atom).val)

    inputs = [*map(constant_digest, closed.consts), *labels]
    return interpret(closed.jaxpr, inputs, _equation_digests, of_literal)


def _equation_digests(equation: JaxprEqn, inputs: list[object]) -> list[object]:
    name, kind = equation.primitive.name, kind_of(equation)
    shapes = [getattr(var.aval, "shape", ()) for var in equation.invars]
    if kind is Kind.CALL:
        return digests(bodies(equation)[0], inputs)
    if name == "cond":
        branches = (digests(branch, inputs[1:]) for branch in bodies(equation))
        return [_hash(name, inputs[0], each) for each in zip(*branches, strict=True)]
    if name == "broadcast_in_dim" and not shapes[0]:
        return inputs
    at_any_shape = kind in (Kind.ELEMENTWISE, Kind.IDENTITY)
    formula = _hash(name, settings_digest(equation), inputs, at_any_shape or shapes)
    return [f"{formula} {place}" for place in range(len(equation.outvars))]


def digest_of(jaxpr: Jaxpr, *more: object) -> str:
    """A hash of a jaxpr's operations on arrays. Scalars are left out: callers may fold them."""
    operations = [
        (equation.primitive.name, equation.params.get("length"), aval.shape, str(aval.dtype))
        for equation in equations(jaxpr)
        for aval in (var.aval for var in (*equation.invars, *equation.outvars))
        if isinstance(aval, jax.core.ShapedArray) and aval.shape
    ]
    return hashlib.sha256(repr((operations, more)).encode()).hexdigest()[:16]
