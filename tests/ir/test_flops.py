"""Counting on any primitive and dtype that JAX accepts: a figure from a formula, or none."""

import functools
from types import SimpleNamespace
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback, sparse
from jax.experimental import pallas as pl
from jax.extend.core import Primitive, primitives

import rematlab
from rematlab.analysis.compiler import compile_traced
from rematlab.analysis.estimate.fusion import fused
from rematlab.analysis.estimate.graph import graph_of
from rematlab.analysis.estimate.memory import peak
from rematlab.analysis.jaxpr_counts import JaxprCounts
from rematlab.analysis.roofline import Rates, resource_times
from rematlab.analysis.step import kernels_of
from rematlab.ir.flop_rules import Uncountable
from rematlab.ir.flops import matmul_flops
from rematlab.ir.primitives import TABLE
from rematlab.ir.pruning import live
from rematlab.ir.sizes import array_bytes, closed_over_bytes

N = 12
MATMUL = 2 * N**3
# A second is one FLOP, and nothing else takes time.
FLOPS_ONLY = Rates({2: 1, 4: 1}, 1e30, 1e30, 0)


def shape(*sizes, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(sizes, dtype)


SQUARE, TALL = shape(N, N), shape(3 * N, N)


def jaxpr_of(function, *shapes):
    return live(jax.jit(function).trace(*shapes).jaxpr)


@pytest.mark.parametrize(
    ("function", "operand", "flops"),
    [
        (jnp.linalg.cholesky, SQUARE, N**3 / 3),
        (jnp.linalg.cholesky, shape(5, N, N, dtype=jnp.complex64), 5 * 4 * N**3 / 3),
        (lax.linalg.lu, SQUARE, 2 * N**3 / 3),
        (jnp.linalg.eigh, SQUARE, 9 * N**3),
        (jnp.linalg.eigvals, SQUARE, 10 * N**3),
        (jnp.linalg.qr, SQUARE, 8 * N**3 / 3),
        (jnp.linalg.qr, TALL, 4 * N**2 * (3 * N - N / 3)),
        (jnp.linalg.svdvals, SQUARE, 8 * N**3 / 3),
        (functools.partial(jnp.linalg.svd, full_matrices=False), TALL, (14 * 3 + 8) * N**3),
        (lambda a: lax.linalg.triangular_solve(a[:N], a), TALL, 3 * N * N**2),
        (lambda a: jnp.linalg.solve(a, a[0]), SQUARE, 2 * N**3 / 3 + 2 * N**2),
        (jnp.fft.fft, shape(3, 64, dtype=jnp.complex64), 3 * 5 * 64 * 6),
        (jnp.fft.rfft2, shape(8, 8), 2.5 * 64 * 6),
        (jnp.fft.irfft, shape(33, dtype=jnp.complex64), 2.5 * 64 * 6),
        (lambda a: a @ a, shape(N, N, dtype=jnp.complex64), 4 * MATMUL),
    ],
)
def test_linear_algebra_has_its_textbook_count_and_takes_that_time(function, operand, flops):
    jaxpr = jaxpr_of(function, operand)
    assert matmul_flops(jaxpr) == pytest.approx(flops)
    assert resource_times(jaxpr, FLOPS_ONLY).step_s == pytest.approx(flops)


def custom_solve(x):
    return lax.custom_linear_solve(lambda v: x @ x @ v, x, lambda _, b: x @ b, symmetric=True)


def custom_root(x):
    return lax.custom_root(lambda y: y - x, x, lambda _, y: y @ y, lambda _, y: y)


def linear_call(x):
    return jax.custom_derivatives.linear_call(jnp.matmul, jnp.matmul, jnp.ones((N, N)), x)


def in_dtype(dtype):
    def product(x):
        narrow = lax.stop_gradient(x).astype(dtype)
        return x * lax.dot(narrow, narrow, preferred_element_type=jnp.float32)

    return product


def with_keys(x):
    def trip(key, row):
        key, own = jax.random.split(key)
        return key, row * jax.random.normal(own, row.shape)

    return lax.scan(trip, jax.random.key(0), x @ x)[1]


def with_a_dtype_of_flax(x):
    scale = lax.convert_element_type(lax.stop_gradient(x), nn.fp8_ops.fp32_max_grad)
    return x @ lax.convert_element_type(lax.optimization_barrier(scale), jnp.float32)


def with_float0(x):
    none = jax.grad(lambda ids: x[ids].sum(), allow_int=True)(jnp.arange(3))
    return jax.jit(lambda x, _: x @ x)(x, none)


def with_a_ref(x):
    ref = jax.new_ref(x)

    def trip(_, index):
        ref[index] += ref[0]
        return None, None

    lax.scan(trip, None, jnp.arange(N))
    ref[...] = ref[...] @ x
    return jax.ref.freeze(ref)


def with_a_token(x):
    carry = lax.create_token(), jnp.zeros(N)
    # An older JAX's loops carry no token.
    if jax.__version_info__ >= (0, 11):
        carry, _ = lax.scan(lambda c, _: ((lax.after_all(c[0]), c[1] + 1), None), carry, length=1)
    return x @ x + lax.optimization_barrier(carry)[1]


def with_prints(x):
    jax.debug.print("{}", x)
    io_callback(print, None, lax.stop_gradient(x), ordered=True)
    return x @ x


def with_empty_arrays(x):
    nothing = lax.conv(x[None, None], x[:0, None, None, :1], (1, 1), "SAME").sum()
    unchanged, _ = lax.scan(lambda x, row: (x @ x, row), x, x[:0])
    return unchanged @ x + x[:, :0] @ x[:0] + nothing + jnp.linalg.cholesky(x[:0, :0]).sum()


def with_reducers(x):
    whole = lax.stop_gradient(x)
    ordered = jnp.sort(whole).at[0].max(1.0) + lax.reduce(whole, 1.0, jnp.hypot, (0, 1))
    return x @ (ordered + lax.reduce_window(whole, 0.0, jnp.hypot, (2, 2), (1, 1), "SAME"))


def with_a_while(x):
    return x * lax.while_loop(lambda y: y.sum() < 1, lambda y: y @ y, lax.stop_gradient(x))


def with_an_elementwise_while(x):
    return x @ lax.while_loop(lambda y: y.sum() < 1, jnp.exp, lax.stop_gradient(x))


def with_a_callback(x):
    return x @ jax.pure_callback(np.sin, SQUARE, lax.stop_gradient(x))


def with_pallas(x):
    def ones(out):
        out[...] = jnp.ones_like(out)

    return x @ pl.pallas_call(ones, SQUARE)()


def with_ffi(x):
    jax.ffi.ffi_call("log", (), has_side_effect=True)()
    return x @ jax.ffi.ffi_call("kernel", SQUARE)(lax.stop_gradient(x))


FOREIGN = Primitive("of_another_library")
FOREIGN.def_abstract_eval(lambda x: x)


class Case(NamedTuple):
    """A function of one square matrix, and its matmuls; None if they cannot be known."""

    function: object
    matmuls: int | None
    has_time: bool = True


CASES = {
    "custom_linear_solve": Case(custom_solve, 1),
    "custom_root": Case(custom_root, 1),
    "linear_call": Case(linear_call, 1),
    **{name: Case(in_dtype(name), 1) for name in ("int8", "int4", "float8_e4m3fn", "bool")},
    "keys": Case(with_keys, 1),
    "extended dtype": Case(with_a_dtype_of_flax, 1),
    "float0": Case(with_float0, 1),
    "ref": Case(with_a_ref, 1),
    "token": Case(with_a_token, 1),
    "prints": Case(with_prints, 1),
    "empty": Case(with_empty_arrays, 1),
    "reducers": Case(with_reducers, 1),
    "cond": Case(lambda x: lax.cond(x[0, 0] > 0, lambda: x @ x @ x, lambda: x), 2),
    "elementwise while": Case(with_an_elementwise_while, 1, has_time=False),
    "callback": Case(with_a_callback, 1, has_time=False),
    "while": Case(with_a_while, None, has_time=False),
    "cg": Case(lambda x: jax.scipy.sparse.linalg.cg(x, x)[0], None, has_time=False),
    "pallas": Case(with_pallas, None, has_time=False),
    "ffi": Case(with_ffi, None, has_time=False),
    "sparse": Case(lambda x: sparse.eye(N) @ x, None, has_time=False),
    "foreign": Case(lambda x: x * FOREIGN.bind(lax.stop_gradient(x)), None, has_time=False),
}


@pytest.mark.parametrize("name", CASES)
def test_flops_and_time_are_right_or_unknown(name):
    function, matmuls, has_time = CASES[name]
    reading = JaxprCounts(jax.jit(function).trace(SQUARE))
    assert reading.flops == (matmuls and matmuls * MATMUL)
    if has_time:
        assert resource_times(reading.jaxpr, FLOPS_ONLY).step_s == pytest.approx(reading.flops)
    else:
        with pytest.raises(Uncountable):
            resource_times(reading.jaxpr, FLOPS_ONLY)


@pytest.mark.parametrize("name", CASES)
def test_any_gradient_has_its_saved_bytes_and_an_estimate(name):
    def loss(x):
        return jnp.exp(CASES[name].function(jnp.sin(x))).sum()

    reading = JaxprCounts(jax.jit(jax.grad(loss)).trace(SQUARE))
    saved = {row["name"]: row["bytes"] for row in reading.forward.saved()}
    assert saved["(exp)"] == saved["(cos)"] == reading.forward.gradient_bytes == 4 * N * N
    assert all(wrap.frees_bytes > 0 for wrap in reading.wraps(None, 1))
    assert not reading.donation_warnings()
    assert (
        resource_times(reading.jaxpr, Rates({4: 1e30}, 1, 1, 0), at_least=True).step_s
        >= 2 * 4 * N * N
    )
    assert peak(fused(graph_of(reading.jaxpr, at_least=True))).argument_bytes == 2 * 4 * N * N


def test_a_token_or_a_ref_among_the_arguments_is_no_undonated_state():
    def step(token, ref, w):
        ref[...] += 1
        return lax.after_all(token), w - jax.grad(lambda w: jnp.sin(w).sum())(w)

    found = rematlab.inspect(step, lax.create_token(), jax.new_ref(jnp.zeros((N, N))), SQUARE)
    (warning,) = found.warnings
    assert f"{4 * N * N} B of it is held twice" in warning


def test_each_examples_gradient_through_a_solve_is_planned():
    def loss(a, b):
        return jnp.sin(jnp.linalg.solve(a, b)).sum()

    a, b = 2 * jnp.eye(3) + 0.5, jnp.arange(12.0).reshape(2, 3, 2)
    ours, plain = (jax.vmap(jax.grad(f), (None, 0)) for f in (rematlab.checkpoint(loss), loss))
    np.testing.assert_allclose(rematlab.jit(ours)(a, b), jax.jit(plain)(a, b), rtol=1e-5)


@pytest.mark.parametrize(
    "dtype",
    ["bool", "int4", "int8", "float8_e5m2", "bfloat16", "complex64", "threefry2x32", "rbg", "flax"],
)
def test_an_array_has_the_size_that_the_compiler_gives_it(dtype):
    if dtype in ("threefry2x32", "rbg"):
        dtype = jax.random.key(0, impl=dtype).dtype
    array = shape(64, dtype=nn.fp8_ops.fp32_max_grad if dtype == "flax" else dtype)
    compiled = jax.jit(lambda _: 0, keep_unused=True).lower(array).compile()
    assert array_bytes(array) == compiled.memory_analysis().argument_size_in_bytes


def test_jaxs_closed_call_is_known_under_its_name_in_this_version():
    assert TABLE[primitives.closed_call_p.name].is_inlinable


@pytest.mark.parametrize("remat3", [False, True])
def test_recomputed_flops_count_under_either_of_jaxs_checkpoints(remat3):
    def loss(w, x):
        for _ in range(2):
            x = jax.checkpoint(lambda x: jnp.tanh(x @ w))(x)
        return x.sum()

    before = jax.config.jax_remat3
    jax.config.update("jax_remat3", remat3)
    try:
        reading = JaxprCounts(jax.jit(jax.value_and_grad(loss, (0, 1))).trace(SQUARE, SQUARE))
    finally:
        jax.config.update("jax_remat3", before)
    # Each layer runs forward twice, and has two matmuls backward.
    assert reading.flops == 2 * 4 * MATMUL
    assert [row["bytes"] for row in reading.forward.saved()] == [4 * N * N]


@pytest.mark.parametrize("kind", [np.asarray, jnp.asarray])
def test_a_closed_over_array_is_in_the_peak_once(kind):
    table, unused = (
        kind(np.arange(size**2, dtype="float32").reshape(size, -1)) for size in (256, 99)
    )

    def step(x):
        _ = x.sum() * unused
        return jax.jit(lambda x: x @ table)(jnp.tanh(x @ table))

    traced = jax.jit(step).trace(shape(1, 256))
    assert closed_over_bytes(traced.jaxpr) == table.nbytes
    own = {"traced": traced, "jaxpr": live(traced.jaxpr), "target": None}
    estimated = kernels_of(SimpleNamespace(**own, argument_shardings=list))
    for peak_bytes in (compile_traced(traced).peak_bytes, peak(estimated).bytes):
        assert peak_bytes == pytest.approx(table.nbytes, rel=0.02)


def test_saved_bytes_under_a_partly_manual_shard_map_are_those_of_the_whole_array():
    mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 2), ("manual", "auto"))
    gradient = jax.grad(lambda x: jnp.sin(x).sum())
    split = {"in_specs": jax.P("manual"), "out_specs": jax.P("manual")}
    step = jax.shard_map(gradient, mesh=mesh, axis_names={"manual"}, **split)
    (cosine,) = JaxprCounts(jax.jit(step).trace(SQUARE)).forward.saved()
    assert cosine["bytes"] == 4 * N * N


def test_what_an_all_gather_makes_takes_memory():
    mesh = jax.sharding.AbstractMesh((8,), ("data",), (jax.sharding.AxisType.Auto,))

    @jax.shard_map(mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))
    def step(rows):
        return rows @ lax.all_gather(rows, "data", tiled=True)

    graph = graph_of(jaxpr_of(step, shape(64, 64)), [jax.NamedSharding(mesh, jax.P("data"))])
    assert peak(fused(graph)).temp_bytes == 4 * 64 * 64
