"""Reads jaxprs: the equations and bodies in them, their sizes, and what an output needs."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from rematlab.ir.primitives import Kind, kind_of, traits_of
from rematlab.upstream.jaxprs import needed_equations, stored_type, used_inputs, without_high_level
from rematlab.upstream.jaxprs import scan_counts as scan_counts

Atom = Var | Literal
"""An operand or result of an equation."""


def type_of(atom: Atom) -> ShapedArray:
    """The shape and dtype of an atom that is known to be an array."""
    return cast(ShapedArray, atom.aval)


@functools.cache
def element_bytes(dtype: Any) -> float:
    """What one element takes on a device, for any dtype. XLA packs those of under a byte."""
    if jax.dtypes.issubdtype(dtype, jax.dtypes.extended):
        stored = stored_type(dtype)
        return stored.size * element_bytes(stored.dtype)
    if dtype in (jax.dtypes.float0, np.bool_):
        return np.dtype(dtype).itemsize
    return jax.dtypes.itemsize_bits(dtype) / 8


def array_bytes(array: jax.Array | jax.ShapeDtypeStruct | ShapedArray) -> int:
    """The size of an array of this shape and dtype."""
    return math.ceil(math.prod(array.shape) * element_bytes(array.dtype))


def size_bytes(atom: Atom) -> int:
    """The size of an atom, which is 0 if it is no array."""
    return array_bytes(atom.aval) if isinstance(atom.aval, ShapedArray) else 0


def without_dead_code(closed: ClosedJaxpr) -> ClosedJaxpr:
    """The jaxpr as the compiler gets it, without dead code or high-level primitives."""
    closed = without_high_level(closed)
    return ClosedJaxpr(needed_equations(closed.jaxpr), closed.consts)


def _constants(closed: ClosedJaxpr) -> Iterator[tuple[Atom, Any]]:
    """The constants that are read, at any depth, each with its value."""
    jaxpr = closed.jaxpr
    values = dict(zip(jaxpr.constvars, closed.consts, strict=False))
    for atom in itertools.chain(jaxpr.outvars, *(one.invars for one in jaxpr.eqns)):
        if isinstance(atom, Literal):
            yield atom, atom.val
        elif atom in values:
            yield atom, values[atom]
    for equation in jaxpr.eqns:
        for body in bodies(equation):
            yield from _constants(body)


def closed_over_bytes(closed: ClosedJaxpr) -> int:
    """The size of the arrays that a function closes over and needs, each counted once.

    The tiny ones that JAX writes into the program's code do not count.
    """

    def identity(value: Any) -> object:
        # Each trace wraps a NumPy array anew.
        return id(value) if isinstance(value, jax.Array) else np.asarray(value).ctypes.data

    tiny_bytes = jax.config.values["jax_embedded_constants_max_bytes"]
    sizes = ((size_bytes(atom), value) for atom, value in _constants(without_dead_code(closed)))
    distinct = {(size, identity(value)) for size, value in sizes if size > tiny_bytes}
    return sum(size for size, _ in distinct)


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Every equation, at any depth."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def dtypes_in(jaxpr: Jaxpr) -> set[str]:
    """The dtypes of all that a jaxpr computes, by name. What it only moves is not rounded."""
    computing = (one for one in equations(jaxpr) if not (traits_of(one).only_moves or bodies(one)))
    made = (var.aval for equation in computing for var in equation.outvars)
    return {str(aval.dtype) for aval in made if hasattr(aval, "dtype")}


def bodies(equation: JaxprEqn) -> list[ClosedJaxpr]:
    """The jaxprs that an equation runs, each with its constants."""
    values = (v if type(v) is tuple else (v,) for v in equation.params.values())
    return [
        value if isinstance(value, ClosedJaxpr) else ClosedJaxpr(value, ())
        for value in itertools.chain.from_iterable(values)
        if isinstance(value, ClosedJaxpr | Jaxpr)
    ]


def called_body(equation: JaxprEqn) -> Jaxpr | None:
    """The one jaxpr that leads from its operands to its results, as in a `jit` or `shard_map`."""
    if kind_of(equation) not in (Kind.CALL, Kind.OTHER):
        return None
    inner = bodies(equation)
    ends = [(len(one.jaxpr.invars), len(one.jaxpr.outvars)) for one in inner]
    return inner[0].jaxpr if ends == [(len(equation.invars), len(equation.outvars))] else None


def with_parts(
    like: Jaxpr, invars: Sequence[Var], own: Sequence[JaxprEqn], outvars: Sequence[Atom]
) -> Jaxpr:
    """A jaxpr of these equations, without constants, to be read or evaluated."""
    return Jaxpr([], invars, outvars, own, debug_info=like.debug_info.with_unknown_names())


def source_line(equation: JaxprEqn) -> str:
    """The file, line and column that made an equation."""
    return source_info_util.summarize(equation.source_info).rpartition("/")[2].split(" (")[0]


def _with_ends(jaxpr: Jaxpr, invars: Sequence[Var], outvars: Sequence[Atom]) -> Jaxpr:
    names = jaxpr.debug_info.with_unknown_names()
    return jaxpr.replace(invars=list(invars), outvars=list(outvars), debug_info=names)


def _only_for(jaxpr: Jaxpr, outvars: Sequence[Atom]) -> Jaxpr:
    """The equations that these variables need. JAX's own pruning would keep every print too."""
    needed, kept = {var for var in outvars if isinstance(var, Var)}, []
    for equation in reversed(jaxpr.eqns):
        if needed.intersection(equation.outvars):
            needed.update(var for var in equation.invars if isinstance(var, Var))
            kept.append(equation)
    return _with_ends(jaxpr.replace(eqns=kept[::-1]), jaxpr.invars, outvars)


def needed_inputs(closed: ClosedJaxpr, *outvars: Atom) -> set[Var]:
    """The inputs that some variables follow from."""
    used = used_inputs(_only_for(closed.jaxpr, outvars))
    return set(itertools.compress(closed.jaxpr.invars, used))


def pruned(closed: ClosedJaxpr, invars: Sequence[Var], outvars: Sequence[Atom]) -> ClosedJaxpr:
    """The part of a jaxpr that gives `outvars`, which must follow from `invars` alone."""
    jaxpr = needed_equations(_only_for(closed.jaxpr, outvars))
    return ClosedJaxpr(_with_ends(jaxpr, invars, jaxpr.outvars), closed.consts)


def variables(atoms: Iterable[Atom]) -> list[Var]:
    """The atoms that are not literals, each once."""
    return list(dict.fromkeys(atom for atom in atoms if isinstance(atom, Var)))


def is_float(atom: Atom) -> bool:
    """Whether an atom is real or complex, and so can have a gradient."""
    dtype = getattr(atom.aval, "dtype", None)
    return dtype is not None and jnp.issubdtype(dtype, jnp.inexact)


def narrowest_dtype(jaxpr: Jaxpr) -> str:
    """The 16-bit dtype in which a jaxpr computes anything, or else float32."""
    dtypes = dtypes_in(jaxpr)
    return next((name for name in ("bfloat16", "float16") if name in dtypes), "float32")
