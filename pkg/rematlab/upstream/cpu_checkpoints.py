"""Keeps an older CPU compiler from undoing `jax.checkpoint`.

Such a compiler drops optimization barriers before it merges equal computations, so outside a loop
it keeps what the plan says to compute again. It cannot merge across a conditional. So each
segment's backward pass goes into one, whose condition is always true and follows from its gradient.

Checked on JAX 0.10.2, 0.11.2, 0.12.1 and 0.12.2. Of these, 0.10.2 is known to need it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var
from jax.interpreters.ad import JVPTracer, Zero

from rematlab.absent_platform import absent_platform
from rematlab.ir.interpret import evaluate
from rematlab.ir.jaxprs import Atom, equations, type_of, with_parts
from rematlab.upstream.jaxprs import bind, scan_counts

Arrays = Sequence[jax.Array]


@functools.cache
def _merges_across_barriers() -> bool:
    def twice(x: jax.Array) -> jax.Array:
        return jnp.sin(x) * jnp.sin(lax.optimization_barrier(x))

    lowered = jax.jit(twice).lower(jax.ShapeDtypeStruct((8,), jnp.float32))
    return (lowered.compile().as_text() or "").count(" sine(") < 2


def _always(gradient: jax.Array) -> jax.Array:
    """True, though the compiler cannot know that before it has the gradient."""
    first = gradient[(0,) * gradient.ndim]
    return (first == first) | (first != first)


def _guarded(part: Jaxpr, operands: Arrays, gradient: jax.Array) -> Arrays:
    run, always = functools.partial(jax.core.eval_jaxpr, part, ()), _always(gradient)
    if any(one.primitive.name == "conv_general_dilated" for one in equations(part)):
        # In a conditional, this compiler's convolutions are many times slower. A copy also serves.
        def copied(x: jax.Array) -> jax.Array:
            is_float = jnp.issubdtype(x.dtype, jnp.inexact)
            return lax.select(always, x, jnp.zeros_like(x)) if is_float and x is not gradient else x

        return run(*map(copied, operands))
    shapes = jax.eval_shape(run, *operands)
    return lax.cond(always, run, lambda *_: [jnp.zeros_like(x) for x in shapes], *operands)


def _run_guarded(closed: ClosedJaxpr, gradients: Arrays) -> Arrays:
    """Evaluate a backward pass, with each checkpoint of its top level tied to its gradient."""
    from_gradient: set[Var] = set(closed.jaxpr.invars)

    def rule(equation: JaxprEqn, operands: Arrays) -> Arrays:
        pairs = zip(equation.invars, operands, strict=True)
        values = {atom: x for atom, x in pairs if isinstance(atom, Var)}
        arriving = [x for var, x in values.items() if var in from_gradient]
        from_gradient.update(equation.outvars if arriving else ())
        if not (equation.params.get("differentiated") and any(x.size for x in arriving)):
            return bind(equation, operands)
        part = with_parts(closed.jaxpr, list(values), [equation], equation.outvars)
        return _guarded(part, list(values.values()), max(arriving, key=jnp.size))

    return evaluate(closed, gradients, rule)


def _may_leave_a_scan_without_gradient(jaxpr: Jaxpr) -> bool:
    """JAX 0.10 cannot pull a symbolic zero back through a scan's stacked results."""

    def floats(atoms: Sequence[Atom]) -> int:
        return sum(jnp.issubdtype(type_of(atom).dtype, jnp.inexact) for atom in atoms)

    scans = (one for one in equations(jaxpr) if one.primitive.name == "scan")
    stacks_any = any(floats(scan.outvars[scan_counts(scan)[1] :]) for scan in scans)
    return floats(jaxpr.outvars) > 1 and stacks_any


def in_order(run: Callable[[Arrays], Arrays], jaxpr: Jaxpr, inputs: Arrays) -> Arrays:
    """`run(inputs)`, which evaluates the jaxpr, with checkpoints that hold under any compiler."""
    is_forward_mode = any(isinstance(x, JVPTracer) for x in inputs)
    on_cpu = not absent_platform() and jax.default_backend() == "cpu"
    is_needed = on_cpu and _merges_across_barriers()
    if not is_needed or is_forward_mode or _may_leave_a_scan_without_gradient(jaxpr):
        return run(inputs)

    def forward(primals: Sequence[CustomVJPPrimal]) -> tuple[Arrays, Any]:
        def of_active(active: dict[int, jax.Array]) -> Arrays:
            return run([active.get(index, one.value) for index, one in enumerate(primals)])

        active = {index: one.value for index, one in enumerate(primals) if one.perturbed}
        results, pullback = jax.vjp(of_active, active)
        return results, (pullback, dict.fromkeys(active))

    def backward(kept: Any, gradients: Sequence[jax.Array | SymbolicZero]) -> tuple[Any]:
        pullback, active = kept
        given = [one for one in gradients if not isinstance(one, SymbolicZero)]

        def pull(*arrays: jax.Array) -> Any:
            # A real zero times an infinite derivative would be NaN, which plain JAX avoids.
            rest = iter(arrays)
            return pullback(
                [Zero(g.aval) if isinstance(g, SymbolicZero) else next(rest) for g in gradients]
            )

        results = _run_guarded(jax.make_jaxpr(pull)(*given), given)
        found = dict(zip(sorted(active), results, strict=True))
        return ([found.get(index) for index in range(len(inputs))],)

    ordered = jax.custom_vjp(run)
    ordered.defvjp(forward, backward, symbolic_zeros=True)
    return ordered(list(inputs))
