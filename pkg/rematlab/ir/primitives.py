"""The table of primitives: for each its kind, its axes, its FLOPs and its effect.

A new primitive is one row. One without a row is opaque: its FLOPs are unknown, and nothing is
assumed of its axes. The table covers JAX 0.10.2 to 0.12.2.
"""

import enum
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from rematlab.ir import axis_rules as axes
from rematlab.ir import flop_rules as flops
from rematlab.ir.axis_rules import AxisMap, AxisRule, Combine
from rematlab.ir.flop_rules import FlopRule
from rematlab.upstream.jaxprs import has_io_effect


class Kind(enum.Enum):
    """What a primitive does."""

    IDENTITY = "gives its operands back, and at most names or places them"
    VIEW = "gives elements of its first operand, each at most once, without work of its own"
    COPY = "repeats, reverses or pads its first operand"
    JOIN = "joins its operands into one array"
    GATHER = "looks up rows of its first operand"
    UPDATE = "overwrites a slice of its first operand"
    SCATTER = "writes, adds or otherwise combines rows into its first operand"
    ELEMENTWISE = "computes each element from the operands' elements at the same place"
    REDUCTION = "reads many elements for each that it gives, as sums, sorts and windows do"
    MATMUL = "is a matmul, a convolution or an attention kernel"
    LINEAR_ALGEBRA = "is a factorization, a solve or a transform"
    RANDOM = "makes random keys or bits"
    ALL_REDUCE = "combines the devices' values in place"
    COLLECTIVE = "sends values between devices, into new buffers"
    CALL = "runs its one body once, on its operands"
    CONTROL_FLOW = "is a loop or a branch"
    CALLBACK = "calls Python"
    OTHER = "is none of these, and has no work but that of the jaxprs in it"
    OPAQUE = "may do any work"


class Effect(enum.Enum):
    """What a primitive does besides computing its results from its operands."""

    PRINTS = enum.auto()
    DOES_IO = enum.auto()
    WRITES_REF = enum.auto()
    READS_DEVICE_INDEX = enum.auto()


@dataclass(frozen=True)
class Traits:
    """A row of the table.

    Attributes:
        axes: None if it cannot be run on pieces, or nobody has said how.
        linear: The operands in which it is linear, all together. The others choose elements.
        linear_in_each: The operands in which it is linear if all the others are fixed.
        accumulates: How a scatter combines rows with its table, if their order does not matter.
        compiles_to_nothing: It speaks only to JAX's transformations.
        is_exact: It chooses among its operands' elements, or changes them in only one possible way.
        is_heavy: It costs much more to compute again than to read. Stored plans count on this.
        is_wrapper: JAX puts it between a saved value and the pullback.
        is_filler: JAX makes with it the results that only another branch of a `cond` has.
        is_inlinable: It is a call with no say in its derivative or in what is saved.
        has_custom_rules: JAX may trace the user's function anew, in place of its body.
    """

    kind: Kind
    axes: AxisRule | None = None
    flops: FlopRule = flops.of_bodies
    effect: Effect | None = None
    linear: slice | None = None
    linear_in_each: slice | None = None
    accumulates: Combine | None = None
    compiles_to_nothing: bool = False
    is_exact: bool = False
    is_heavy: bool = False
    is_wrapper: bool = False
    is_filler: bool = False
    is_inlinable: bool = False
    has_custom_rules: bool = False

    @property
    def only_moves(self) -> bool:
        """Whether its results hold its operands' elements as they are."""
        return self.kind in _MOVING


_MOVING = (Kind.IDENTITY, Kind.VIEW, Kind.COPY, Kind.JOIN, Kind.GATHER, Kind.UPDATE)
_ALL = slice(None)
TABLE: dict[str, Traits] = {}


def _row(names: str, *columns: Any, **more: Any) -> None:
    TABLE.update(dict.fromkeys(names.split(), Traits(*columns, **more)))


_row("name stop_gradient", Kind.IDENTITY, axes.identity, linear=_ALL, compiles_to_nothing=True)
_row("copy pvary random_clone", Kind.IDENTITY, axes.identity, linear=_ALL)
_row("sharding_constraint layout_constraint reshard", Kind.IDENTITY, axes.identity, linear=_ALL)
_row("device_put optimization_barrier", Kind.IDENTITY, axes.identity, linear=_ALL, is_wrapper=True)

_row("reshape", Kind.VIEW, axes.reshape, linear=_ALL)
_row("squeeze", Kind.VIEW, axes.dropping("dimensions"), linear=_ALL)
_row("transpose", Kind.VIEW, axes.transpose, linear=_ALL)
_row("slice", Kind.VIEW, axes.whole_axes("limit_indices"), linear=_ALL)
_row("dynamic_slice", Kind.VIEW, axes.whole_axes("slice_sizes"), linear=slice(1))
_row("split", Kind.VIEW, axes.all_but("axis"), linear=_ALL)
_row("unstack", Kind.VIEW, axes.dropping("axis"), linear=_ALL)
_row("get freeze", Kind.VIEW)
_row("broadcast_in_dim", Kind.COPY, axes.broadcast, linear=_ALL, is_filler=True)
_row("tile", Kind.COPY, axes.tile, linear=_ALL)
_row("rev", Kind.COPY, axes.all_but("dimensions"), linear=_ALL)
_row("pad", Kind.COPY, axes.pad, linear=_ALL)
_row("concatenate", Kind.JOIN, axes.all_but("dimension"), linear=_ALL)
_row("stack", Kind.JOIN, axes.stack, linear=_ALL)
_row("gather", Kind.GATHER, axes.gather)
_row("dynamic_update_slice", Kind.UPDATE, axes.whole_axes(), linear=slice(2))
_row(
    "scatter-add scatter-sub",
    Kind.SCATTER,
    axes.scatter,
    linear=slice(0, 3, 2),
    accumulates=Combine.SUM,
)
_row("scatter-min", Kind.SCATTER, axes.scatter, accumulates=Combine.MIN)
_row("scatter-max", Kind.SCATTER, axes.scatter, accumulates=Combine.MAX)
_row("scatter scatter-mul", Kind.SCATTER, axes.scatter)
_row("swap addupdate", Kind.OTHER, effect=Effect.WRITES_REF)

_row("add add_any sub neg convert_element_type", Kind.ELEMENTWISE, axes.elementwise, linear=_ALL)
_row("select_n", Kind.ELEMENTWISE, axes.elementwise, linear=slice(1, None))
_row("mul", Kind.ELEMENTWISE, axes.elementwise, linear_in_each=_ALL)
_row("div", Kind.ELEMENTWISE, axes.elementwise, linear_in_each=slice(1))
_row("reduce_precision", Kind.ELEMENTWISE, axes.elementwise, is_wrapper=True)
_row(
    """abs acos acosh acospi and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e
    bessel_i1e cbrt ceil clamp clz complex conj cos cosh cospi digamma eq eq_to erf erf_inv erfc
    exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma igamma_grad_a igammac imag integer_pow
    is_finite le le_to lgamma log log1p log2 log2p1 logistic lt lt_to max min mulhi ne nextafter
    not one_minus_square or polygamma polynomial population_count pow real rem round rsqrt
    regularized_incomplete_beta shift_left shift_right_arithmetic shift_right_logical sign sin sinh
    sinpi sqrt square tan tanh tanpi xor zeta""",
    Kind.ELEMENTWISE,
    axes.elementwise,
)
_row("bitcast_convert_type", Kind.OTHER, axes.leading)
_row("iota", Kind.OTHER, axes.iota)
_row("empty empty2", Kind.OTHER, is_filler=True)

_row("reduce_sum", Kind.REDUCTION, axes.dropping("axes", Combine.SUM), linear=_ALL)
_row("reduce_prod", Kind.REDUCTION, axes.dropping("axes", Combine.PRODUCT))
_row("reduce_max", Kind.REDUCTION, axes.dropping("axes", Combine.MAX))
_row("reduce_min", Kind.REDUCTION, axes.dropping("axes", Combine.MIN))
_row("reduce_and", Kind.REDUCTION, axes.dropping("axes", Combine.AND))
_row("reduce_or", Kind.REDUCTION, axes.dropping("axes", Combine.OR))
_row("reduce_xor", Kind.REDUCTION, axes.dropping("axes", Combine.XOR))
_row("argmax argmin", Kind.REDUCTION, axes.dropping("axes"))
_row("reduce", Kind.REDUCTION, axes.dropping("dimensions"))
_row("cumsum", Kind.REDUCTION, axes.all_but("axis"), linear=_ALL)
_row("cumprod cummax cummin cumlogsumexp top_k", Kind.REDUCTION, axes.all_but("axis"))
_row("sort", Kind.REDUCTION, axes.all_but("dimension"))
_row("approx_top_k", Kind.REDUCTION)
_row(
    """reduce_window reduce_window_max reduce_window_min reduce_window_sum select_and_gather_add
    select_and_scatter select_and_scatter_add""",
    Kind.REDUCTION,
    axes.window,
)

_row("dot_general", Kind.MATMUL, axes.matmul, flops.matmul, is_heavy=True, linear_in_each=_ALL)
_row("ragged_dot_general", Kind.MATMUL, None, flops.ragged_matmul, is_heavy=True)
_row("conv_general_dilated", Kind.MATMUL, axes.convolution, flops.convolution, is_heavy=True)
_row(
    """dot_product_attention_fwd dot_product_attention_fwd_wrapper dot_product_attention_bwd
    dot_product_attention_bwd_wrapper""",
    Kind.MATMUL,
    axes.attention,
    flops.attention,
    is_heavy=True,
)

_row("fft", Kind.LINEAR_ALGEBRA, axes.fft, flops.fft, is_heavy=True)
_row("cholesky", Kind.LINEAR_ALGEBRA, axes.batched(2), flops.cubic(1 / 3))
_row("eigh", Kind.LINEAR_ALGEBRA, axes.batched(2), flops.cubic(9))
_row("hessenberg", Kind.LINEAR_ALGEBRA, axes.batched(2), flops.cubic(10 / 3))
_row("tridiagonal", Kind.LINEAR_ALGEBRA, axes.batched(2), flops.cubic(4 / 3))
_row("eig schur", Kind.LINEAR_ALGEBRA, axes.batched(2), flops.schur)
_row("geqp3 geqrf", Kind.LINEAR_ALGEBRA, axes.batched(2), flops.reflections)
_row("householder_product", Kind.LINEAR_ALGEBRA, axes.batched(2), flops.householder_product)
_row("lu", Kind.LINEAR_ALGEBRA, axes.batched(2), flops.lu)
_row("lu_pivots_to_permutation", Kind.OTHER, axes.batched(1))
_row("qr", Kind.LINEAR_ALGEBRA, axes.batched(2), flops.qr)
_row("svd", Kind.LINEAR_ALGEBRA, axes.batched(2), flops.svd)
_row("triangular_solve", Kind.LINEAR_ALGEBRA, axes.triangular_solve, flops.triangular_solve)
_row("tridiagonal_solve", Kind.LINEAR_ALGEBRA, axes.batched(1), flops.tridiagonal_solve)
_row("cholesky_update ormqr symmetric_product", Kind.LINEAR_ALGEBRA, None, flops.uncountable)

_row("random_bits", Kind.RANDOM, axes.each_key("key<rbg>", "key<urbg>"))
_row("random_split random_fold_in", Kind.RANDOM, axes.each_key("key<urbg>"))
_row("random_seed random_wrap random_unwrap", Kind.RANDOM, axes.leading)
_row(
    """iota_2x32_shape philox2x32 philox4x32 random_gamma random_gamma_grad random_poisson
    rng_bit_generator rng_uniform threefry2x32 threefry4x32""",
    Kind.RANDOM,
)

_row("psum psum_invariant", Kind.ALL_REDUCE, linear=_ALL)
_row("unreduced_psum pmax pmin", Kind.ALL_REDUCE)
_row(
    """all_gather all_gather_invariant all_gather_reduced all_to_all ppermute reduce_scatter
    unreduced_reduce_scatter""",
    Kind.COLLECTIVE,
)
_row("axis_index", Kind.OTHER, effect=Effect.READS_DEVICE_INDEX)
_row("shard_map", Kind.OTHER, None, flops.on_each_device)

# JAX 0.11.2 names `closed_call` `eval_jaxpr`.
_row("jit closed_call eval_jaxpr", Kind.CALL, is_inlinable=True)
_row("remat2", Kind.CALL)
_row("custom_jvp_call custom_vjp_call", Kind.CALL, has_custom_rules=True)
_row("custom_linear_solve", Kind.OTHER, None, flops.linear_solve, has_custom_rules=True)
_row("custom_lin custom_partitioning custom_vmap_call", Kind.OTHER, has_custom_rules=True)
_row("scan while", Kind.CONTROL_FLOW, None, flops.loop, is_heavy=True)
_row("cond", Kind.CONTROL_FLOW, None, flops.branches)

_row("debug_callback debug_print", Kind.CALLBACK, effect=Effect.PRINTS)
_row("io_callback", Kind.CALLBACK, effect=Effect.DOES_IO)
_row("pure_callback buffer_callback", Kind.CALLBACK)

_row("pallas_call", Kind.OPAQUE, None, flops.pallas_kernel, is_heavy=True)
_row(
    """ffi_call dot_product_attention_fp8_fwd dot_product_attention_fp8_fwd_wrapper
    dot_product_attention_fp8_bwd dot_product_attention_fp8_bwd_wrapper""",
    Kind.OPAQUE,
    None,
    flops.uncountable,
    is_heavy=True,
)
_row(
    """call_exported call_hi_primitive call_hi_primitive_linearized core_map mpmd_map scaled_dot
    scaled_matmul scaled_matmul_wrapper""",
    Kind.OPAQUE,
    None,
    flops.uncountable,
)

# Rarer ones, of which we know only that they have no FLOPs of their own.
_row(
    """accum_grad_in_ref after_all all_gather_done all_gather_reduced_start all_gather_start
    all_to_all_done all_to_all_start broadcast_to call check composite compute_on compute_on_done
    create_linear create_token cudnn_fusion dynamic_update_slice_async_done
    dynamic_update_slice_async_start empty_ref from_edtype linear_call
    masked_load masked_swap new_ref pbroadcast pbroadcast_done pbroadcast_dynamic pbroadcast_start
    pin pmax_scatter pmin_scatter ppermute_done ppermute_start precv preduced program_order
    psum_done psum_invariant_start psum_start pxor ragged_all_to_all raw_bits reciprocal
    reduce_scatter_done reduce_scatter_start reduced_vary_cast reduced_vary_cast_p relayout
    remat_opt run_scoped run_state shard_alike stage tie to_edtype unpin unreachable unreduced_pmax
    unreduced_pmin unreduced_psum_start unreduced_reduce_scatter_start vary_unreduced_cast
    vary_unreduced_cast_p with_memory_space_constraint xla_metadata_call xla_metadata_value
    zeros_like""",
    Kind.OTHER,
)

_EXACT = """abs clamp convert_element_type cummax cummin max min neg reduce_max reduce_min
    reduce_precision reduce_window_max reduce_window_min scatter scatter-max scatter-min select_n
    sort top_k"""
TABLE |= {name: replace(TABLE[name], is_exact=True) for name in _EXACT.split()}

_OPAQUE, _ON_SCALARS = Traits(Kind.OPAQUE, None, flops.uncountable), Traits(Kind.OTHER)


def traits_of(equation: JaxprEqn) -> Traits:
    """The row of an equation's primitive."""
    if traits := TABLE.get(equation.primitive.name):
        return traits
    # Libraries also have primitives for flags and checks, which make no tensor.
    makes_tensor = any(getattr(var.aval, "shape", ()) for var in equation.outvars)
    return _OPAQUE if makes_tensor else _ON_SCALARS


def kind_of(equation: JaxprEqn) -> Kind:
    """What an equation's primitive does."""
    return traits_of(equation).kind


def axis_maps(equation: JaxprEqn) -> list[AxisMap]:
    """The axes along which an equation can be run on pieces."""
    rule = traits_of(equation).axes
    return list(rule(equation)) if rule else []


def has_state(equation: JaxprEqn) -> bool:
    """Whether it holds an `io_callback`, which `jax.checkpoint` refuses, or a mutable array."""
    atoms = (*equation.invars, *equation.outvars)
    return has_io_effect(equation) or any(isinstance(x.aval, jax.ref.AbstractRef) for x in atoms)
