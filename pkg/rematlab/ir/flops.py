"""Counts the FLOPs of a jaxpr's matmuls, convolutions and linear algebra.

XLA's own cost analysis counts a loop's body only once.
"""

import functools
import math
import re
import sys
from collections.abc import Callable

import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive, jaxprs_in_params

from rematlab.ir.jaxprs import type_of, without_dead_code
from rematlab.ir.linear_algebra import linear_algebra_flops
from rematlab.ir.primitives import LINEAR_ALGEBRA
from rematlab.ir.scopes import BRANCHES_SCOPE, SELDOM_SCOPE, STEPS_SCOPE, TRIPS_SCOPE, USEFUL_SCOPE

TRIPS = re.compile(TRIPS_SCOPE.format(total=r"(\d+)", calls=r"(\d+)"))
LIVE_STEPS = re.compile(STEPS_SCOPE.format(live=r"(\d+)", steps=r"(\d+)"))
USEFUL = re.compile(USEFUL_SCOPE.format(useful=r"(\d+)", executed=r"(\d+)"))
BRANCHES = re.compile(BRANCHES_SCOPE.format(counts=r"([\d_]+)"))
# JAX's own primitives that may hold matmuls which their equation does not show.
_OPAQUE = (
    *("pallas_call", "core_map", "mpmd_map", "ffi_call", "call_exported", "call_hi_primitive"),
    *("scaled_dot", "scaled_matmul", "dot_product_attention_fp8"),
)


class Uncountable(ValueError):
    """The program does work that its jaxpr does not show."""


def live(closed_jaxpr: ClosedJaxpr) -> Jaxpr:
    """The jaxpr without the equations that no output needs."""
    return without_dead_code(closed_jaxpr).jaxpr


def matmul_flops(jaxpr: Jaxpr) -> float:
    """FLOPs over all devices, two for each multiply-add of real numbers.

    Of a branch the dearer side counts, unless it declares how often each side runs.
    """
    return float(sum(map(equation_flops, jaxpr.eqns)))


def useful_flops(jaxpr: Jaxpr) -> float:
    """`matmul_flops`, less what kernels declare to be padding or done again."""

    def useful_share(equation: JaxprEqn) -> float:
        declared = USEFUL.search(str(equation.source_info.name_stack))
        return int(declared[1]) / int(declared[2]) if declared else 1

    counted = ((one, equation_flops(one, useful_flops)) for one in jaxpr.eqns)
    return float(sum(flops * useful_share(one) for one, flops in counted if flops))


def branch_shares(equation: JaxprEqn) -> list[float] | None:
    """How often each branch of a `cond` runs, as shares of one; None if it does not say."""
    if not (declared := BRANCHES.search(str(equation.source_info.name_stack))):
        return None
    counts = list(map(int, declared[1].split("_")))
    return [count / sum(counts) for count in counts]


def manual_devices(shard_map: JaxprEqn) -> int:
    """How many parts a `shard_map` runs its body on. Along other axes, its shapes stay whole."""
    sizes = shard_map.params["mesh"].shape
    return math.prod(sizes[axis] for axis in shard_map.params["newly_manual_axes"])


def own_flops(equation: JaxprEqn) -> float:
    """Of a matmul, convolution, attention kernel or linear algebra; 0 for JAX's other primitives.

    Raises:
        Uncountable: For an opaque kernel, or a primitive of another library.
    """
    name = equation.primitive.name
    if name == "custom_linear_solve":
        # Its three other jaxprs serve only its derivatives.
        return matmul_flops(equation.params["jaxprs"].solve.jaxpr)
    flops = linear_algebra_flops(equation) if name in LINEAR_ALGEBRA else _product_flops(equation)
    if flops is None:
        raise Uncountable(f"cannot count the FLOPs of {name}")
    # A complex multiply-add is four real ones. An FFT's formula is for complex numbers already.
    is_complex = flops and name != "fft" and _is_complex(equation)
    return 4 * flops if is_complex else flops


def _is_complex(equation: JaxprEqn) -> bool:
    dtypes = (getattr(atom.aval, "dtype", int) for atom in equation.invars)
    return any(jnp.issubdtype(dtype, jnp.complexfloating) for dtype in dtypes)


@functools.cache
def _is_from_jax(primitive: Primitive) -> bool:
    """Whether JAX's core defines it. A primitive does not record its module."""
    modules = (module for name, module in sys.modules.copy().items() if name.startswith("jax._src"))
    return any(value is primitive for module in modules for value in vars(module).copy().values())


def is_opaque(equation: JaxprEqn) -> bool:
    """Whether it is a kernel, or a primitive of another library, which may do any work."""
    # Libraries also have primitives for flags and checks, which make no tensor.
    makes_tensor = any(getattr(var.aval, "shape", ()) for var in equation.outvars)
    is_foreign = makes_tensor and not _is_from_jax(equation.primitive)
    return is_foreign or equation.primitive.name.startswith(_OPAQUE)


def _product_flops(equation: JaxprEqn) -> float | None:
    name, params = equation.primitive.name, equation.params
    if name == "dot_general":
        contracted = (
            type_of(equation.invars[0]).shape[i] for i in params["dimension_numbers"][0][0]
        )
        return 2 * math.prod(type_of(equation.outvars[0]).shape) * math.prod(contracted)
    if name == "conv_general_dilated":
        kernel = type_of(equation.invars[1]).shape
        per_output = math.prod(kernel[axis] for axis in params["dimension_numbers"].rhs_spec[1:])
        # A dilated input is mostly zeros.
        return (
            2 * type_of(equation.outvars[0]).size * per_output / math.prod(params["lhs_dilation"])
        )
    if name.startswith(("dot_product_attention_fwd", "dot_product_attention_bwd")):
        return _cudnn_flops(equation)
    if name == "ragged_dot_general":
        # Each row meets one group's matrix, whichever side holds the groups.
        numbers, (lhs, rhs) = params["ragged_dot_dimension_numbers"], equation.invars[:2]
        (_, contracted), (_, batch) = numbers.dot_dimension_numbers
        shared = {*contracted, *batch, *numbers.rhs_group_dimensions}
        columns = (size for axis, size in enumerate(type_of(rhs).shape) if axis not in shared)
        return 2 * type_of(lhs).size * math.prod(columns)
    if name == "pallas_call" and (steps := LIVE_STEPS.search(str(equation.source_info.name_stack))):
        # The kernel's own matmuls, for each step of its grid that the mask leaves.
        runs = math.prod(params["grid_mapping"].grid) * int(steps[1]) / int(steps[2])
        return runs * matmul_flops(params["jaxpr"])
    return None if is_opaque(equation) else 0


def _cudnn_flops(equation: JaxprEqn) -> float:
    """cuDNN's kernel is opaque: two matmuls forward and five backward, over the mask's area."""
    params = equation.params
    q, k, v = (type_of(var).shape for var in equation.invars[:3])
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


def trips(equation: JaxprEqn) -> float:
    """How often a loop runs its body."""
    if equation.primitive.name == "scan":
        return equation.params["length"]
    if SELDOM_SCOPE in str(equation.source_info.name_stack):
        return 0
    declared = TRIPS.search(str(equation.source_info.name_stack))
    if not declared:
        raise Uncountable("cannot count the work of a while loop with no declared trip count")
    return int(declared[1]) / int(declared[2])


def equation_flops(equation: JaxprEqn, count: Callable[[Jaxpr], float] = matmul_flops) -> float:
    """Its own, or what `count` gives for its jaxprs, as often as they run."""
    name, params = equation.primitive.name, equation.params
    if (own := own_flops(equation)) or name == "custom_linear_solve":
        return own
    inner = list(map(count, jaxprs_in_params(params)))
    if name == "cond":
        shares = branch_shares(equation)
        return sum(a * b for a, b in zip(inner, shares, strict=True)) if shares else max(inner)
    if name == "shard_map":
        return sum(inner) * manual_devices(equation)
    once = math.fsum(inner)
    return once * trips(equation) if name in ("scan", "while") and once else once
