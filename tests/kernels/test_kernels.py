import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rematlab import Context, make_workload
from rematlab.ir.flops import matmul_flops
from rematlab.ir.jaxprs import equations
from rematlab.ir.pruning import live
from rematlab.kernels import masked, strips
from rematlab.kernels.attention import attention
from rematlab.kernels.cudnn import with_named_residuals
from rematlab.kernels.tiles import Pattern
from tests.helpers import TINY, distance


def inputs(length, seed=0):
    return tuple(np.random.default_rng(seed).normal(size=(4, 2, length, 2, 8)).astype("float32"))


def value_and_gradients(function, q, k, v, d_out):
    out, pullback = jax.vjp(function, q, k, v)
    return out, pullback(d_out)


@pytest.mark.parametrize(
    ("length", "kind"),
    [(1, "causal"), (7, "causal"), (75, "causal"), (1, "given"), (13, "given"), (11, "none")],
)
def test_attention_equals_flax_at_any_length_and_mask(monkeypatch, length, kind):
    # Small blocks bring several strips to a band, and a leftover, within reach of a quick test.
    monkeypatch.setattr(strips, "STRIP", 4)
    monkeypatch.setattr(strips, "MAX_BANDS", 3)
    monkeypatch.setattr(masked, "TILE", 4)
    given = np.random.default_rng(1).random((2, length, length)) < 0.4
    given[:, 3:4] = False  # a query that may see nothing
    given[:, 4:8, :8] = False  # whole tiles to skip
    mask = {"causal": np.tri(length, dtype=bool)[None, None], "given": given[:, None]}.get(kind)
    ours = functools.partial(
        attention,
        mask_bqk=jnp.asarray(given) if kind == "given" else None,
        pattern=Pattern(kind == "causal"),
    )
    flax = functools.partial(nn.dot_product_attention, mask=mask)
    run = jax.jit(value_and_gradients, static_argnums=0)
    assert distance(run(ours, *inputs(length)), run(flax, *inputs(length))) < 1e-5


@pytest.mark.parametrize(
    "change",
    [
        {"window": 3, "attention_dropout": 0.2},
        pytest.param({"mask": "given"}, marks=pytest.mark.acceptance),
    ],
)
def test_stock_layers_with_fused_attention_compute_what_they_do_without(change):
    def loss(kernels, params, batch):
        workload, ctx = workloads[kernels], Context()
        x, shared = workload.embed(params["outer"], batch, ctx)
        layer = jax.tree.map(lambda p: p[0], params["stacks"][0])
        return jnp.sum(workload.stacks[0].block(layer, x, shared, ctx) ** 2)

    model, kinds = TINY | {"layers": 1} | change, ("fused_attention", "reference")
    workloads = {kind: make_workload(model, seq_len=9, kernels=kind) for kind in kinds}
    key, stock = jax.random.key(0), workloads["reference"]
    given = jax.jit(lambda: (stock.init(key), stock.sample_batch(key, 2)))()
    gradient = jax.jit(jax.grad(loss, 1), static_argnums=0)
    assert distance(*(gradient(kind, *given) for kind in kinds)) < 1e-5


def traced(length, causal=True, given=False):
    x = jax.ShapeDtypeStruct((1, length, 1, 8), jnp.float32)
    mask = jax.ShapeDtypeStruct((1, length, length), bool) if given else None
    return jax.jit(
        lambda x, mask: value_and_gradients(
            lambda *qkv: attention(*qkv, Pattern(causal), mask), x, x, x, x
        )
    ).trace(x, mask)


@pytest.mark.parametrize(("causal", "given"), [(True, False), (False, False), (False, True)])
def test_no_float_tensor_is_as_large_as_the_score_matrix(causal, given):
    outputs = [
        v.aval for e in equations(traced(2048, causal, given).jaxpr.jaxpr) for v in e.outvars
    ]
    assert max(a.size for a in outputs if a.dtype == jnp.float32) <= 2048 * 128


def test_attention_memory_grows_linearly():
    small, large = (traced(n).lower().compile().memory_analysis() for n in (4096, 16384))
    assert large.temp_size_in_bytes < 4.5 * small.temp_size_in_bytes


def test_causal_attention_skips_the_masked_blocks():
    causal, dense = (matmul_flops(live(traced(4096, causal).jaxpr)) for causal in (True, False))
    assert causal / dense == pytest.approx(9 / 16)


def test_a_given_mask_skips_its_empty_tiles():
    # A tile that was computed would spread these NaNs, even at weight zero.
    q, k, v, _ = inputs(256)
    v[:, 128:] = np.nan
    mask = np.broadcast_to(np.arange(256) < 128, (2, 256, 256))
    assert np.isfinite(attention(q, k, v, Pattern(), jnp.asarray(mask))).all()


def test_saving_context_skips_a_library_kernels_forward_pass():
    kernel = with_named_residuals(functools.partial(jax.nn.dot_product_attention, is_causal=True))
    policy = jax.checkpoint_policies.save_only_these_names("context")

    def flops(function):
        return matmul_flops(live(jax.make_jaxpr(value_and_gradients, 0)(function, *inputs(16))))

    assert (
        flops(jax.checkpoint(kernel, policy=policy))
        == flops(kernel)
        < flops(jax.checkpoint(kernel))
    )
    stock = functools.partial(jax.nn.dot_product_attention, is_causal=True)
    assert distance(*(value_and_gradients(f, *inputs(16)) for f in (kernel, stock))) < 1e-6
