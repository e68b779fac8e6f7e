import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental.pallas.ops.tpu import splash_attention as library

from rematlab import Context
from rematlab.analysis.absent import tracing_for
from rematlab.ir.flop_rules import Uncountable
from rematlab.ir.flops import equation_flops, matmul_flops
from rematlab.ir.jaxprs import equations
from rematlab.ir.pruning import live
from rematlab.ir.scopes import SPLASH_SCOPE
from rematlab.kernels import hardware, splash
from rematlab.kernels.attention import attention
from rematlab.kernels.tiles import Pattern
from rematlab.models.build import workload_of
from rematlab.remat.stack import as_plan
from rematlab.spec.layout import Layout
from rematlab.spec.target import resolve_target
from rematlab.train.mesh import ABSTRACT_DEVICE, make_mesh
from rematlab.train.step import TrainStep
from tests.helpers import TENSOR_2, TINY_LLAMA, cell, distance, under_mesh

MODEL = TINY_LLAMA | {"width": 64, "layers": 2, "dropout": 0}


def allowed(queries, keys, pattern):
    ages = np.arange(queries)[:, None] - np.arange(keys)
    return (ages >= 0) & (ages < (pattern.window or 2**30)) | (not pattern.causal)


def plain(q, k, v, pattern):
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / np.sqrt(q.shape[3])
    weights = jax.nn.softmax(scores, where=allowed(q.shape[1], k.shape[1], pattern))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v)


def both_ways(function, q, k, v, d_out):
    out, pullback = jax.vjp(function, q, k, v)
    return out, *pullback(d_out)


def arrays(batch, queries, keys, heads, kv_heads, value_width=16):
    normal = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    q, d_out = (normal((batch, queries, heads, width)) for width in (16, value_width))
    k, v = (normal((batch, keys, kv_heads, width)) for width in (16, value_width))
    return q, k, v, d_out


def assert_equals_plain_attention(pattern, inputs):
    ours = functools.partial(splash.splash_attention, pattern=pattern, interpret=True)
    run = jax.jit(both_ways, static_argnums=0)
    results = run(ours, *inputs)
    expected = run(functools.partial(plain, pattern=pattern), *inputs)
    assert max(map(distance, results, expected)) < 1e-5
    return results


@pytest.mark.parametrize(
    ("pattern", "sizes"),
    [
        (Pattern(causal=True), (2, 384, 384, 4, 2)),
        (Pattern(causal=True, window=130), (1, 640, 640, 2, 1)),
        (Pattern(), (1, 256, 384, 2, 2, 32)),
    ],
)
def test_values_and_gradients_equal_plain_attention(monkeypatch, pattern, sizes):
    monkeypatch.setattr(splash, "BLOCK", 128)
    assert_equals_plain_attention(pattern, arrays(*sizes))


def test_each_device_takes_its_own_examples_and_heads():
    # One key head, which both devices of a tensor need.
    with under_mesh(make_mesh(4, TENSOR_2)):
        out, *_ = assert_equals_plain_attention(Pattern(causal=True), arrays(2, 128, 128, 4, 1))
    assert out.sharding.shard_shape(out.shape) == (1, 128, 2, 16)


@given(st.integers(1, 6), st.sampled_from([1, 2, 3]), st.none() | st.integers(1, 20))
@settings(max_examples=100)
def test_a_schedule_visits_just_the_blocks_that_the_mask_leaves(blocks, size, window):
    length, pattern = blocks * size, Pattern(True, window)
    expected = allowed(length, length, pattern).reshape(blocks, size, blocks, size).any((1, 3))
    by_query, by_key = splash.schedules(splash.Problem(pattern, length, length, size, size))
    for row in range(blocks):
        assert list(by_query.fetch[row, by_query.is_live[row]]) == list(*expected[row].nonzero())
        assert list(by_key.fetch[by_key.is_live[:, row], row]) == list(*expected[:, row].nonzero())
    assert all(0 <= one.fetch.min() <= one.fetch.max() < blocks for one in (by_query, by_key))


def traced(function, length=2048, dtype="bfloat16", head_dim=128, target="tpu"):
    x = jax.ShapeDtypeStruct((2, length, 4, head_dim), dtype)
    with tracing_for(target):
        return live(jax.make_jaxpr(both_ways, 0)(function, x, x, x, x))


def kernels_in(jaxpr):
    return [one for one in equations(jaxpr) if one.primitive.name == "pallas_call"]


@pytest.mark.parametrize(
    ("pattern", "target", "block", "blocks"),
    [
        (Pattern(), "tpu", 512, 16),
        (Pattern(causal=True), "tpu-v5e", 512, 10),
        (Pattern(causal=True, window=513), "tpu", 512, 7),
        (Pattern(causal=True), "tpu-v6e", 1024, 3),
    ],
)
def test_flops_are_those_of_the_blocks_that_the_mask_leaves(pattern, target, block, blocks):
    target = target if target == "tpu" else resolve_target(target)
    jaxpr = traced(functools.partial(attention, pattern=pattern), target=target)
    matmul = 2 * (2 * 4) * blocks * block * block * 128
    # Forward: scores and output. Each backward kernel redoes scores and finds d_weights.
    assert list(map(equation_flops, kernels_in(jaxpr))) == [2 * matmul, 4 * matmul, 3 * matmul]
    assert matmul_flops(jaxpr) == 9 * matmul
    assert all(SPLASH_SCOPE in str(one.source_info.name_stack) for one in kernels_in(jaxpr))


def test_a_splash_kernel_with_an_unknown_mask_is_not_counted():
    kernel = library.make_splash_mha_single_device(
        library.MultiHeadMask([library.CausalMask((256, 256))])
    )
    with pytest.raises(Uncountable):
        matmul_flops(jax.make_jaxpr(kernel)(*[jnp.ones((1, 256, 128))] * 3).jaxpr)


def test_saving_context_skips_the_forward_kernel():
    kernel = functools.partial(attention, pattern=Pattern(causal=True))
    policy = jax.checkpoint_policies.save_only_these_names("context")
    assert len(kernels_in(traced(jax.checkpoint(kernel, policy=policy)))) == 3
    assert len(kernels_in(traced(jax.checkpoint(kernel)))) == 4


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({"pattern": Pattern(rate=0.1), "bits": np.zeros((2, 4, 128, 1), np.uint32)}, {}),
        ({"mask_bqk": jnp.ones((2, 128, 128), bool)}, {}),
        ({}, {"length": 197}),
        ({}, {"head_dim": 20}),
        ({}, {"dtype": "float16"}),
        ({}, {"target": None}),
    ],
)
def test_the_blockwise_kernel_takes_what_splash_does_not(options, sizes):
    kernel = functools.partial(attention, **{"pattern": Pattern()} | options)
    assert not kernels_in(traced(kernel, **{"length": 128} | sizes))


@pytest.mark.parametrize(("kernels", "count"), [("fused_attention", 1), ("reference", 0)])
def test_stock_layers_get_the_kernel_only_with_fused_attention(kernels, count):
    workload = workload_of(cell(MODEL, seq_len=128, kernels=kernels))
    (stack,) = jax.eval_shape(workload.init, jax.random.key(0))["stacks"]
    layer = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), stack)
    x = jnp.ones((1, 128, 64))
    with tracing_for("tpu"):
        block = jax.make_jaxpr(workload.stacks[0].block)(layer, x, None, Context())
    assert len(kernels_in(block.jaxpr)) == count


def test_a_jitted_function_is_traced_anew_for_another_target():
    kernel = jax.jit(functools.partial(attention, pattern=Pattern(causal=True)))
    counts = [len(kernels_in(traced(kernel, 128, target=one))) for one in (None, "tpu", None)]
    assert counts == [0, 3, 0]


def test_a_step_on_the_cpu_of_a_tpu_host_runs_no_tpu_kernel(monkeypatch):
    cpu = jax.devices()[0]
    tpu = type("Tpu", (), {"platform": "tpu", "device_kind": "TPU v4"})
    monkeypatch.setattr(hardware.jax, "devices", lambda _=None: [tpu])
    kernel = functools.partial(attention, pattern=Pattern(causal=True))
    assert kernels_in(traced(kernel, 128, target=None))
    with jax.default_device(cpu):
        assert not kernels_in(traced(kernel, 128, target=None))


@pytest.mark.parametrize(
    ("sharding", "mesh", "plan", "share", "count"),
    [
        ("dp", (1, 8, 1), {"save": ["context"]}, (2, 4), 3),
        ("shard_map", (1, 8, 1), {"microbatches": 2}, (1, 4), 4),
        ("fsdp", (1, 8, 1), {"offload": ["context"]}, (2, 4), 3),
        ("hsdp", (2, 4, 1), {"save": ["context"], "microbatches": 2}, (1, 4), 3),
        ("fsdp_tp", (1, 4, 2), {}, (4, 2), 4),
    ],
)
def test_a_step_lowers_for_an_absent_tpu(sharding, mesh, plan, share, count):
    workload = workload_of(cell(MODEL, seq_len=256, dtype="bfloat16"))
    batch = jax.eval_shape(lambda: workload.sample_batch(jax.random.key(0), 16))
    _, data, tensor = mesh
    layout = Layout(
        devices=8, sharding=sharding, tensor_parallel=tensor, devices_per_host=data * tensor
    )
    mesh = make_mesh([ABSTRACT_DEVICE] * 8, layout)
    with tracing_for("tpu"):
        plan = as_plan("full").replace(**plan)
        step = TrainStep(workload, optax.sgd(0.1), plan, mesh, layout).trace(batch)
    text = step.lower(lowering_platforms=("tpu",)).as_text()
    calls = [line for line in text.splitlines() if "@tpu_custom_call" in line]
    assert len(calls) == len(kernels_in(live(step.jaxpr))) == count
    # The queries of one device: examples, heads, positions, width. JAX drops a mapped axis of 1.
    queries = rf"tensor<({share[0]}x)?{share[1]}x256x16xbf16>"
    assert all(re.search(queries, line.rpartition(" : ")[2]) for line in calls)
