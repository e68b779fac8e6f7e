"""What a segment of a function holds and takes under each choice, from its jaxpr and a roofline."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params

from rematlab.analysis.roofline import Rates, ResourceTimes, resource_times
from rematlab.ir.inline import is_heavy
from rematlab.ir.jaxprs import bodies, equations, variables, with_parts
from rematlab.ir.primitives import Kind, kind_of
from rematlab.ir.sizes import size_bytes
from rematlab.remat.policy import is_complex
from rematlab.remat.rewrite import NUMBERED, is_edited_inside
from rematlab.search.segments.backward import Reads, first_readers
from rematlab.search.solver import Cost, pareto, thinned
from rematlab.spec.plan import BLOCK_INPUT, Choice

# This bounds the work: so many sets of tensors to save are tried for one segment, evenly spread.
MAX_CHOICES = 12


def _has_linear_algebra(equation: JaxprEqn) -> bool:
    inner = (one for body in jaxprs_in_params(equation.params) for one in equations(body))
    return any(kind_of(one) is Kind.LINEAR_ALGEBRA for one in (equation, *inner))


def equation_seconds(jaxpr: Jaxpr, own: Sequence[JaxprEqn], rates: Rates) -> list[float]:
    """The time of each equation. The light ones are fused, so they share theirs by size."""

    def seconds(some: list[JaxprEqn]) -> float:
        read = {var for equation in some for var in variables(equation.invars)}
        results = [var for equation in some for var in equation.outvars if var not in read]
        return resource_times(with_parts(jaxpr, [], some, results), rates, at_least=True).compute_s

    heavy = [is_heavy(one) or _has_linear_algebra(one) for one in own]
    light = [equation for equation, flag in zip(own, heavy, strict=True) if not flag]
    per_byte = seconds(light) / max(sum(size_bytes(v) for one in light for v in one.outvars), 1)
    return [
        seconds([equation]) if flag else per_byte * sum(map(size_bytes, equation.outvars))
        for equation, flag in zip(own, heavy, strict=True)
    ]


def _numbered(equation: JaxprEqn, primitive: str) -> int:
    """How many of the names `dot_N` or `conv_N` an equation uses up in remat/rewrite.py."""
    if not is_edited_inside(equation):
        return 0
    inner = (one for body in bodies(equation) for one in body.jaxpr.eqns)
    return (equation.primitive.name == primitive) + sum(_numbered(one, primitive) for one in inner)


class SegmentCosts:
    """The memory and time of one run of equations. Sizes are those in the jaxpr.

    Args:
        handed_on: The tensors that it makes for later segments.

    Attributes:
        out_bytes: The size of those, which are kept under any choice.
        read_bytes: What else its backward pass reads of its own tensors.
        still_needed_bytes: For each equation, what the derivatives up to its own read of them all.
        forward_s: The time of its whole forward pass.
    """

    def __init__(
        self,
        own: Sequence[JaxprEqn],
        reads: Sequence[Reads],
        seconds: Sequence[float],
        handed_on: set[Var],
    ) -> None:
        self._equations, self._reads, self._seconds = own, reads, seconds
        self._wanted = {var for one in reads for var in one.tensors}
        readers = first_readers(own, reads)
        sizes = np.array([one.inner_bytes for one in reads], float)
        for var, reader in readers.items():
            sizes[reader] += size_bytes(var)
        self.out_bytes = sum(map(size_bytes, handed_on))
        self.read_bytes = sizes.sum() - sum(map(size_bytes, handed_on & readers.keys()))
        self.still_needed_bytes = sizes.cumsum()
        self.forward_s = sum(seconds)

    @functools.cached_property
    def _named(self) -> dict[str, list[Var]]:
        """The tensors that a plan can name. The user's own tag hides a matmul's number."""
        own = self._equations
        found: dict[str, list[Var]] = {}
        tags = [equation for equation in own if equation.primitive.name == "name"]
        for equation in tags:
            found.setdefault(equation.params["name"], []).extend(equation.outvars)
        tagged = {var for equation in tags for var in variables(equation.invars)}
        for primitive, prefix in NUMBERED.items():
            count = 0
            for equation in own:
                if equation.primitive.name == primitive and equation.outvars[0] not in tagged:
                    found.setdefault(f"{prefix}_{count}", []).extend(equation.outvars)
                count += _numbered(equation, primitive)
        return {name: own for name, own in found.items() if not is_complex(own[0].aval)}

    def saving(self, names: tuple[str, ...]) -> Cost:
        """The bytes that these names save, and the time to recompute all else that is read."""
        saved = {var for name in names for var in self._named[name]}
        wanted, seconds = set(self._wanted), 0.0
        backward = zip(self._equations[::-1], self._reads[::-1], self._seconds[::-1], strict=True)
        for equation, reads, own_s in backward:
            if reads.inner_bytes or any(v in wanted and v not in saved for v in equation.outvars):
                seconds += own_s
                wanted.update(atom for atom in equation.invars if isinstance(atom, Var))
        return Cost(sum(map(size_bytes, saved & wanted)), seconds, names)

    @functools.cached_property
    def _sets(self) -> list[Cost]:
        """The best sets of names: a knapsack over each name's own gain, then counted exactly."""
        nothing = self.saving(())
        front = [nothing]
        for name in self._named:
            alone = self.saving((name,))
            gain_s = nothing.seconds - alone.seconds
            more = [
                Cost(p.bytes + alone.bytes, p.seconds - gain_s, (*p.choice, name)) for p in front
            ]
            front = thinned(pareto(front + more), 4 * MAX_CHOICES)
        return pareto(self.saving(point.choice) for point in thinned(front, MAX_CHOICES))

    def choices(self) -> Iterator[Cost]:
        """The best choices of what a checkpoint saves. Their bytes are beside `out_bytes`."""
        for size, seconds, names, _ in self._sets:
            yield Cost(size, seconds, Choice(tuple(sorted(names)), ()))

    def offloading(self, host_bandwidth: float, input_bytes: float) -> Iterator[Cost]:
        """The choices that use the host. Offloading the segment's input frees `input_bytes`."""
        for size, seconds, names, _ in (self._sets[0], self._sets[-1]):
            for inputs in ((), (BLOCK_INPUT,)):
                freed = input_bytes if inputs else 0
                # The transfers can hide behind both passes, which take three forward passes.
                compute_s = 3 * self.forward_s + seconds
                step_s = ResourceTimes(compute_s, 2 * (size + freed) / host_bandwidth).step_s
                if size + freed:
                    moved = tuple(sorted({*names, *inputs}))
                    yield Cost(-freed, step_s - 3 * self.forward_s, Choice((), moved), size + freed)
