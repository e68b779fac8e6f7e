"""JAX's real wrappers of cuDNN, around plain attention in place of the kernel that needs a card."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as jax_cudnn
from jax.experimental import serialize_executable
from jax.interpreters import mlir

from rematlab.analysis.absent import tracing_for
from rematlab.cells.workload_step import WorkloadStep
from rematlab.ir.flops import matmul_flops
from rematlab.ir.jaxprs import equations
from rematlab.ir.pruning import live
from rematlab.ir.scopes import STAND_IN_SCOPE
from rematlab.kernels import attention as chooser
from rematlab.kernels import cudnn
from rematlab.kernels.attention import attention
from rematlab.kernels.cudnn import cudnn_takes
from rematlab.kernels.hardware import Hardware, hardware_of
from rematlab.kernels.tiles import Pattern
from rematlab.spec.target import resolve_target
from rematlab.train.mesh import make_mesh
from tests.helpers import TENSOR_2, TINY_LLAMA, cell, distance, under_mesh
from tests.kernels.test_splash import allowed, both_ways, plain


def _kernel(q, k, v, key_lengths, params):
    mask_type, window = params["mask_type"].name, params["sliding_window_length"]
    return jax.nn.dot_product_attention(
        *(x.astype("float32") for x in (q, k, v)),
        scale=params["scale"],
        is_causal="CAUSAL" in mask_type,
        local_window_size=window and (window - 1, 0),
        key_value_seq_lengths=key_lengths if "PADDING" in mask_type else None,
        implementation="xla",
    ).astype("bfloat16")


def _forward(q, k, v, bias, query_lengths, key_lengths, *_, **params):
    statistics = jnp.zeros((len(q), q.shape[2], q.shape[1]), "float32")
    return (_kernel(q, k, v, key_lengths, params), statistics)[: 1 + params["is_training"]]


def _backward(q, k, v, bias, query_lengths, key_lengths, *rest, **params):
    kernel = functools.partial(_kernel, key_lengths=key_lengths, params=params)
    return both_ways(kernel, q, k, v, rest[-1])[1:]


def widest_backward(capability):
    """For equal widths of keys and values, by the checks in NVIDIA's cudnn-frontend."""
    return 256 if capability[0] == 9 else 128


def use_card(monkeypatch, capability=(9, 0), widest=None):
    def backward(q, *rest, **params):
        # As on the card, this comes only after tracing.
        if q.shape[3] > (widest or widest_backward(capability)):
            raise jax.errors.JaxRuntimeError("INTERNAL: hidden_dim is not supported")
        return _backward(q, *rest, **params)

    cudnn._compiles.cache_clear()
    for primitive, rule in (
        (jax_cudnn._dot_product_attention_fwd_p, _forward),
        (jax_cudnn._dot_product_attention_bwd_p, backward),
    ):
        mlir.register_lowering(primitive, mlir.lower_fun(rule), platform="cpu")

    def at_least(wanted):
        return capability >= tuple(map(int, wanted.split(".")))

    monkeypatch.setattr(jax_cudnn, "check_cudnn_version", lambda: 91200)
    monkeypatch.setattr(jax_cudnn, "check_compute_capability", at_least)
    monkeypatch.setattr(chooser, "traced_hardware", lambda: Hardware("gpu", "card", capability))


def arrays(length, heads=2, kv_heads=1, head_dim=8, batch=2):
    normal = np.random.default_rng(0).standard_normal
    counts = heads, kv_heads, kv_heads, heads
    return [normal((batch, length, n, head_dim)).astype(jnp.bfloat16) for n in counts]


def calls(jaxpr):
    names = (one.primitive.name for one in equations(live(jaxpr)))
    return [name.split("_")[3] for name in names if name.startswith("dot_product_attention")]


def step_of(pattern, **options):
    return jax.jit(
        functools.partial(both_ways, functools.partial(attention, pattern=pattern)), **options
    )


def error_of(results, pattern, inputs):
    exact = jax.jit(functools.partial(both_ways, functools.partial(plain, pattern=pattern)))
    return max(map(distance, results, exact(*(x.astype("float32") for x in inputs))))


@pytest.mark.parametrize(
    ("pattern", "length", "head_dim"),
    # At 3 positions, a padded key that was not masked would change the result by far.
    [(Pattern(), 197, 8), (Pattern(), 3, 8), (Pattern(True, 3), 9, 256)],
)
def test_odd_lengths_wide_heads_and_windows_reach_the_kernel(
    monkeypatch, pattern, length, head_dim
):
    use_card(monkeypatch)
    step, inputs = step_of(pattern), arrays(length, head_dim=head_dim)
    assert calls(step.trace(*inputs).jaxpr) == ["fwd", "bwd"]
    assert error_of(step(*inputs), pattern, inputs) < 1e-2


@pytest.mark.parametrize("capability", [(8, 0), (8, 9), (9, 0), (10, 0), (12, 0)])
def test_we_choose_cudnn_for_just_the_heads_that_it_and_jax_allow(monkeypatch, capability):
    use_card(monkeypatch, capability)
    for head_dim in (8, 20, 128, 136, 192, 256, 264):
        x = jax.ShapeDtypeStruct((1, 197, 2, head_dim), "bfloat16")
        try:
            jax_cudnn.check_is_flash_attention(x, x, x, 0, 91200, False, True)
            is_allowed = head_dim <= widest_backward(capability)
        except NotImplementedError:
            is_allowed = False
        assert cudnn_takes(x, x, x, Pattern(), Hardware("gpu", "", capability)) == is_allowed


@pytest.mark.parametrize(
    ("capability", "key_dim", "value_dim", "is_fused"),
    [((10, 0), 192, 128, False), ((12, 0), 256, 256, False), ((9, 0), 192, 128, True)],
)
def test_wide_heads_train_on_every_card(monkeypatch, capability, key_dim, value_dim, is_fused):
    use_card(monkeypatch, capability)
    step = step_of(Pattern(True))
    inputs = arrays(4, head_dim=key_dim)[:2] + arrays(4, head_dim=value_dim)[2:]
    assert bool(calls(step.trace(*inputs).jaxpr)) == is_fused
    assert error_of(step(*inputs), Pattern(True), inputs) < 1e-2


def test_what_the_installed_cudnn_refuses_goes_to_our_own_kernel(monkeypatch):
    use_card(monkeypatch, widest=8)
    step, inputs = step_of(Pattern(True)), arrays(4, head_dim=16)
    with under_mesh(make_mesh(2)), pytest.warns(UserWarning, match="heads of 16.*hidden_dim"):
        assert not calls(step.trace(*inputs).jaxpr)
        results = step(*inputs)
    assert error_of(results, Pattern(True), inputs) < 1e-2
    assert calls(step.trace(*arrays(4)).jaxpr) == ["fwd", "bwd"]


@pytest.mark.parametrize(
    ("platform", "capability", "takes"),
    [("gpu", "8.6", True), ("gpu", "12.0", True), ("gpu", "7.5", False), ("gpu", "gfx942", False)],
)
def test_a_card_has_cudnn_attention_from_ampere_on(platform, capability, takes):
    card = SimpleNamespace(platform=platform, device_kind="X", compute_capability=capability)
    x = jax.ShapeDtypeStruct((1, 8, 2, 64), "bfloat16")
    assert cudnn_takes(x, x, x, Pattern(), hardware_of(card)) == takes


@pytest.mark.parametrize(
    ("target", "dtype", "head_dim", "stands_in"),
    [
        ("h100", "bfloat16", 256, True),
        ("a100-80gb", "float16", 128, True),
        ("a100-80gb", "bfloat16", 256, False),
        ("b200", "bfloat16", 256, False),
        ("rtx-5090", "bfloat16", 256, False),
        ("h100", "float32", 64, False),
        ("t4", "float16", 64, False),
        ("v100", "float16", 64, False),
    ],
)
def test_the_stand_in_is_marked_only_where_the_card_would_run_cudnn(
    target, dtype, head_dim, stands_in
):
    x = jax.ShapeDtypeStruct((1, 2, 1, head_dim), dtype)
    with tracing_for(resolve_target(target)):
        (call,) = jax.make_jaxpr(lambda x: attention(x, x, x, Pattern()))(x).eqns
    assert (STAND_IN_SCOPE in str(call.source_info.name_stack)) == stands_in


@pytest.mark.parametrize("pattern", [Pattern(), Pattern(True), Pattern(True, 256)])
def test_flops_follow_the_pairs_that_the_mask_leaves(monkeypatch, pattern):
    use_card(monkeypatch)
    jaxpr = live(step_of(pattern).trace(*arrays(2048)).jaxpr)
    # Two matmuls forward and five backward, for 2 examples and 2 heads of 8.
    expected = 7 * 2 * (2 * 2 * 8) * allowed(2048, 2048, pattern).sum()
    assert matmul_flops(jaxpr) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(("pattern", "length"), [(Pattern(causal=True), 6), (Pattern(), 5)])
def test_sharded_attention_has_the_same_values(monkeypatch, pattern, length):
    use_card(monkeypatch)
    inputs = arrays(length, heads=4)
    with under_mesh(make_mesh(4, TENSOR_2)):
        results = step_of(pattern)(*inputs)
    assert results[0].sharding.shard_shape(results[0].shape) == (1, length, 2, 8)
    assert error_of(results, pattern, inputs) < 1e-2


def sharded_step(sharding, policy="full"):
    model = TINY_LLAMA | {"width": 32, "layers": 1, "dropout": 0}
    settings = {"seq_len": 6, "dtype": "bfloat16", "devices": 4, "sharding": sharding}
    parallel = {"tensor_parallel": 2} if sharding == "fsdp_tp" else {}
    return WorkloadStep(cell(model, policy, **settings, **parallel)).traced


@pytest.mark.parametrize("sharding", ["shard_map", "fsdp_tp"])
def test_a_sharded_step_holds_no_callback_so_it_can_be_cached(monkeypatch, sharding):
    use_card(monkeypatch)
    traced = sharded_step(sharding, {"name": "mine", "save": ["context"]})
    assert calls(traced.jaxpr) == ["fwd", "bwd"]
    assert "CustomSPMDPartitioning" not in traced.lower().as_text()


def test_sharded_attention_can_be_pickled(monkeypatch):
    use_card(monkeypatch)
    mesh = make_mesh(2)
    with under_mesh(mesh):
        step = step_of(Pattern(), in_shardings=jax.P(("replica", "data")))
        assert serialize_executable.serialize(step.lower(*arrays(4)).compile())


def test_the_planner_finds_context_in_the_forward_pass_alone(monkeypatch):
    use_card(monkeypatch)
    with under_mesh(make_mesh(2)):
        jaxpr = jax.make_jaxpr(lambda *x: attention(*x[:3], pattern=Pattern(causal=True)))(
            *arrays(6)
        )
    assert "_cudnn" in str(jaxpr) or "dot_product_attention" in str(jaxpr)
    assert "context" in {one.params.get("name") for one in equations(jaxpr.jaxpr)}


def test_saving_context_keeps_no_copy_of_the_inputs(monkeypatch):
    use_card(monkeypatch)
    kernel = functools.partial(attention, pattern=Pattern(causal=True))
    with under_mesh(make_mesh(2)):
        jaxpr = jax.make_jaxpr(both_ways, 0)(kernel, *arrays(6)).jaxpr
    named = [one.outvars[0].aval for one in equations(jaxpr) if one.primitive.name == "name"]
    assert sorted(x.shape for x in named if x.size) == [(2, 2, 6), (2, 6, 2, 8)]
