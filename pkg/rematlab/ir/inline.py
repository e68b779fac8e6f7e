"""Opens the `jit` calls of a jaxpr, so that it can be cut inside them."""

from collections.abc import Sequence

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jax.extend.source_info_util import NameStack, new_name_stack

from rematlab.ir.jaxprs import Atom, bodies, equations, with_parts
from rematlab.ir.primitives import PLAIN_CALLS
from rematlab.workload import Tree

# What costs much more to compute again than to read from memory.
_HEAVY = ("dot_", "conv_general", "ragged_dot", "pallas_call", "ffi_call", "scan", "while", "fft")


def is_heavy(equation: JaxprEqn) -> bool:
    """Whether it is or holds a matmul, a convolution, a loop or an opaque kernel."""
    inner = (one for body in bodies(equation) for one in equations(body.jaxpr))
    return equation.primitive.name.startswith(_HEAVY) or any(
        one.primitive.name.startswith(_HEAVY) for one in inner
    )


def _is_plain_call(equation: JaxprEqn) -> bool:
    """Whether its body means the same when it is written out in its place."""
    if equation.primitive.name not in PLAIN_CALLS:
        return False
    shardings = (equation.params.get(key, ()) for key in ("in_shardings", "out_shardings"))
    return not any(isinstance(one, jax.sharding.Sharding) for each in shardings for one in each)


class _Inliner:
    def __init__(self) -> None:
        self.equations: list[JaxprEqn] = []
        self.constants: dict[Var, Tree] = {}

    def add(self, closed: ClosedJaxpr, operands: Sequence[Atom], scope: NameStack) -> list[Atom]:
        """Append a jaxpr's equations with new variables, and return its results."""
        jaxpr = closed.jaxpr
        known: dict[Var, Atom] = dict(zip(jaxpr.invars, operands, strict=True))
        for var, value in zip(jaxpr.constvars, closed.consts, strict=True):
            known[var] = new = Var(var.aval)
            self.constants[new] = value

        def read(atom: Atom) -> Atom:
            return atom if isinstance(atom, Literal) else known[atom]

        for equation in jaxpr.eqns:
            inputs = list(map(read, equation.invars))
            source = equation.source_info.replace(
                name_stack=scope + equation.source_info.name_stack
            )
            results: Sequence[Atom]
            if _is_plain_call(equation) and is_heavy(equation):
                results = self.add(bodies(equation)[0], inputs, source.name_stack)
            else:
                results = made = [Var(var.aval) for var in equation.outvars]
                self.equations.append(
                    equation.replace(invars=inputs, outvars=made, source_info=source)
                )
            known.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))


def inlined(closed: ClosedJaxpr) -> tuple[Jaxpr, list[Tree]]:
    """The jaxpr without calls around heavy work, and its constants, which are its first inputs."""
    inliner, inputs = _Inliner(), [Var(var.aval) for var in closed.jaxpr.invars]
    outputs = inliner.add(closed, inputs, new_name_stack())
    jaxpr = with_parts(closed.jaxpr, [*inliner.constants, *inputs], inliner.equations, outputs)
    return jaxpr, list(inliner.constants.values())
