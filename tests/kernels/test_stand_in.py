"""A user's own call of cuDNN's attention, for a GPU that is not here."""

import functools
import importlib.util
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as jax_cudnn

import rematlab
from rematlab.analysis.absent import tracing_for
from rematlab.ir.flops import matmul_flops
from rematlab.ir.jaxprs import equations
from rematlab.ir.pruning import live
from rematlab.ir.scopes import STAND_IN_SCOPE
from rematlab.spec.errors import Unsupported
from rematlab.spec.target import resolve_target
from rematlab.train.mesh import make_mesh
from tests.helpers import distance
from tests.kernels.test_cudnn import arrays, calls, use_card
from tests.kernels.test_splash import both_ways

cudnn = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")
LENGTHS = np.array([10, 6], np.int32)
MASK = (np.random.default_rng(0).random((2, 1, 10, 10)) < 0.6) | np.eye(10, dtype=bool)


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "local_window_size": (3, 0), "scale": 0.5},
        {"query_seq_lengths": LENGTHS, "key_value_seq_lengths": LENGTHS},
        {"mask": MASK[:1], "is_causal": True},
    ],
)
def test_it_computes_what_jax_computes_without_cudnn(options):
    def run(implementation, inputs):
        kernel = functools.partial(cudnn, **options, implementation=implementation)
        return jax.jit(functools.partial(both_ways, kernel))(*inputs)

    with tracing_for("gpu"):
        results = run("cudnn", arrays(10))
    expected = run("xla", [x.astype("float32") for x in arrays(10)])
    assert max(map(distance, results, expected)) < 2e-2


@pytest.mark.parametrize(
    ("options", "sizes", "target", "words"),
    [
        ({"bias": jnp.zeros((2, 2, 10, 10), "bfloat16")}, {}, "h100", "does not take `bias`"),
        ({"mask": MASK.repeat(2, 1)}, {}, "h100", "a `mask` for each head"),
        ({"mask": MASK[:, :, :1]}, {}, "h100", "does not broadcast a mask"),
        ({"return_residual": True}, {}, "h100", "`return_residual`"),
        ({"local_window_size": (3, 0)}, {}, "h100", "a window without `is_causal`"),
        ({}, {"head_dim": 256}, "a100-80gb", "heads of 256 .* up to 128"),
        ({}, {}, "t4", "T4 has no such kernel"),
        ({}, {}, "tpu-v5e", "TPU v5 lite has no such kernel"),
    ],
)
def test_what_it_or_the_card_cannot_do_is_refused_by_name(options, sizes, target, words):
    with tracing_for(resolve_target(target)), pytest.raises(Unsupported, match=words):
        cudnn(*arrays(**{"length": 10} | sizes)[:3], **options)


def test_an_odd_length_is_refused_only_for_training_as_on_the_card(monkeypatch):
    use_card(monkeypatch)
    inputs = arrays(9)
    for target, refusal in ((None, NotImplementedError), ("gpu", Unsupported)):
        with tracing_for(target):
            assert jax.eval_shape(cudnn, *inputs[:3]).shape == inputs[0].shape
            with pytest.raises(refusal, match="length"):
                jax.make_jaxpr(both_ways, 0)(cudnn, *inputs)


@pytest.mark.parametrize("target", ["b200", "rtx-5090"])
def test_wide_heads_are_refused_on_blackwell_only_for_training(target):
    inputs = arrays(10, head_dim=256)
    with tracing_for(resolve_target(target)):
        assert jax.eval_shape(cudnn, *inputs[:3]).shape == inputs[0].shape
        with pytest.raises(Unsupported, match="no backward pass for heads of 256"):
            jax.make_jaxpr(both_ways, 0)(cudnn, *inputs)


def test_other_ways_to_cudnn_are_refused():
    q, k, v, _ = arrays(10)
    with tracing_for("gpu"):
        with pytest.raises(Unsupported, match="`dropout_rate`"):
            jax_cudnn.dot_product_attention(q, k, v, dropout_rate=0.1)
        with pytest.raises(Unsupported, match=r"only `jax.nn.dot_product_attention`"):
            jax_cudnn.paged_attention(q, k, v, LENGTHS, LENGTHS, None, None)


def test_on_a_card_that_is_here_the_call_is_jaxs_own(monkeypatch):
    use_card(monkeypatch)
    assert calls(jax.make_jaxpr(both_ways, 0)(cudnn, *arrays(10))) == ["fwd", "bwd"]


def test_overlapping_threads_each_get_their_own_attention_and_leave_jax_as_it_was(monkeypatch):
    use_card(monkeypatch)
    before, inputs = dict(vars(jax_cudnn)), arrays(10)
    has_entered, may_trace = threading.Event(), threading.Event()

    def kernels():
        return calls(jax.make_jaxpr(lambda *x: both_ways(cudnn, *x))(*inputs))

    def for_an_absent_card():
        with tracing_for("gpu"):
            has_entered.set()
            may_trace.wait(60)
            return kernels()

    with ThreadPoolExecutor(1) as pool:
        with tracing_for("gpu"):
            absent = pool.submit(for_an_absent_card)
            has_entered.wait(60)
        here = kernels()
        may_trace.set()
    assert (here, absent.result()) == (["fwd", "bwd"], [])
    assert vars(jax_cudnn) == before


@pytest.mark.parametrize(
    "policy",
    [
        jax.checkpoint_policies.dots_saveable,
        jax.checkpoint_policies.save_only_these_names("context"),
    ],
)
def test_no_policy_saves_what_it_could_not_save_of_the_real_kernel(policy):
    def flops(policy):
        kernel = jax.checkpoint(functools.partial(cudnn), policy=policy)
        with tracing_for("gpu"):
            return matmul_flops(live(jax.make_jaxpr(both_ways, 0)(kernel, *arrays(10))))

    # Two matmuls forward, the same again, and five backward.
    assert flops(policy) == 9 * 2 * (2 * 2 * 8) * 10 * 10


def test_it_traces_inside_a_users_shard_map():
    def kernel(q, k, v):
        return cudnn(q, k, v, mask=MASK[:1]) + cudnn(q, k, v, is_causal=True)

    split = jax.P("data")
    mapped = jax.shard_map(kernel, mesh=make_mesh(2), in_specs=split, out_specs=split)
    with tracing_for("gpu"):
        jaxpr = jax.make_jaxpr(both_ways, 0)(mapped, *arrays(10)).jaxpr
    assert any(STAND_IN_SCOPE in str(one.source_info.name_stack) for one in equations(jaxpr))


MODELS = """
import flax.linen as nn, jax, jax.numpy as jnp, rematlab

def fused(query, key, value):
    return jax.nn.dot_product_attention(query, key, value, is_causal=True, implementation="cudnn")

layer = nn.MultiHeadDotProductAttention(2, dtype=jnp.bfloat16, attention_fn=fused)
x = jnp.ones((1, 8, 16), jnp.bfloat16)
first = layer.init(jax.random.key(0), x)

def step(params, x):
    loss = rematlab.checkpoint(lambda p: layer.apply(p, x).astype("float32").sum())
    return jax.grad(loss)(params)

own_step = rematlab.from_step(step, lambda key, size: (layer.init(key, x), x.repeat(size, 0)))
workload = rematlab.from_model(
    init=lambda key: {"layers": [layer.init(key, x)] * 2},
    layers=lambda model: model["layers"],
    embed=lambda model, batch, ctx: (batch, None),
    block=lambda own, x, shared, ctx: layer.apply(own, x),
    head=lambda model, x, batch, ctx: (x.astype("float32").sum(), len(x)),
    sample_batch=lambda key, size: x.repeat(size, 0),
)
"""


@pytest.mark.skipif(not importlib.util.find_spec("jax_plugins"), reason="needs the extra `cuda`")
@pytest.mark.parametrize(
    "name", [pytest.param("workload", marks=pytest.mark.acceptance), "own_step"]
)
def test_a_flax_model_compiles_and_its_row_says_so(tmp_path_factory, name):
    path = tmp_path_factory.getbasetemp() / "with_cudnn.py"
    path.write_text(MODELS)
    found = rematlab.inspect(f"{path}:{name}", target="h100", batch_size=2, policy="none")
    assert found.fits
    assert "in place of cuDNN's" in found.substituted
    assert f"Compiled with {found.substituted}." in str(found)


@pytest.mark.skipif(not importlib.util.find_spec("jax_plugins"), reason="needs the extra `cuda`")
def test_inspecting_a_function_says_so():
    found = rematlab.inspect(cudnn, *arrays(2)[:3], target="h100")
    assert "Compiled with blockwise attention in plain JAX, in place of cuDNN's." in str(found)
    assert found.substituted
