"""Which tensors of a forward pass its backward pass reads, told from the operations alone.

Asking JAX would take a trace for every choice of every segment. What the compiler really keeps
differs from either, since it fuses, and the search corrects for that.
"""

from typing import NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Var

from rematlab.ir.jaxprs import bodies, is_float, scan_counts, size_bytes, variables

# The result is the operand's own memory, or is made from it for free.
VIEWS = frozenset(
    {"reshape", "squeeze", "expand_dims", "broadcast_in_dim", "name", "copy", "stop_gradient"}
    | {"sharding_constraint", "reshard", "pvary"}
)
_LINEAR = VIEWS | {
    *("add", "add_any", "sub", "neg", "transpose", "convert_element_type", "reduce_sum", "slice"),
    *("concatenate", "pad", "split", "stack", "unstack", "rev", "cumsum", "reduce_window_sum"),
    *("psum", "psum_invariant", "all_gather", "all_to_all", "ppermute", "device_put", "tile"),
}
_BILINEAR = frozenset({"mul", "dot_general", "conv_general_dilated"})
_READS_RESULT = frozenset({"exp", "exp2", "tanh", "logistic", "sqrt", "rsqrt"})
_READS_INDICES = ("select_n", "gather", "scatter", "dynamic_slice", "dynamic_update_slice")


class Reads(NamedTuple):
    """What an equation's derivative reads: of its operands and results, and from within it."""

    tensors: list[Var]
    inner_bytes: float = 0


def _of_call(equation: JaxprEqn, active: set[Var]) -> Reads:
    body = bodies(equation)[0].jaxpr
    inner = reads_of(body, differentiated_in_body(equation, active))
    read = stored(body, [var for one in inner for var in one.tensors])
    outer = dict(zip(body.invars, equation.invars, strict=True))
    deeper_bytes = sum(one.inner_bytes for one in inner)
    made_bytes = deeper_bytes + sum(size_bytes(var) for var in read if var not in outer)
    if equation.primitive.name != "scan":
        return Reads(variables(outer[var] for var in read if var in outer), made_bytes)
    carried = [var for var in read if var in outer and var.aval in (x.aval for x in body.outvars)]
    per_step = made_bytes + sum(map(size_bytes, carried))
    return Reads(variables(equation.invars), equation.params["length"] * per_step)


def _of_equation(equation: JaxprEqn, active: set[Var]) -> Reads:
    name, operands = equation.primitive.name, equation.invars
    has_gradient = [isinstance(atom, Var) and atom in active for atom in operands]
    if name in _LINEAR:
        return Reads([])
    if name in _BILINEAR:
        return Reads(
            variables(x for x, used in zip(operands, has_gradient[::-1], strict=True) if used)
        )
    if name.startswith(_READS_INDICES) or (name == "div" and not has_gradient[1]):
        return Reads(variables(x for x, own in zip(operands, has_gradient, strict=True) if not own))
    if name in _READS_RESULT:
        return Reads(list(equation.outvars))
    if name in ("jit", "scan"):
        return _of_call(equation, active)
    if name.startswith("custom_vjp"):
        return Reads(variables([*operands, *equation.outvars]))
    return Reads(variables(operands))


def _passes_gradient(equation: JaxprEqn, active: set[Var]) -> bool:
    can_pass = equation.primitive.name != "stop_gradient" and any(map(is_float, equation.outvars))
    return can_pass and not active.isdisjoint(variables(equation.invars))


def with_gradient(jaxpr: Jaxpr, differentiated: set[Var]) -> set[Var]:
    """The tensors that have a gradient, if these inputs have one."""
    active = set(differentiated)
    for equation in jaxpr.eqns:
        if _passes_gradient(equation, active):
            active.update(filter(is_float, equation.outvars))
    return active


def differentiated_in_body(equation: JaxprEqn, active: set[Var]) -> set[Var]:
    """Those inputs of a call's or a scan's body that have a gradient. A carry is taken to."""
    inputs = bodies(equation)[0].jaxpr.invars
    pairs = zip(inputs, equation.invars, strict=True)
    found = {own for own, operand in pairs if isinstance(operand, Var) and operand in active}
    shared, carried = scan_counts(equation) if equation.primitive.name == "scan" else (0, 0)
    return found | set(filter(is_float, inputs[shared : shared + carried]))


def reads_of(jaxpr: Jaxpr, differentiated: set[Var]) -> list[Reads]:
    """For each equation, what its derivative reads if these inputs have a gradient."""
    active = with_gradient(jaxpr, differentiated)
    return [
        _of_equation(equation, active) if _passes_gradient(equation, active) else Reads([])
        for equation in jaxpr.eqns
    ]


def stored(jaxpr: Jaxpr, tensors: list[Var]) -> set[Var]:
    """The tensors whose memory holds these: a view stands for what it is a view of."""
    found = set(tensors)
    for equation in reversed(jaxpr.eqns):
        if equation.primitive.name in VIEWS and equation.outvars[0] in found:
            found.remove(equation.outvars[0])
            found.update(variables(equation.invars))
    return found
