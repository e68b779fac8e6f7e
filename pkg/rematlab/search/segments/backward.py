"""What the backward pass of a jaxpr reads and holds, from JAX's own derivative of each equation.

JAX linearizes each distinct equation once. Any run of equations can then be judged without a trace.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Var

from rematlab.ir.digests import digest_of
from rematlab.ir.inline import inlined, is_heavy
from rematlab.ir.jaxprs import bodies, is_float, variables
from rematlab.ir.primitives import Kind, kind_of, traits_of
from rematlab.ir.sizes import size_bytes
from rematlab.upstream.jaxprs import bind, needed_equations, scan_counts

# Their results can be made from their operands for free.
_VIEWS = (Kind.IDENTITY, Kind.VIEW, Kind.COPY)


class Reads(NamedTuple):
    """What an equation's derivative needs from the forward pass.

    Attributes:
        tensors: Those of the equation's own operands and results.
        inner_bytes: The size of what it needs from inside the equation, as from a scan's steps.
    """

    tensors: list[Var]
    inner_bytes: float = 0


class _Derivative(NamedTuple):
    """`Reads` for all equations of one form. A position counts operands, and then results."""

    read_positions: Sequence[int]
    inner_bytes: float
    results_with_gradient: Sequence[bool]


def _linearized(equation: JaxprEqn, has_gradient: Sequence[bool]) -> Jaxpr:
    """From an equation's operands and their tangents, to its results and their tangents."""
    positions = list(itertools.compress(itertools.count(), has_gradient))

    def both(operands: list[jax.Array], tangents: list[jax.Array]) -> tuple[object, object]:
        def run(*varied: jax.Array) -> list[jax.Array]:
            new = dict(zip(positions, varied, strict=True))
            return bind(equation, [new.get(at, x) for at, x in enumerate(operands)])

        results, linear = jax.linearize(run, *(operands[at] for at in positions))
        return results, linear(*tangents)

    types = [atom.aval for atom in equation.invars]
    with equation.ctx.manager:
        mesh = jax.sharding.get_abstract_mesh()
        axes = [(name, mesh.shape[name]) for name in mesh.manual_axes]
        closed = jax.make_jaxpr(both, axis_env=axes)(types, [types[at] for at in positions])
    return needed_equations(inlined(closed, lambda one: traits_of(one).is_inlinable)[0])


def _derivative(equation: JaxprEqn, has_gradient: Sequence[bool]) -> _Derivative:
    operands, results = len(equation.invars), len(equation.outvars)
    try:
        jaxpr = _linearized(equation, has_gradient)
    except Exception:
        # JAX cannot differentiate it out of its context, or the real step never asks it to.
        return _Derivative(range(operands), 0, [is_float(var) for var in equation.outvars])
    inputs = jaxpr.invars[-operands - sum(has_gradient) :]
    tangents, residuals = set(inputs[operands:]), set()
    for one in jaxpr.eqns:
        if not tangents.isdisjoint(variables(one.invars)):
            residuals.update(set(variables(one.invars)) - tangents)
            tangents.update(one.outvars)
    ends = enumerate([*inputs[:operands], *jaxpr.outvars[:results]])
    position = {atom: at for at, atom in reversed(list(ends)) if isinstance(atom, Var)}
    inner_bytes = 0
    for one in reversed(jaxpr.eqns):
        inner = [var for var in one.outvars if var in residuals and var not in position]
        if inner and kind_of(one) in (*_VIEWS, Kind.ELEMENTWISE):
            # A compiler fuses such work into the backward pass, as the cosine for a sine.
            residuals.update(variables(one.invars))
        else:
            inner_bytes += sum(map(size_bytes, inner))
    return _Derivative(
        sorted(position[var] for var in residuals if var in position),
        inner_bytes,
        [isinstance(atom, Var) and atom in tangents for atom in jaxpr.outvars[results:]],
    )


class Backward:
    """The backward pass of a jaxpr, in which the inputs `differentiated` get a gradient.

    Attributes:
        reads: For each equation.
        with_gradient: All the tensors that have one.
        gradient_bytes: For each equation, the gradients that are live while its derivative runs.
            Those of the jaxpr's inputs are left out.
    """

    def __init__(self, jaxpr: Jaxpr, differentiated: set[Var]) -> None:
        self.with_gradient = set(differentiated)
        self._derivatives: dict[object, _Derivative] = {}
        self.reads = [self._differentiate(equation) for equation in jaxpr.eqns]
        self.gradient_bytes = self._live_gradients(jaxpr)

    def _differentiate(self, equation: JaxprEqn) -> Reads:
        """Add its results to `with_gradient` as they deserve, and return what it reads."""
        has_gradient = tuple(map(self._has_gradient, equation.invars))
        if not any(has_gradient):
            return Reads([])
        atoms = [*equation.invars, *equation.outvars]
        inside = tuple(digest_of(body.jaxpr) for body in bodies(equation))
        length = equation.params.get("length")
        form = equation.primitive, tuple(x.aval for x in atoms), has_gradient, inside, length
        if form not in self._derivatives:
            self._derivatives[form] = _derivative(equation, has_gradient)
        positions, inner_bytes, results = self._derivatives[form]
        self.with_gradient.update(itertools.compress(equation.outvars, results))
        return Reads(variables(atoms[at] for at in positions), inner_bytes)

    def _has_gradient(self, atom: object) -> bool:
        return isinstance(atom, Var) and atom in self.with_gradient

    def _live_gradients(self, jaxpr: Jaxpr) -> np.ndarray:
        """A gradient lives from the derivative of its tensor's last reader to that of its maker."""
        end = len(jaxpr.eqns)
        last_read = {var: at for at, one in enumerate(jaxpr.eqns) for var in variables(one.invars)}
        last_read |= dict.fromkeys(variables(jaxpr.outvars), end - 1)
        change = np.zeros(end + 1)
        for at, equation in enumerate(jaxpr.eqns):
            for var in filter(self._has_gradient, equation.outvars):
                # A light equation's derivative works in place.
                change[at if is_heavy(equation) else at + 1] += size_bytes(var)
                change[last_read.get(var, at) + 1] -= size_bytes(var)
        return change.cumsum()[:-1]

    def differentiated_in_body(self, equation: JaxprEqn) -> set[Var]:
        """Those inputs of a call's or a scan's body that have a gradient. A carry is taken to."""
        inputs = bodies(equation)[0].jaxpr.invars
        found = set(itertools.compress(inputs, map(self._has_gradient, equation.invars)))
        shared, carried = scan_counts(equation) if equation.primitive.name == "scan" else (0, 0)
        return found | set(filter(is_float, inputs[shared : shared + carried]))


def first_readers(equations: Sequence[JaxprEqn], reads: Sequence[Reads]) -> dict[Var, int]:
    """The tensors that these equations make and their derivatives read, by the first to read each.

    The backward pass holds a tensor until it is back at that equation. A view counts as the tensor
    that it is a view of.
    """
    first: dict[Var, int] = {}
    made: dict[Var, int] = {}
    for at, equation in reversed(list(enumerate(equations))):
        first.update(dict.fromkeys(reads[at].tensors, at))
        for result in (var for var in equation.outvars if var in first):
            if kind_of(equation) in _VIEWS:
                for operand in variables(equation.invars):
                    first[operand] = min(first[result], first.get(operand, len(equations)))
            else:
                made[result] = first[result]
    return made
