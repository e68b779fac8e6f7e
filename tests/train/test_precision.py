"""Long sums keep float32 precision, and float16 trains under a loss scale."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import rematlab
from rematlab import Plan
from rematlab.measure.references.stock_layers import KEEP_GRADIENT
from tests.helpers import analysis, cell, distance, flat

LM = {"name": "lm", "base": "byte_lm", "layers": 1, "width": 8, "mlp": 8, "heads": 1}


def linear(dtype, slope=1.0):
    """Each weight's gradient is `slope` times the batch's mean."""
    return rematlab.Workload(
        init=lambda key: {"outer": jnp.ones((), dtype), "stacks": (jnp.ones(2, dtype),)},
        embed=lambda outer, batch, ctx: (batch.astype(dtype), None),
        stacks=(rematlab.Stack(rematlab.Positionwise(lambda w, x, shared, ctx: w * x), 2),),
        head=lambda outer, x, batch, ctx: (slope * (outer * x).sum(dtype="float32"), x.size),
        positionwise_head=True,
    )


@pytest.mark.parametrize(
    "plan",
    [
        Plan(microbatches=1024),
        Plan(microbatches=1024, fused_update=True),
        Plan(mlp_chunks=1024, loss_chunks=1024),
    ],
    ids=Plan.describe,
)
def test_a_thousand_equal_parts_add_up_in_bfloat16(plan):
    # In bfloat16 such a sum stops growing after 256 terms.
    step = rematlab.make_step(linear("bfloat16"), KEEP_GRADIENT, plan, devices=1)
    batch = np.ones((1, 1024, 1) if plan.microbatches == 1 else (1024, 1, 1), "float32")
    assert list(flat(step(step.init(), batch)[0].opt_state)) == [1, 1, 1]


def test_the_float32_sum_is_counted():
    plans = ({"name": "a", "microbatches": count} for count in (1, 2))
    model = {"name": "mlp", "width": 8, "layers": 1}
    rows = [analysis(cell(model, plan, param_dtype="bfloat16")).row for plan in plans]
    assert [row["gradient_bytes"] / row["params"] for row in rows] == [2, 4]


@pytest.mark.parametrize(
    ("types", "examples", "limit"),
    [
        ({"dtype": "bfloat16", "param_dtype": "bfloat16"}, 1024, 5e-2),
        ({"dtype": "float16"}, 2**13, 1e-2),
    ],
)
def test_many_tokens_of_one_text_give_the_gradient_of_float32(types, examples, limit):
    # All examples are alike, so one of them gives the expected mean.
    text = np.frombuffer(b"a cat at a mat at", np.uint8).astype("int32")
    one = {"tokens": text[None, :8], "targets": text[None, 1:9], "weights": np.ones((1, 8), "f")}
    half, exact = (rematlab.make_workload(LM, seq_len=8, **own) for own in (types, {}))
    params = half.init(jax.random.key(0))

    def gradient(workload, params, batch):
        step = rematlab.make_step(workload, KEEP_GRADIENT, "full", devices=1)
        return step(step.init(params=params), batch)[0].opt_state

    expected = gradient(exact, optax.tree.cast(jax.device_get(params), "float32"), one)
    many = jax.tree.map(lambda x: x.repeat(examples, 0), one)
    assert distance(gradient(half, params, many), expected) < limit


@pytest.mark.parametrize("policy", ["fused_update", "streamed"])
def test_an_update_that_could_not_be_left_out_whole_is_refused_in_float16(policy):
    with pytest.raises(rematlab.Unsupported, match=rf"{policy}: .*float16.*use bfloat16"):
        step = rematlab.make_step(linear("float16"), optax.sgd(0.1), policy, devices=1)
        step.trace(np.ones((1, 4, 1), "float32"))


def test_a_step_that_overflows_is_left_out_and_the_scale_halves():
    step = rematlab.make_step(linear("float16", 100), optax.sgd(2**-10), "full", devices=1)
    state, seen = step.init(), []
    for _ in range(4):
        state, metrics = step(state, np.ones((1, 4096, 1), "float32"))
        seen.append((metrics["loss_scale"], metrics["overflowed"], flat(state.params).tolist()))
    # 100 × 512 is the first such product under float16's 65,504.
    left_out = [(scale, True, [1] * 3) for scale in (4096, 2048, 1024)]
    assert seen == [*left_out, (512, False, [1 - 100 / 1024] * 3)]


def test_the_scale_grows_until_a_tiny_gradient_is_seen(monkeypatch):
    monkeypatch.setattr("rematlab.train.loss_scale.DOUBLES_EVERY", 2)
    step = rematlab.make_step(linear("float16", 2**-28), KEEP_GRADIENT, "full", devices=1)
    state, gradients = step.init(), []
    for _ in range(9):
        state, _ = step(state, np.ones((1, 1, 1), "float32"))
        gradients.append(float(state.opt_state["outer"]))
    # The least float16 is 2^-24.
    assert gradients == [0] * 8 + [2**-28]


def test_a_model_that_only_computes_in_float16_gets_a_scale_too():
    def embed(outer, batch, ctx):
        return batch.astype("float16").astype("float32"), None

    model = dataclasses.replace(linear("float32"), embed=embed)
    step = rematlab.make_step(model, optax.sgd(0.5), "full", devices=1)
    state, _ = step(step.init(), np.ones((2, 4, 1), "float32"))
    assert state.loss_scale.factor == 8 and list(flat(state.params)) == [0.5] * 3


def test_adamw_updates_float16_weights_by_its_learning_rate():
    adamw = optax.adamw(0.125, weight_decay=0)
    step = rematlab.make_step(linear("float16", 1e-3), adamw, "full", devices=1)
    state, _ = step(step.init(), np.ones((2, 4, 1), "float32"))
    assert list(flat(state.params)) == [0.875] * 3


def test_a_float16_run_whose_gradient_is_never_finite_stops(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import jax.numpy as jnp, rematlab\n"
        "workload = rematlab.Workload(\n"
        "    init=lambda key: {'outer': {}, 'stacks': (jnp.zeros(1, 'float16'),)},\n"
        "    embed=lambda outer, batch, ctx: (batch, None),\n"
        "    stacks=(rematlab.Stack(lambda w, x, shared, ctx: x + jnp.sqrt(w), 1),),\n"
        "    head=lambda outer, x, batch, ctx: (x.sum(), x.size),\n"
        "    sample_batch=lambda key, size: jnp.ones(size, 'float16'),\n"
        ")"
    )
    config = {"model": str(tmp_path / "mine.py"), "data": "synthetic", "steps": 100}
    with pytest.raises(rematlab.Diverged, match=r"not finite at any scale.*use bfloat16"):
        rematlab.fit(config, tmp_path / "run")
