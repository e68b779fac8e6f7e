"""A split is used only where it leaves the loss alone."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import rematlab
from rematlab import Plan, Positionwise, Unsupported
from rematlab.cells.workload_step import WorkloadStep
from rematlab.train.splits import Split
from tests.helpers import ROOT, TINY, cell, distance, python
from tests.planner.cases import every_plan

WIDTH, LENGTH = 4, 6


def summed(outer, x, batch, ctx):
    return ((x - batch["y"]) ** 2).sum(), x.size


def contrastive(outer, x, batch, ctx):
    return -jnp.trace(jax.nn.log_softmax(x.mean(1) @ batch["y"].mean(1).T)), len(x)


def masked_mean(outer, x, batch, ctx):
    return ((x**2).sum(-1) * batch["mask"]).sum() / batch["mask"].sum(), 1


def sample_batch(key, size):
    x, y = jax.random.normal(key, (2, size, LENGTH, WIDTH))
    return {"x": x, "y": y, "mask": jnp.ones((size, LENGTH))}


def workload(branch=jnp.tanh, head=summed):
    return rematlab.Workload(
        init=lambda key: {"outer": {}, "stacks": (jax.random.normal(key, (2, WIDTH, WIDTH)),)},
        embed=lambda outer, batch, ctx: (batch["x"], None),
        stacks=(rematlab.Stack(Positionwise(lambda w, x, shared, ctx: x + branch(x @ w)), 2),),
        head=head,
        positionwise_head=True,
        sample_batch=sample_batch,
    )


BATCH = jax.eval_shape(lambda: sample_batch(jax.random.key(0), 8))


def step_of(model, plan="full", **where):
    return rematlab.make_step(model, optax.sgd(0.1), plan, **({"devices": 1} | where))


def clipped_by_norm(x):
    function = jax.custom_vjp(lambda x: x)
    function.defvjp(lambda x: (x, None), lambda _, dy: (dy / jnp.linalg.norm(dy),))
    return function(x)


def recurrent(x):
    return jax.lax.scan(lambda h, row: (jnp.tanh(h + row),) * 2, x[:, 0], x.swapaxes(0, 1))[1]


BRANCHES = {
    "softmax": jax.nn.softmax,
    "standardize": jax.nn.standardize,
    "flat": lambda x: jnp.sin(x.reshape(-1, WIDTH)).reshape(x.shape),
    "attention": lambda x: jax.nn.dot_product_attention(*[x[:, :, None]] * 3, is_causal=True)[
        :, :, 0
    ],
    "convolution": lambda x: jax.lax.conv(x, jnp.ones((LENGTH, LENGTH, 3)), (1,), "SAME"),
    "pool": lambda x: nn.max_pool(x, (2,), padding="SAME"),
    "top_k": lambda x: jax.lax.top_k(x, 2)[0].repeat(2, -1),
    "recurrent": lambda x: recurrent(x).swapaxes(0, 1),
    "positions": lambda x: x * jnp.arange(x.shape[1])[:, None],
    "along positions": lambda x: x.cumsum(1) + jnp.roll(x, 1, 1) + x[:, ::-1],
    "batch norm": lambda x: x - x.mean(0),
    "along examples": lambda x: x.cumsum(0),
    "rolled": lambda x: jnp.roll(x, 1, 0),
    "reversed": lambda x: x[::-1],
    "sorted": lambda x: x.sort(0),
    "first": lambda x: x * x[0],
    "scrambled": lambda x: x.swapaxes(0, 1).reshape(x.shape),
    "by index": lambda x: x * jnp.arange(len(x))[:, None, None],
    "by constant": lambda x: x * np.linspace(0, 1, len(x), dtype="float32")[:, None, None],
    "by count": lambda x: x / len(x),
    "looped": lambda x: recurrent(x.swapaxes(0, 1)),
    "shifted": lambda x: jax.lax.pad(x, 0.0, [(1, -1, 0), (0, 0, 0), (0, 0, 0)]),
    "gathered": lambda x: x[x.argmax(-1)[:, 0]],
    "backward only": clipped_by_norm,
    "in pairs": lambda x: x.reshape(-1, 2, *x.shape[1:]).cumsum(1).reshape(x.shape),
    "gelu": lambda x: jax.nn.gelu(x) + jax.nn.gelu(x, approximate=False),
    "fourier": lambda x: jnp.fft.fft(jnp.tile(x[..., :2], 2)).real,
}


def splits_exactly(branch, axis):
    """By running it whole, and on two interleaved parts of an axis."""
    x = np.random.default_rng(0).normal(size=(8, LENGTH, WIDTH)).astype("float32")

    def both_ways(x):
        y, pullback = jax.vjp(branch, jnp.asarray(x))
        return np.stack([y, *pullback(jnp.cos(x))], -1)

    whole = both_ways(x)
    try:
        parts = [(both_ways(x.take(own, axis)), whole.take(own, axis)) for own in ([1, 3], [2, 5])]
    except (TypeError, ValueError):
        return False
    return all(np.allclose(*pair, atol=1e-5) for pair in parts)


@pytest.mark.parametrize("name", BRANCHES)
def test_a_split_is_proven_just_where_running_it_shows_no_difference(name):
    conditions = step_of(workload(BRANCHES[name])).conditions(BATCH)
    assert (conditions.doubt(Split.EXAMPLES, 2) is None) == splits_exactly(BRANCHES[name], 0)
    if conditions.doubt(Split.MLP_POSITIONS, 2) is None:
        assert splits_exactly(BRANCHES[name], 1)


@pytest.mark.parametrize(
    ("head", "by_example", "by_position"),
    [
        (summed, True, True),
        (lambda outer, x, batch, ctx: ((x**2).mean(), 1), True, False),
        (lambda outer, x, batch, ctx: ((x**2).mean() * x.size, x.size), True, True),
        (lambda outer, x, batch, ctx: ((x**2).sum(), 1), False, False),
        (lambda outer, x, batch, ctx: ((x**2).sum() + 3, x.size), False, False),
        (lambda outer, x, batch, ctx: (jnp.sqrt((x**2).sum()), x.size), False, False),
        (lambda outer, x, batch, ctx: ((x[:, 1:] * x[:, :-1]).sum(), len(x)), True, False),
        (masked_mean, False, False),
        (contrastive, False, False),
    ],
)
def test_a_head_must_give_sums(head, by_example, by_position):
    conditions = step_of(workload(head=head)).conditions(BATCH)
    assert (conditions.doubt(Split.EXAMPLES, 2) is None) == by_example
    assert (conditions.doubt(Split.LOSS_POSITIONS, 2) is None) == by_position


@pytest.mark.parametrize("name", ["in_jax", "in_linen", "in_nnx", "in_equinox"])
def test_the_examples_are_proven(name):
    conditions = WorkloadStep(cell(f"{ROOT}/examples/models/{name}.py", seq_len=8)).conditions
    by_example, *by_position = (conditions.doubt(split, 2) for split in Split)
    assert by_position == [None] * 2
    assert "an NNX stream" in by_example if name in ("in_linen", "in_nnx") else by_example is None


@pytest.mark.parametrize(
    ("model", "plan", "where", "words"),
    [
        (workload(head=contrastive), Plan(microbatches=2), {}, r"dot_general at test_conditions"),
        # The sample has no padding, on which alone this mean would go wrong.
        (workload(head=masked_mean), Plan(microbatches=2), {}, "microbatches: needs"),
        (
            workload(BRANCHES["batch norm"]),
            "full",
            {"devices": 2, "sharding": "shard_map"},
            "shard",
        ),
        (workload(BRANCHES["positions"]), Plan(mlp_chunks=2), {}, "mlp_chunks: needs"),
        (workload(head=contrastive), Plan(loss_chunks=2), {}, "loss_chunks: needs"),
    ],
)
def test_a_step_refuses_a_split_that_changes_the_loss(model, plan, where, words):
    with pytest.raises(Unsupported, match=words):
        step_of(model, plan, **where).trace(BATCH)


def ranking(pairs):
    def head(outer, x, batch, ctx):
        chosen, rejected = pairs(x.mean((1, 2)))
        return jax.nn.softplus(rejected - chosen).sum(), len(chosen)

    return workload(head=head)


@pytest.mark.parametrize(
    "pairs", [lambda scores: scores.reshape(-1, 2).T, lambda scores: jnp.split(scores, 2)]
)
def test_pairs_of_examples_are_not_split(pairs):
    with pytest.raises(Unsupported, match=r"shard_map: needs.*Use `sharding: dp`"):
        step_of(ranking(pairs), devices=2, sharding="shard_map").trace(BATCH)
    with pytest.raises(Unsupported, match=r"microbatches: needs.*Remove it"):
        step_of(ranking(pairs), Plan(microbatches=2)).trace(BATCH)


def test_a_model_may_use_the_steps_mesh():
    def constrained(x):
        return jax.lax.with_sharding_constraint(x, jax.P("data"))

    batch, losses = sample_batch(jax.random.key(0), 4), []
    for step in (
        step_of(workload(constrained), Plan(microbatches=2), devices=2),
        step_of(workload(lambda x: x)),
    ):
        losses.append(float(step(step.init(), batch)[1]["loss"]))
    assert losses[0] == pytest.approx(losses[1])


def test_a_model_that_asks_for_its_device_is_refused():
    model = workload(lambda x: x * jax.lax.axis_index("data"))
    with pytest.raises(Unsupported, match="axis_index"):
        step_of(model, devices=2, sharding="shard_map").trace(BATCH)


def with_block(block):
    return dataclasses.replace(workload(), stacks=(rematlab.Stack(Positionwise(block), 2),))


SPLIT_PLANS = [Plan(microbatches=2), Plan(mlp_chunks=2)]


@pytest.mark.parametrize("plan", SPLIT_PLANS, ids=Plan.describe)
@pytest.mark.parametrize("key", [lambda ctx: ctx.key(), lambda ctx: jax.random.key(ctx.step)])
def test_random_numbers_that_a_split_would_change_are_refused(plan, key):
    def block(w, x, shared, ctx):
        return x @ w * jax.random.bernoulli(key(ctx), 0.5, x.shape)

    with pytest.raises(Unsupported, match=r"other random numbers; `rematlab\.dropout`"):
        step_of(with_block(block), plan).trace(BATCH)


def own_keys(w, x, shared, ctx):
    def noise(example):
        return jax.random.normal(jax.random.fold_in(jax.random.key(0), example), (1, WIDTH))

    return x @ w + jax.vmap(noise)(ctx.examples)


@pytest.mark.parametrize(
    "block", [lambda w, x, shared, ctx: rematlab.dropout(x @ w, 0.5, ctx), own_keys]
)
def test_random_numbers_that_follow_the_example_split_exactly(block):
    batch, model = sample_batch(jax.random.key(0), 4), with_block(block)
    step = step_of(model, Plan(microbatches=2, mlp_chunks=2))
    state = step.init()
    start = np.array(state.params["stacks"][0])

    def loss(layers):
        x = batch["x"]
        for index, w in enumerate(layers):
            x = block(w, x, None, rematlab.Context(layer=index, examples=jnp.arange(4)))
        return ((x - batch["y"]) ** 2).mean()

    moved = start - step(state, batch)[0].params["stacks"][0]
    assert distance(moved, 0.1 * jax.jit(jax.grad(loss))(start)) < 1e-5


@pytest.mark.parametrize("plan", SPLIT_PLANS, ids=Plan.describe)
def test_a_callback_is_not_shown_pieces(plan):
    def block(w, x, shared, ctx):
        jax.debug.callback(print, x)
        return x @ w

    with pytest.raises(Unsupported, match=r"debug_callback at test_conditions.*for each part"):
        step_of(with_block(block), plan).trace(BATCH)


def test_a_derivative_that_clips_a_weights_gradient_is_not_split():
    clip = jax.custom_vjp(lambda x: x)
    clip.defvjp(lambda x: (x, None), lambda _, dy: (dy.clip(-1, 1),))
    with pytest.raises(Unsupported, match="in a custom derivative"):
        step_of(with_block(lambda w, x, *_: x @ clip(w)), Plan(microbatches=2)).trace(BATCH)
    conditions = step_of(with_block(lambda w, x, *_: clip(x @ w))).conditions(BATCH)
    assert conditions.doubt(Split.EXAMPLES, 2) is None


@pytest.mark.parametrize(
    ("head", "plan"),
    [
        (lambda outer, x, *_: (jnp.mean(x**2), 1), Plan(microbatches=2)),
        (lambda outer, x, *_: (jnp.sum(x**2), jnp.sum(x > 0)), Plan()),
        (lambda outer, x, *_: (jnp.sum(x**2), jnp.sum(x > 0)), Plan(streamed=True)),
        (lambda outer, x, *_: (jnp.sum(x**2), x.size), Plan(streamed=True)),
    ],
    ids=[
        "a mean in microbatches",
        "a weight from activations",
        "that, streamed",
        "a sum, streamed",
    ],
)
def test_a_derivative_that_clips_sees_the_gradient_of_the_mean_loss(head, plan):
    clip = jax.custom_vjp(lambda x: x)
    clip.defvjp(lambda x: (x, None), lambda _, dy: (dy.clip(-0.02, 0.02),))
    step, batch = step_of(workload(clip, head), plan), sample_batch(jax.random.key(0), 8)
    state = step.init()
    before = np.array(state.params["stacks"][0])

    def mean_loss(weights):
        x = batch["x"]
        for w in weights:
            x = x + clip(x @ w)
        return jnp.divide(*head(None, x))

    moved = before - np.array(step(state, batch)[0].params["stacks"][0])
    assert distance(moved, 0.1 * jax.grad(mean_loss)(before)) < 1e-4


def test_a_derivative_in_the_head_is_followed_too():
    model = workload(head=lambda outer, x, *rest: summed(outer, clipped_by_norm(x), *rest))
    conditions = step_of(model).conditions(BATCH)
    assert conditions.doubt(Split.EXAMPLES, 2) and conditions.doubt(Split.LOSS_POSITIONS, 2)


SMALL = {"name": "small", "base": "byte_lm", "layers": 2, "width": 16, "mlp": 16, "heads": 2}


@pytest.mark.parametrize(
    "model",
    [
        SMALL | {"dropout": 0.1, "attention_dropout": 0.1},
        SMALL | {"experts": 4, "experts_per_token": 2, "balance_loss": 0.1},
        *(
            pytest.param(model, marks=pytest.mark.acceptance)
            for model in (
                *("vit_t", "llama3_8b", "gemma3_1b", "mixtral_8x7b", "qwen3_30b_a3b", "mlp"),
                *("reformer", "reformer2", SMALL | {"feed_forward": "sru", "mask": "given"}),
            )
        ),
    ],
    ids=lambda model: model if isinstance(model, str) else list(model)[-1],
)
def test_a_changed_copy_of_a_built_in_model_is_proven(model):
    ours = rematlab.make_workload(model, seq_len=2048)
    copy = dataclasses.replace(ours, head=lambda *args: ours.head(*args))
    batch = jax.eval_shape(lambda: ours.sample_batch(jax.random.key(0), 8))
    splits = [one for one in Split if ours.positionwise_head or one is not Split.LOSS_POSITIONS]
    conditions = step_of(copy).conditions(batch)
    assert [conditions.doubt(split, 4) for split in splits] == [None] * len(splits)


def test_a_built_in_model_with_another_head_is_checked_too():
    def head(outer, x, batch, ctx):
        return contrastive(outer, x, {"y": batch["targets"]}, ctx)

    model = dataclasses.replace(rematlab.make_workload(TINY, seq_len=2), head=head)
    conditions = step_of(model).conditions(model.sample_batch(jax.random.key(0), 4))
    assert conditions.doubt(Split.EXAMPLES, 2)


def test_loss_chunks_name_what_allows_them():
    with pytest.raises(Unsupported, match="positionwise_head=True"):
        model = dataclasses.replace(workload(), positionwise_head=False)
        step_of(model, Plan(loss_chunks=2)).trace(BATCH)


def searched(one, model=None):
    said = []
    return every_plan(WorkloadStep(one, model), said.append), " ".join(said)


def test_the_planner_leaves_out_microbatches_for_a_loss_that_couples_examples():
    assert {plan.microbatches for plan in searched(cell(batch_size=2), workload())[0]} == {1, 2}
    plans, said = searched(cell(batch_size=2), workload(head=contrastive))
    assert {plan.microbatches for plan in plans} == {1}
    assert "Leaving out microbatches" in said


def test_the_planner_reverses_only_in_float32_and_a_step_refuses():
    block = rematlab.Reversible(*[lambda w, x, shared, ctx: jnp.tanh(x @ w.astype(x.dtype))] * 2)

    def in_dtype(dtype):
        return dataclasses.replace(
            workload(head=lambda outer, x, batch, ctx: summed(outer, x[0], batch, ctx)),
            embed=lambda outer, batch, ctx: ((batch["x"].astype(dtype),) * 2, None),
            stacks=(rematlab.Stack(block, 2),),
        )

    for dtype, reverses in (("float32", True), ("bfloat16", False)):
        plans, _ = searched(cell(batch_size=1), in_dtype(dtype))
        assert any(plan.schedule == "reversible" for plan in plans) == reverses
    with pytest.raises(Unsupported, match=r"reversible: .* in 16 bits.*`binomial`"):
        step_of(in_dtype("bfloat16"), "reversible").trace(BATCH)


def test_the_grid_and_train_refuse_too(tmp_path):
    (tmp_path / "mine.py").write_text(
        f"import sys\nsys.path.append({str(ROOT)!r})\n"
        "from tests.train import test_conditions as t\n"
        "workload = t.workload(head=t.contrastive)\n"
    )
    model, plan = str(tmp_path / "mine.py"), {"name": "two", "microbatches": 2}
    config = {"model": model, "policy": plan, "data": "synthetic", "steps": 1}
    with pytest.raises(Unsupported, match="microbatches: needs"):
        rematlab.fit(config, tmp_path / "run")
    (tmp_path / "cell.json").write_text(cell(model, plan).to_json())
    python("-m", "rematlab.measure", "cell.json", "-o", "out", cwd=tmp_path)
    (row,) = rematlab.read_summary(tmp_path / "out").to_dict("records")
    assert row["status"] == "unsupported" and "microbatches: needs" in row["reason"]
