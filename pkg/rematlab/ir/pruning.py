"""Drops from a jaxpr the equations that its outputs do not need."""

import itertools
from collections.abc import Sequence

from jax.extend.core import ClosedJaxpr, Jaxpr, Var

from rematlab.ir.jaxprs import Atom
from rematlab.upstream.jaxprs import needed_equations, used_inputs, without_high_level


def without_dead_code(closed: ClosedJaxpr) -> ClosedJaxpr:
    """The jaxpr as the compiler gets it, without dead code or high-level primitives."""
    closed = without_high_level(closed)
    return ClosedJaxpr(needed_equations(closed.jaxpr), closed.consts)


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


def live(closed_jaxpr: ClosedJaxpr) -> Jaxpr:
    """The jaxpr without the equations that no output needs."""
    return without_dead_code(closed_jaxpr).jaxpr
