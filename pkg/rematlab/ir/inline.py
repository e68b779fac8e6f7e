"""Opens the calls of a jaxpr, so that it can be cut inside them."""

from collections.abc import Callable, Sequence

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var
from jax.extend.source_info_util import NameStack, new_name_stack

from rematlab.ir.interpret import interpret
from rematlab.ir.jaxprs import Atom, bodies, equations, with_parts
from rematlab.ir.primitives import traits_of
from rematlab.workload import Tree


def is_heavy(equation: JaxprEqn) -> bool:
    """Whether it is or holds a matmul, a convolution, a loop or an opaque kernel."""
    inner = (one for body in bodies(equation) for one in equations(body.jaxpr))
    return traits_of(equation).is_heavy or any(traits_of(one).is_heavy for one in inner)


def has_shardings(call: JaxprEqn) -> bool:
    """Whether a call says how its operands or results are sharded."""
    shardings = (call.params.get(key, ()) for key in ("in_shardings", "out_shardings"))
    return any(isinstance(one, jax.sharding.Sharding) for each in shardings for one in each)


def _is_plain_heavy_call(equation: JaxprEqn) -> bool:
    """Whether its body is heavy, and means the same when it is written out in its place."""
    return traits_of(equation).is_inlinable and not has_shardings(equation) and is_heavy(equation)


def inlined(
    closed: ClosedJaxpr, opens: Callable[[JaxprEqn], bool] = _is_plain_heavy_call
) -> tuple[Jaxpr, list[Tree]]:
    """The jaxpr with some calls written out, and its constants, which are its first inputs.

    Args:
        opens: Chooses the calls. Stored plans count the equations that the default leaves.
    """
    written: list[JaxprEqn] = []
    constants: dict[Var, Tree] = {}

    def write(body: ClosedJaxpr, operands: Sequence[Atom], scope: NameStack) -> list[Atom]:
        def rule(equation: JaxprEqn, inputs: list[Atom]) -> Sequence[Atom]:
            own_scope = scope + equation.source_info.name_stack
            if opens(equation):
                return write(bodies(equation)[0], inputs, own_scope)
            results = [Var(var.aval) for var in equation.outvars]
            source = equation.source_info.replace(name_stack=own_scope)
            written.append(equation.replace(invars=inputs, outvars=results, source_info=source))
            return results

        own = [Var(var.aval) for var in body.jaxpr.constvars]
        constants.update(zip(own, body.consts, strict=True))
        return interpret(body.jaxpr, [*own, *operands], rule, lambda literal: literal)

    inputs = [Var(var.aval) for var in closed.jaxpr.invars]
    outputs = write(closed, inputs, new_name_stack())
    return with_parts(closed.jaxpr, [*constants, *inputs], written, outputs), [*constants.values()]
