"""The one loop over a jaxpr's equations. An interpreter is a rule for one equation."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from rematlab.upstream.jaxprs import bind

Value = TypeVar("Value")
Rule = Callable[[JaxprEqn, list[Value]], Sequence[Value]]
"""From an equation and the values of its operands to the values of its results."""


def interpret(
    jaxpr: Jaxpr,
    inputs: Sequence[Value],
    rule: Rule[Value],
    constant: Callable[[Var | Literal], Value],
) -> list[Value]:
    """The values of a jaxpr's outputs. A value is whatever the rule works on.

    The rule enters the body of a call or a loop by calling this function again.

    Args:
        inputs: The values of the jaxpr's last variables, among its constants and then its inputs.
        constant: Gives the value of a literal, and once that of any other variable that is read.
    """
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars][::-1], inputs[::-1], strict=False))

    def read(atom: Var | Literal) -> Value:
        if isinstance(atom, Literal):
            return constant(atom)
        if atom not in known:
            known[atom] = constant(atom)
        return known[atom]

    for equation in jaxpr.eqns:
        results = rule(equation, list(map(read, equation.invars)))
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def evaluate(closed: ClosedJaxpr, inputs: Sequence[Any], rule: Rule[Any] = bind) -> list[Any]:
    """Run a jaxpr on arrays or tracers. A rule calls `bind` for the equations that it leaves be."""
    values = [*closed.consts, *inputs]
    return interpret(closed.jaxpr, values, rule, lambda atom: cast(Literal, atom).val)
