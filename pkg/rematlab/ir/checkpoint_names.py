"""Finds the names that `checkpoint_name` gave a value."""

from jax.extend.core import Jaxpr, Literal

from rematlab.ir.jaxprs import Atom, bodies
from rematlab.ir.primitives import traits_of


def names_on(var: Atom, jaxpr: Jaxpr) -> set[str]:
    """The checkpoint names that are on a value, in loops and calls too."""
    maker = next((one for one in jaxpr.eqns if var in one.outvars), None)
    if maker is None or isinstance(var, Literal):
        return set()
    place = maker.outvars.index(var)
    if maker.primitive.name == "name":
        return {maker.params["name"]} | names_on(maker.invars[0], jaxpr)
    if traits_of(maker).is_wrapper:
        return names_on(maker.invars[place], jaxpr)
    found = set()
    for body in (one.jaxpr for one in bodies(maker) if place < len(one.jaxpr.outvars)):
        inner = body.outvars[place]
        found |= names_on(inner, body)
        # A call may hand its operand back, for its own backward pass.
        if len(body.invars) == len(maker.invars):
            for own, operand in zip(body.invars, maker.invars, strict=True):
                found |= names_on(operand, jaxpr) if own is inner else set()
    return found
