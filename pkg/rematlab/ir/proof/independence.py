"""Proves from jaxprs, without running anything, that work can be split along an axis.

The same function is traced at two sizes of that axis. In any tensor, the axis is then the one whose
size differs between the traces. The proof holds if no operation works along it, other than a sum
that reaches the loss and its weight linearly. JAX's own derivative of such a function splits too,
so only custom derivatives are followed backward.
"""

import cmath
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var, jaxpr_as_fun

from rematlab.ir.digests import constant_digest, digests, settings_digest
from rematlab.ir.jaxprs import Atom, bodies, equations, source_line, type_of, with_parts
from rematlab.ir.primitives import Kind, kind_of, traits_of
from rematlab.ir.proof.facts import Fact, Mixes, Pointer, Sorted, common_order, either, require
from rematlab.ir.proof.rules import Axis, Operation, divided, results_of
from rematlab.ir.pruning import without_dead_code
from rematlab.upstream.jaxprs import scan_counts

# The parameters that only repeat the shape of the result.
_SIZES = ("shape", "new_sizes", "limit_indices", "slice_sizes", "length", "reps")
_INSIDE_JAX = "a line of JAX"
RANDOM_REMEDY = "would draw other random numbers; `rematlab.dropout` draws the same ones"


class Unproven(Exception):
    """Work cannot be shown to split along an axis. The message names the operation in the way."""


def _where(equation: JaxprEqn) -> str:
    return f"{equation.primitive.name} at {source_line(equation) or _INSIDE_JAX}"


def _blamed(result: Fact, call: JaxprEqn, operands: Sequence[Fact]) -> Fact:
    """A call's doubtful result, with the earliest reason, and at a line of the user's."""
    doubt = next(fact.doubt for fact in (*operands, result) if fact.doubt)
    return Fact(doubt=doubt.replace(_INSIDE_JAX, source_line(call) or _INSIDE_JAX))


def _has_same_settings(a: JaxprEqn, b: JaxprEqn) -> bool:
    def digest(equation: JaxprEqn) -> str:
        params = {key: value for key, value in equation.params.items() if key not in _SIZES}
        return settings_digest(equation.replace(params=params))

    return a.params == b.params or digest(a) == digest(b)


def _is_floor_divide(call: JaxprEqn) -> bool:
    if call.params.get("name") != "floor_divide" or len(call.invars) != 2:
        return False
    own = jax.make_jaxpr(jnp.floor_divide)(*(var.aval for var in call.invars))
    return digests(own, range(2)) == digests(bodies(call)[0], range(2))


def _floating(atoms: Sequence[Atom]) -> list[int]:
    return [i for i, atom in enumerate(atoms) if jnp.issubdtype(type_of(atom).dtype, jnp.inexact)]


def _with_derivative(call: JaxprEqn, varied: Sequence[int]) -> ClosedJaxpr:
    """From a call's operands and its results' gradients, to those results and its gradients."""
    ins, outs = ([Var(atom.aval) for atom in atoms] for atoms in (call.invars, call.outvars))
    alone = with_parts(
        bodies(call)[0].jaxpr, ins, [call.replace(invars=[*ins], outvars=outs)], outs
    )

    def both_ways(operands: list[jax.Array], seeds: list[jax.Array]) -> object:
        def run(own: dict[int, jax.Array]) -> list[jax.Array]:
            arguments = (own.get(*pair) for pair in enumerate(operands))
            results = jaxpr_as_fun(ClosedJaxpr(alone, ()))(*arguments)
            return [results[i] for i in _floating(outs)]

        results, pullback = jax.vjp(run, {i: operands[i] for i in varied})
        return results, pullback(seeds)

    seeds = [outs[i].aval for i in _floating(outs)]
    return without_dead_code(jax.make_jaxpr(both_ways)([var.aval for var in ins], seeds))


def _of_gradient(fact: Fact, axis: Axis | None) -> Fact:
    """What must hold of the loss sum's gradient by a value. That by a weight is itself a sum."""
    if axis:
        return Fact(-(fact.power or 0), order=fact.order)
    return Fact(1 - (fact.power or 0), summed=not fact.summed)


def _across_trips(fact: Fact) -> Fact:
    """What holds of a scan's stacked value. No two trips share a sort or its labels."""
    require(not isinstance(fact.order, Sorted) and not fact.pointer)
    return fact._replace(labels=None, counts=None)


class _Walk:
    """Goes through two traces side by side. The axis has these two sizes in them."""

    def __init__(self, sizes: tuple[int, int], follows_derivatives: bool = True) -> None:
        self._sizes, self._follows_derivatives = sizes, follows_derivatives

    def run(self, a: ClosedJaxpr, b: ClosedJaxpr, inputs: Sequence[Fact]) -> list[Fact]:
        """What is known of the outputs."""
        outlines = [
            [(one.primitive.name, len(one.invars), len(one.outvars)) for one in closed.jaxpr.eqns]
            for closed in (a, b)
        ]
        if outlines[0] != outlines[1] or len(a.consts) != len(b.consts):
            raise Unproven("it takes other steps at another size")
        # Each pair is made once, so a pair that is missing shows operands that are wired otherwise.
        known = dict(zip(zip(a.jaxpr.invars, b.jaxpr.invars, strict=True), inputs, strict=True))
        constants = zip(a.jaxpr.constvars, b.jaxpr.constvars, strict=True)
        known.update(zip(constants, map(self._of_constant, a.consts, b.consts), strict=True))

        def read(x: Atom, y: Atom) -> Fact:
            if isinstance(x, Literal) and isinstance(y, Literal):
                return self._of_constant(x.val, y.val)
            if isinstance(x, Var) and isinstance(y, Var) and (x, y) in known:
                return known[x, y]
            return Fact(doubt="it takes other steps at another size")

        for one, other in zip(a.jaxpr.eqns, b.jaxpr.eqns, strict=True):
            facts = list(map(read, one.invars, other.invars))
            try:
                results = self._equation(one, other, facts)
            except Mixes:
                is_random = kind_of(one) is Kind.RANDOM
                own = f"{_where(one)} {RANDOM_REMEDY if is_random else 'may mix them'}"
                doubt = next((fact.doubt for fact in facts if fact.doubt), own)
                results = [Fact(doubt=doubt)] * len(one.outvars)
            known.update(zip(zip(one.outvars, other.outvars, strict=True), results, strict=True))
        return list(map(read, a.jaxpr.outvars, b.jaxpr.outvars))

    def _of_constant(self, a: np.ndarray, b: np.ndarray) -> Fact:
        is_key = jnp.issubdtype(getattr(a, "dtype", float), jax.dtypes.prng_key)
        is_opaque = is_key or isinstance(a, jax.core.Tracer)
        if a is b or constant_digest(a) == constant_digest(b):
            value = None if is_opaque or np.ndim(a) else np.asarray(a).item()
            return Fact(None if value == 0 else 0, constant=value)
        fact = None if is_opaque else self._of_sized_constant(np.asarray(a), np.asarray(b))
        return fact or Fact(doubt="it has a constant that depends on the size")

    def _of_sized_constant(self, a: np.ndarray, b: np.ndarray) -> Fact | None:
        """A number in proportion to the size or its inverse; or NumPy's `full` or `arange`."""
        small, large = self._sizes
        if a.shape == b.shape == ():
            fitting = (
                power
                for power in (1, -1)
                if cmath.isclose(b.item(), a.item() * (large / small) ** power, rel_tol=1e-6)
            )
            return next(map(Fact, fitting), None)
        if not a.size or a.size % small or a.size * large != b.size * small:
            return None
        if all((x == a.flat[0]).all() for x in (a, b)):
            return Fact(None if a.flat[0] == 0 else 0, constant=a.item(0))
        is_range = all(np.array_equal(x.ravel(), np.arange(max(x.shape))) for x in (a, b))
        if is_range and a.dtype.kind == "i" and a.itemsize >= 4:
            return Fact(pointer=Pointer(a.size // small, is_permutation=True))
        return None

    def axis(self, a: Atom, b: Atom) -> Axis | None:
        """The axis of a tensor that is split, if it has one."""
        shapes = [getattr(atom.aval, "shape", ()) for atom in (a, b)]
        require(len(shapes[0]) == len(shapes[1]))
        differing = [(i, m, n) for i, (m, n) in enumerate(zip(*shapes, strict=True)) if m != n]
        if not differing:
            return None
        # Each entry must fill whole rows. Rows that hold groups of entries would let them mix.
        (place, small, large), *others = differing
        rows, rest = divmod(small, self._sizes[0])
        require(not others and not rest and large == rows * self._sizes[1])
        return Axis(place, rows)

    def _equation(self, a: JaxprEqn, b: JaxprEqn, facts: list[Fact]) -> list[Fact]:
        name = a.primitive.name
        if name == "select_n" and facts[0].constant == 0:
            return [facts[1]]
        if kind_of(a) is Kind.CALL:
            return self._call(a, b, facts)
        if kind_of(a) is Kind.CONTROL_FLOW:
            rules = {"scan": self._scan, "while": self._while, "cond": self._cond}
            return rules[name](a, b, facts)
        require(not any(fact.doubt for fact in facts) and _has_same_settings(a, b))
        out_axes = list(map(self.axis, a.outvars, b.outvars))
        axes = list(map(self.axis, a.invars, b.invars))
        return results_of(Operation(a, facts, axes, out_axes))

    def _call(self, a: JaxprEqn, b: JaxprEqn, facts: list[Fact]) -> list[Fact]:
        if facts and facts[0].pointer and _is_floor_divide(a) and _is_floor_divide(b):
            return [divided(*facts)]
        results = self.run(bodies(a)[0], bodies(b)[0], facts)
        results = [_blamed(fact, a, facts) if fact.doubt else fact for fact in results]
        is_custom = traits_of(a).has_custom_rules
        if is_custom and self._follows_derivatives and not any(fact.doubt for fact in results):
            return self._with_custom_derivative(a, b, facts, results)
        return results

    def _with_custom_derivative(
        self, a: JaxprEqn, b: JaxprEqn, facts: list[Fact], results: list[Fact]
    ) -> list[Fact]:
        """The results, if the derivative splits too, as clipping a weight's gradient does not."""
        axes = list(map(self.axis, a.invars, b.invars))
        out_axes = list(map(self.axis, a.outvars, b.outvars))
        varied = [
            i
            for i in _floating(a.invars)
            if i >= a.params.get("num_consts", 0) and isinstance(a.invars[i], Var)
        ]
        if not varied:
            return results
        floating = _floating(a.outvars)
        seeds = [
            _of_gradient(results[i]._replace(order=results[i].order or 1), out_axes[i])
            for i in floating
        ]
        try:
            traces = _with_derivative(a, varied), _with_derivative(b, varied)
        except (TypeError, ValueError, NotImplementedError) as error:
            raise Mixes from error
        _refuse_effects(traces[0])
        found = _Walk(self._sizes, follows_derivatives=False).run(*traces, [*facts, *seeds])
        wanted = [results[i] for i in floating] + [_of_gradient(facts[i], axes[i]) for i in varied]
        for own, fact in zip(found, wanted, strict=True):
            if own.doubt:
                return [Fact(doubt=f"in a custom derivative, {own.doubt}")] * len(results)
            require(either(own, fact).summed == fact.summed)
        return results

    def _settled(self, trip: Callable[[list[Fact]], list[Fact]], carry: list[Fact]) -> list[Fact]:
        """What holds of a loop's carry after any number of trips."""
        while (after := list(map(either, carry, trip(carry)))) != carry:
            carry = after
        return carry

    def _scan(self, a: JaxprEqn, b: JaxprEqn, facts: list[Fact]) -> list[Fact]:
        fixed, carried = scan_counts(a)
        require(scan_counts(b) == (fixed, carried) and a.params["reverse"] == b.params["reverse"])
        whole, stacked = facts[:fixed], list(map(_across_trips, facts[fixed + carried :]))
        order = None
        if a.params["length"] != b.params["length"]:
            # A map over the entries. A carry would lead from one to the next.
            require(not carried and not any(map(self.axis, a.invars[:fixed], b.invars[:fixed])))
            require(all(map(self.axis, a.outvars, b.outvars)))
            require(all(fact.is_plain for fact in facts))
            order = common_order(fact.order for fact in stacked) or 1
            stacked = [Fact()] * len(stacked)
        results: list[Fact] = []

        def trip(carry: list[Fact]) -> list[Fact]:
            results[:] = self.run(bodies(a)[0], bodies(b)[0], [*whole, *carry, *stacked])
            return results[:carried]

        carry = self._settled(trip, facts[fixed : fixed + carried])
        outputs = list(map(_across_trips, results[carried:]))
        require(not order or not any(fact.summed for fact in outputs))
        return [*carry, *(fact.in_order(order) for fact in outputs)]

    def _while(self, a: JaxprEqn, b: JaxprEqn, facts: list[Fact]) -> list[Fact]:
        test, body = ([one.params[key] for one in (a, b)] for key in ("cond_jaxpr", "body_jaxpr"))
        first = a.params["cond_nconsts"]
        last = first + a.params["body_nconsts"]

        def trip(carry: list[Fact]) -> list[Fact]:
            (goes_on,) = self.run(test[0], test[1], [*facts[:first], *carry])
            if goes_on.doubt:
                return [goes_on] * len(carry)
            require(goes_on.is_plain)
            # Under `vmap` the test has the axis, and each entry stops by itself.
            results = self.run(body[0], body[1], [*facts[first:last], *carry])
            return [fact.in_order(goes_on.order) for fact in results]

        return self._settled(trip, facts[last:])

    def _cond(self, a: JaxprEqn, b: JaxprEqn, facts: list[Fact]) -> list[Fact]:
        require(facts[0].is_plain and len(bodies(a)) == len(bodies(b)))
        first, *others = (
            self.run(*pair, facts[1:]) for pair in zip(bodies(a), bodies(b), strict=True)
        )
        for results in others:
            first = list(map(either, first, results))
        return first


def _refuse_effects(closed: ClosedJaxpr) -> None:
    for one in equations(closed.jaxpr):
        has_effect = one.effects or not one.outvars or traits_of(one).effect
        if has_effect and not bodies(one):
            raise Unproven(f"{_where(one)} would run for each part, and see only that")


def facts_of(
    smaller: ClosedJaxpr, larger: ClosedJaxpr, sizes: tuple[int, int], offset: int | None = None
) -> list[Fact]:
    """How each output depends on the axis, from traces at these two sizes of it.

    Args:
        offset: Which input holds the number of a part's first entry.

    Raises:
        Unproven: If an entry along the axis may depend on another, or on their number.
    """
    walk, (smaller, larger) = _Walk(sizes), map(without_dead_code, (smaller, larger))
    for closed in (smaller, larger):
        _refuse_effects(closed)
    axes = map(walk.axis, smaller.jaxpr.invars, larger.jaxpr.invars)
    inputs = [Fact(order=1 if axis else None) for axis in axes]
    if offset is not None:
        inputs[offset] = Fact(is_offset=True)
    facts = walk.run(smaller, larger, inputs)
    for fact in facts:
        if not fact.is_data or fact.order not in (None, 1):
            raise Unproven(fact.doubt or "it gives the entries' places, or another order of them")
    return facts
