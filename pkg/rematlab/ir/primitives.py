"""The table of primitives."""

# Each element of the result follows from the operands' elements at the same place.
ELEMENTWISE = frozenset(
    {
        *("abs", "acos", "acosh", "add", "add_any", "and", "asin", "asinh", "atan", "atan2"),
        *("atanh", "cbrt", "ceil", "clamp", "complex", "conj", "convert_element_type", "copy"),
        *("cos", "cosh", "digamma", "div", "eq", "erf", "erf_inv", "erfc", "exp", "exp2", "expm1"),
        *("floor", "ge", "gt", "imag", "integer_pow", "is_finite", "le", "lgamma", "log", "log1p"),
        *("logistic", "lt", "max", "min", "mul", "name", "ne", "neg", "nextafter", "not", "or"),
        *("pow", "real", "reduce_precision", "rem", "round", "rsqrt", "select_n", "shift_left"),
        *("shift_right_arithmetic", "shift_right_logical", "sign", "sin", "sinh", "sqrt", "square"),
        *("stop_gradient", "sub", "tan", "tanh", "xor", "fma", "fmuladd", "log2", "mulhi"),
        *("one_minus_square", "polynomial", "bessel_i0e", "bessel_i1e", "polygamma"),
    }
)
# Factorizations, solves and transforms, which cost far more than reading their operands.
LINEAR_ALGEBRA = frozenset(
    {
        *("cholesky", "cholesky_update", "eig", "eigh", "fft", "geqp3", "geqrf", "hessenberg"),
        *("householder_product", "lu", "ormqr", "qr", "schur", "svd", "symmetric_product"),
        *("triangular_solve", "tridiagonal", "tridiagonal_solve"),
    }
)
# Calls with no rule of their own for derivatives. JAX 0.11.2 names `closed_call` `eval_jaxpr`.
PLAIN_CALLS = frozenset({"jit", "closed_call", "eval_jaxpr"})
# These run their one body once, on their operands.
CALLS = PLAIN_CALLS | {"checkpoint", "remat", "remat2", "custom_jvp_call", "custom_vjp_call"}
CONTROL_FLOW = ("scan", "while", "cond")
# JAX wraps a saved value in these, between the operation that made it and the pullback.
WRAPPERS = ("reduce_precision", "device_put", "optimization_barrier")
