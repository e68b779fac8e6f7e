"""The FLOPs of one equation. primitives.py says which primitive has which rule.

A multiply-add of real numbers is two FLOPs. Factorizations have their textbook leading terms, as in
Golub and Van Loan's Matrix Computations. Those that iterate are counted for a typical matrix.
"""

import math
import re
from collections.abc import Callable

import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from rematlab.ir.scopes import BRANCHES_SCOPE, SELDOM_SCOPE, STEPS_SCOPE, TRIPS_SCOPE

Count = Callable[[Jaxpr], float]
FlopRule = Callable[[JaxprEqn, Count], float]
"""From an equation, and a way to count the jaxprs in it, to its FLOPs on all devices."""

TRIPS = re.compile(TRIPS_SCOPE.format(total=r"(\d+)", calls=r"(\d+)"))
_LIVE_STEPS = re.compile(STEPS_SCOPE.format(live=r"(\d+)", steps=r"(\d+)"))
_BRANCHES = re.compile(BRANCHES_SCOPE.format(counts=r"([\d_]+)"))


class Uncountable(ValueError):
    """The program does work that its jaxpr does not show."""


def _shape(equation: JaxprEqn, operand: int) -> tuple[int, ...]:
    return getattr(equation.invars[operand].aval, "shape", ())


def _result_shape(equation: JaxprEqn) -> tuple[int, ...]:
    return getattr(equation.outvars[0].aval, "shape", ())


def of_bodies(equation: JaxprEqn, count: Count) -> float:
    """Each jaxpr in the equation runs once. Work on single elements counts as none."""
    return math.fsum(map(count, jaxprs_in_params(equation.params)))


def uncountable(equation: JaxprEqn, _: Count) -> float:
    """The rule for what may do any work: it raises Uncountable."""
    raise Uncountable(f"cannot count the FLOPs of {equation.primitive.name}")


def trips(equation: JaxprEqn) -> float:
    """How often a loop runs its body."""
    if "length" in equation.params:
        return equation.params["length"]
    if SELDOM_SCOPE in str(equation.source_info.name_stack):
        return 0
    declared = TRIPS.search(str(equation.source_info.name_stack))
    if not declared:
        raise Uncountable("cannot count the work of a while loop with no declared trip count")
    return int(declared[1]) / int(declared[2])


def loop(equation: JaxprEqn, count: Count) -> float:
    """A loop runs its body once a trip. One without FLOPs needs no trip count."""
    once = of_bodies(equation, count)
    return once and once * trips(equation)


def branch_shares(equation: JaxprEqn) -> list[float] | None:
    """How often each branch of a `cond` runs, as shares of one; None if it does not say."""
    if not (declared := _BRANCHES.search(str(equation.source_info.name_stack))):
        return None
    counts = list(map(int, declared[1].split("_")))
    return [count / sum(counts) for count in counts]


def branches(equation: JaxprEqn, count: Count) -> float:
    """The dearest branch counts, unless a scope declares how often each runs."""
    each, shares = list(map(count, jaxprs_in_params(equation.params))), branch_shares(equation)
    return sum(a * b for a, b in zip(each, shares, strict=True)) if shares else max(each)


def manual_devices(shard_map: JaxprEqn) -> int:
    """How many parts a `shard_map` runs its body on. Along other axes, its shapes stay whole."""
    sizes = shard_map.params["mesh"].shape
    return math.prod(sizes[axis] for axis in shard_map.params["newly_manual_axes"])


def on_each_device(equation: JaxprEqn, count: Count) -> float:
    """A `shard_map` runs its body once on each device."""
    return of_bodies(equation, count) * manual_devices(equation)


def linear_solve(equation: JaxprEqn, count: Count) -> float:
    """A custom solve runs its solver. Its three other jaxprs serve only its derivatives."""
    return count(equation.params["jaxprs"].solve.jaxpr)


def pallas_kernel(equation: JaxprEqn, count: Count) -> float:
    """The kernel's matmuls, for each step of its grid that a scope declares to run."""
    if not (steps := _LIVE_STEPS.search(str(equation.source_info.name_stack))):
        return uncountable(equation, count)
    runs = math.prod(equation.params["grid_mapping"].grid) * int(steps[1]) / int(steps[2])
    return runs * count(equation.params["jaxpr"])


def _of_real_numbers(formula: Callable[[JaxprEqn], float]) -> FlopRule:
    """A rule from a formula for real numbers. A complex multiply-add is four real ones."""

    def rule(equation: JaxprEqn, _: Count) -> float:
        dtypes = (getattr(atom.aval, "dtype", int) for atom in equation.invars)
        is_complex = any(jnp.issubdtype(dtype, jnp.complexfloating) for dtype in dtypes)
        return (4 if is_complex else 1) * formula(equation)

    return rule


@_of_real_numbers
def matmul(equation: JaxprEqn) -> float:
    """One multiply-add for each result and each step along the contracted axes."""
    contracted = (_shape(equation, 0)[i] for i in equation.params["dimension_numbers"][0][0])
    return 2 * math.prod(_result_shape(equation)) * math.prod(contracted)


@_of_real_numbers
def ragged_matmul(equation: JaxprEqn) -> float:
    """Each row meets one group's matrix, whichever side holds the groups."""
    numbers = equation.params["ragged_dot_dimension_numbers"]
    (_, contracted), (_, batch) = numbers.dot_dimension_numbers
    shared = {*contracted, *batch, *numbers.rhs_group_dimensions}
    columns = (size for axis, size in enumerate(_shape(equation, 1)) if axis not in shared)
    return 2 * math.prod(_shape(equation, 0)) * math.prod(columns)


@_of_real_numbers
def convolution(equation: JaxprEqn) -> float:
    """The zeros of a dilated input do not count."""
    params, kernel = equation.params, _shape(equation, 1)
    per_output = math.prod(kernel[axis] for axis in params["dimension_numbers"].rhs_spec[1:])
    return 2 * math.prod(_result_shape(equation)) * per_output / math.prod(params["lhs_dilation"])


def attention(equation: JaxprEqn, _: Count) -> float:
    """cuDNN's kernel has two matmuls forward and five backward, over the mask's area."""
    params = equation.params
    q, k, v = (_shape(equation, operand) for operand in range(3))
    # The layout is BTNH (0) or BNTH (1), after any axes that `vmap` has added.
    positions = -2 if params["layout"] else -3
    queries, keys, window = q[positions], k[positions], params["sliding_window_length"]

    def below_diagonal(rows: int) -> float:
        side = min(max(rows, 0), keys)
        return side * side / 2 + (max(rows, 0) - side) * keys

    area = below_diagonal(queries) if "CAUSAL" in str(params["mask_type"]) else queries * keys
    if window:
        area -= below_diagonal(queries - window)
    widths = 3 * q[-1] + 2 * v[-1] if "bwd" in equation.primitive.name else q[-1] + v[-1]
    return 2 * math.prod(q[:-1]) / queries * area * widths


def fft(equation: JaxprEqn, _: Count) -> float:
    """A transform of n complex numbers takes 5 n log2(n), and one of real numbers half of that."""
    lengths = equation.params["fft_lengths"]
    transforms, points = math.prod(_shape(equation, 0)[: -len(lengths)]), math.prod(lengths)
    is_real = "RFFT" in equation.params["fft_type"].name
    return transforms * (2.5 if is_real else 5) * points * math.log2(max(points, 1))


@_of_real_numbers
def tridiagonal_solve(equation: JaxprEqn) -> float:
    """The Thomas algorithm."""
    return 8 * math.prod(_shape(equation, 3))


def _per_matrix(formula: Callable[[JaxprEqn, int, int], float]) -> FlopRule:
    """A rule from a formula in the longer side m and the shorter side n of the first operand."""

    def total(equation: JaxprEqn) -> float:
        *batch, rows, columns = _shape(equation, 0)
        return math.prod(batch) * formula(equation, max(rows, columns), min(rows, columns))

    return _of_real_numbers(total)


def cubic(factor: float) -> FlopRule:
    """So many times the cube of a square matrix's side."""
    return _per_matrix(lambda _, n, __: factor * n**3)


def _reflect(_: JaxprEqn, m: int, n: int) -> float:
    """Householder's QR, without forming Q."""
    return 2 * m * n**2 - 2 * n**3 / 3


def _form_q(m: int, n: int, reflections: int) -> float:
    return 4 * m * n * reflections - 2 * (m + n) * reflections**2 + 4 * reflections**3 / 3


lu = _per_matrix(lambda _, m, n: m * n**2 - n**3 / 3)
reflections = _per_matrix(_reflect)
householder_product = _per_matrix(lambda one, m, n: _form_q(m, n, _shape(one, 1)[-1]))
triangular_solve = _per_matrix(lambda one, n, _: n * math.prod(_shape(one, 1)[-2:]))


@_per_matrix
def qr(equation: JaxprEqn, m: int, n: int) -> float:
    """The reflections, and their product."""
    rows, columns = _result_shape(equation)[-2:]
    return _reflect(equation, m, n) + _form_q(rows, columns, n)


@_per_matrix
def svd(equation: JaxprEqn, m: int, n: int) -> float:
    """By Golub and Reinsch."""
    if not equation.params["compute_uv"]:
        return 4 * m * n**2 - 4 * n**3 / 3
    if equation.params["full_matrices"] and m > n:
        return 4 * m**2 * n + 8 * m * n**2 + 9 * n**3
    return 14 * m * n**2 + 8 * n**3


@_per_matrix
def schur(equation: JaxprEqn, n: int, _: int) -> float:
    """The QR algorithm, with or without vectors."""
    has_vectors = any(value for key, value in equation.params.items() if key.endswith("vectors"))
    return (25 if has_vectors else 10) * n**3
