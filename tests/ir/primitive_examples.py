"""Small calls that together use every primitive whose axes the table maps.

An example takes `new`, which makes a random array of a shape, and returns nothing of interest.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax._src.ad_util import add_any_p
from jax._src.core import pvary_p
from jax._src.lax.linalg import geqp3, geqrf
from jax._src.lax.windowed_reductions import _select_and_scatter
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.layout import Layout, with_layout_constraint
from jax.sharding import AxisType, NamedSharding

OF_A_FLOAT = """abs acos acospi asin asinh asinpi atan atanh atanpi bessel_i0e bessel_i1e cbrt ceil
cos cosh cospi digamma erf erf_inv erfc exp exp2 exp2m1 expm1 floor is_finite lgamma log log1p log2
log2p1 logistic neg one_minus_square round rsqrt sign sin sinh sinpi sqrt square tan tanh tanpi"""
OF_TWO_FLOATS = """add atan2 atan2pi complex div eq ge gt igamma igamma_grad_a igammac le lt max min
mul ne nextafter pow rem sub"""
OF_THREE_FLOATS = "betainc clamp fma fmuladd"
OF_AN_INTEGER = "bitwise_not clz population_count"
OF_TWO_INTEGERS = """bitwise_and bitwise_or bitwise_xor mulhi shift_left shift_right_arithmetic
shift_right_logical"""


def integers(x, below=16):
    return (x * below).astype("int32")


def call_each(names, *operands):
    """Those that this version of JAX has."""
    for name in filter(functools.partial(hasattr, lax), names.split()):
        getattr(lax, name)(*operands)


def unary(new):
    call_each(OF_A_FLOAT, new(4))
    call_each(OF_AN_INTEGER, integers(new(4)))


def elementwise(new):
    x, y, z = new(4), new(4), new(4)
    call_each(OF_TWO_FLOATS, x, y)
    call_each(OF_THREE_FLOATS, x, y, z)
    call_each(OF_TWO_INTEGERS, integers(x), integers(y))
    call_each("real imag conj", lax.complex(x, y))
    call_each("acosh", 1 + x)
    call_each("zeta", 2 + x, y)
    call_each("polygamma", jnp.ones(4), x)
    call_each("polynomial", x, [y, z])
    call_each("integer_pow", x, 3)
    call_each("reduce_precision", x, 5, 3)
    call_each("select_n", x > y, y, z)
    for primitive in (add_any_p, lax.eq_to_p, lax.le_to_p, lax.lt_to_p):
        primitive.bind(x, y)


def broadcasting(new):
    lax.mul(new(2, 1, 4), new(2, 6, 1)), lax.clamp(0.3, new(2, 4), 0.6)
    lax.broadcast_in_dim(new(4, 1), (2, 4, 6), (1, 2))
    lax.tile(new(2, 1, 2), (1, 4, 2))
    lax.broadcasted_iota("int32", (2, 4, 6), 1)


def identities(new):
    x, mesh = new(2, 4), jax.make_mesh((1,), ("x",), (AxisType.Auto,))
    checkpoint_name(x, "x"), lax.stop_gradient(x), jnp.copy(x)
    lax.optimization_barrier((x, new(6))), jax.device_put((x, new(6)), jax.memory.Space.Device)
    lax.with_sharding_constraint(x, NamedSharding(mesh, jax.P()))
    with_layout_constraint(x, Layout((0, 1))), pvary_p.bind(x, axes=())
    jax.reshard(x, NamedSharding(jax.make_mesh((1,), ("y",), (AxisType.Explicit,)), jax.P()))


def reshapes(new):
    x = new(2, 4, 6)
    x.reshape(8, 6), x.reshape(2, 2, 2, 6), x.reshape(2, 6, 4), x.transpose(2, 0, 1)
    lax.reshape(x, (6, 8), dimensions=(2, 0, 1)), new(2, 1, 4).squeeze(1)
    lax.bitcast_convert_type(lax.bitcast_convert_type(x, "uint8"), "int32")


def slices(new):
    x, y = new(2, 4, 6), new(2, 4, 6)
    lax.slice(x, (0, 1, 0), (2, 3, 6), (1, 1, 2)), lax.dynamic_slice(x, (1, 1, 0), (2, 2, 6))
    lax.dynamic_update_slice(x, new(2, 1, 6), (0, 2, 0))
    lax.split(x, (2, 4), 2), lax.concatenate([x, y], 1), lax.unstack(x, 1), lax.stack([x, y], 1)
    lax.rev(x, (1,)), lax.pad(x, 0.5, [(0, 0, 0), (1, -1, 0), (0, 0, 1)])


def indexing(new):
    table, ids = new(4, 6), integers(new(2, 4), 4)
    table[ids], table[ids, 2:4], table[:, ids], jnp.take_along_axis(table, ids.T, 1)
    jax.vmap(lambda row, at, new: row.at[at].add(new), (1, 0, 0), 1)(table[:, :2], ids, new(2, 4))
    rows = table.at[ids]
    for update in (rows.add, rows.subtract, rows.multiply, rows.min, rows.max):
        update(new(2, 4, 6))
    table.at[jnp.array([3, 1]), 2:4].set(new(2, 2))


def reductions(new):
    x = new(2, 4, 6)
    for reduce in (lax.reduce_sum, lax.reduce_prod, lax.reduce_max, lax.reduce_min):
        reduce(x, (0, 2))
    lax.reduce_and(x > 0.2, (1,)), lax.reduce_or(x > 0.8, (1,)), lax.reduce_xor(integers(x), (1,))
    x.argmax(1), x.argmin(0), lax.reduce(x, 0.0, lambda a, b: a + b + a * b, (1,))
    call_each("cumsum cumprod cummax cummin cumlogsumexp", x, 1)
    lax.sort((x, new(2, 4, 6)), 1), lax.top_k(x, 6)


def windows(new):
    x, window = new(2, 4, 6, 2), ((1, 2, 1, 1), (1, 1, 2, 1), ((0, 0), (0, 1), (0, 0), (1, -1)))

    def pool(x):
        return lax.reduce_window(x, -jnp.inf, lax.max, *window[:2], "SAME")

    for start, combine in ((0.0, lax.add), (jnp.inf, lax.min), (0.0, lambda a, b: a + b + a * b)):
        lax.reduce_window(x, start, combine, *window)
    y, pullback = jax.vjp(pool, x)
    pullback(y), jax.jvp(pool, (x,), (new(*x.shape),))
    _select_and_scatter(x, lax.ge, *window[:2], ((0, 0), (0, 1), (0, 0), (0, 0)), y, 0.0, lax.add)


def matmuls(new):
    lax.dot_general(new(4, 2, 6, 2), new(2, 2, 8, 4), (((0, 3), (3, 0)), ((1,), (1,))))
    convolve = functools.partial(
        lax.conv_general_dilated,
        window_strides=(1,),
        padding="SAME",
        dimension_numbers=("NWC", "WIO", "CNW"),
    )
    convolve(new(2, 6, 4), new(2, 4, 8))
    convolve(new(2, 6, 4), new(2, 2, 8), feature_group_count=2)
    convolve(new(4, 6, 4), new(2, 4, 8), batch_group_count=2)


def linear_algebra(new):
    x, linalg = new(2, 4, 4), lax.linalg
    positive = x @ x.mT + jnp.eye(4)
    lax.fft(x, "RFFT", (4,)), linalg.cholesky(positive), linalg.eigh(positive)
    for factorize in (linalg.hessenberg, linalg.tridiagonal, linalg.eig, linalg.schur, linalg.lu):
        factorize(positive)
    geqrf(x), geqp3(x, jnp.zeros((2, 4), int))
    linalg.qr(x), linalg.svd(x), linalg.householder_product(x, new(2, 4))
    linalg.triangular_solve(positive, new(2, 4, 2), left_side=True)
    linalg.triangular_solve(positive, new(2, 6, 4))
    linalg.lu_pivots_to_permutation(linalg.lu(x)[1], 4)
    linalg.tridiagonal_solve(new(2, 4), 3 + new(2, 4), new(2, 4), new(2, 4, 2))


def random_keys(new):
    for generator in ("threefry2x32", "rbg", "unsafe_rbg"):
        seeds = integers(new(4), 1000)
        keys = jax.vmap(functools.partial(jax.random.key, impl=generator))(seeds)
        jax.random.wrap_key_data(jax.random.key_data(keys), impl=generator), jax.random.clone(keys)
        jax.vmap(lambda key: (jax.random.split(key), jax.random.bits(key, (2,))))(keys)
        jax.vmap(jax.random.fold_in)(keys, seeds)
        jax.vmap(jax.random.fold_in, (None, 0))(keys[0], seeds)


def attention(new):
    """It needs cuDNN, or a stand-in for it."""
    q, k, v = (new(2, 4, 2, 8).astype("bfloat16") for _ in range(3))
    y, pullback = jax.vjp(
        functools.partial(jax.nn.dot_product_attention, implementation="cudnn"), q, k, v
    )
    pullback(y)


EXAMPLES = [unary, elementwise, broadcasting, identities, reshapes, slices, indexing, reductions]
EXAMPLES += [windows, matmuls, linear_algebra, random_keys, attention]
