"""FLOPs of factorizations, solves and FFTs of real numbers, to their leading terms.

These are the textbook counts, as in Golub and Van Loan's Matrix Computations. The eigenvalue and
singular value methods iterate, so theirs are for a typical matrix.
"""

import math
from collections.abc import Callable

from jax.extend.core import JaxprEqn

from rematlab.ir.jaxprs import type_of


def _shape(equation: JaxprEqn, operand: int) -> tuple[int, ...]:
    return type_of(equation.invars[operand]).shape


def _lu(_: JaxprEqn, long: int, short: int) -> float:
    return long * short**2 - short**3 / 3


def _reflect(_: JaxprEqn, long: int, short: int) -> float:
    """Householder's QR, without forming Q."""
    return 2 * long * short**2 - 2 * short**3 / 3


def _form_q(rows: int, columns: int, reflections: int) -> float:
    m, n, k = rows, columns, reflections
    return 4 * m * n * k - 2 * (m + n) * k**2 + 4 * k**3 / 3


def _qr(equation: JaxprEqn, long: int, short: int) -> float:
    rows, columns = type_of(equation.outvars[0]).shape[-2:]
    return _reflect(equation, long, short) + _form_q(rows, columns, short)


def _svd(equation: JaxprEqn, long: int, short: int) -> float:
    """By Golub and Reinsch."""
    m, n = long, short
    if not equation.params["compute_uv"]:
        return 4 * m * n**2 - 4 * n**3 / 3
    if equation.params["full_matrices"] and m > n:
        return 4 * m**2 * n + 8 * m * n**2 + 9 * n**3
    return 14 * m * n**2 + 8 * n**3


def _schur(equation: JaxprEqn, n: int, _: int) -> float:
    has_vectors = any(value for key, value in equation.params.items() if key.endswith("vectors"))
    return (25 if has_vectors else 10) * n**3


# For one matrix of the first operand, from its longer and its shorter side.
_PER_MATRIX: dict[str, Callable[[JaxprEqn, int, int], float]] = {
    "cholesky": lambda _, n, __: n**3 / 3,
    "eig": _schur,
    "eigh": lambda _, n, __: 9 * n**3,
    "geqp3": _reflect,
    "geqrf": _reflect,
    "hessenberg": lambda _, n, __: 10 * n**3 / 3,
    "householder_product": lambda one, m, n: _form_q(m, n, _shape(one, 1)[-1]),
    "lu": _lu,
    "qr": _qr,
    "schur": _schur,
    "svd": _svd,
    "triangular_solve": lambda one, n, _: n * math.prod(_shape(one, 1)[-2:]),
    "tridiagonal": lambda _, n, __: 4 * n**3 / 3,
}


def _fft(equation: JaxprEqn) -> float:
    """A transform of n complex numbers takes 5 n log2(n), and one of real numbers half of that."""
    lengths = equation.params["fft_lengths"]
    transforms, points = math.prod(_shape(equation, 0)[: -len(lengths)]), math.prod(lengths)
    is_real = "RFFT" in equation.params["fft_type"].name
    return transforms * (2.5 if is_real else 5) * points * math.log2(max(points, 1))


def linear_algebra_flops(equation: JaxprEqn) -> float | None:
    """Of one of `jaxprs.LINEAR_ALGEBRA`; None if there is no formula for it here."""
    name, shape = equation.primitive.name, _shape(equation, 0)
    if name == "fft":
        return _fft(equation)
    if name == "tridiagonal_solve":
        return 8 * math.prod(_shape(equation, 3))
    if name not in _PER_MATRIX:
        return None
    return math.prod(shape[:-2]) * _PER_MATRIX[name](equation, max(shape[-2:]), min(shape[-2:]))
