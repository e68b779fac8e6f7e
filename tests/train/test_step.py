import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from rematlab import Context, Plan, Stack, Unsupported, Workload, dropout, make_step, make_workload
from rematlab.ir.jaxprs import equations
from tests.helpers import TINY, cell, compiled_memory, distance, flat
from tests.train.draws import draw, draw_parts, errors, train


@pytest.mark.parametrize("seed", range(5))
def test_a_drawn_plan_trains_as_the_plain_step_does(seed):
    assert max(errors(seed)) < 1e-4, draw(seed)


@pytest.mark.parametrize("seed", [4])
def test_so_does_one_on_experts_mixed_layers_an_sru_or_adapters(seed):
    assert max(errors(seed, draw_parts)) < 1e-4, draw_parts(seed)


def encoder(w, x, shared, ctx):
    return x + dropout(jnp.tanh(x @ w), 0.2, ctx)


def decoder(w, x, shared, ctx):
    return x + dropout(jnp.tanh(x @ w + shared), 0.2, ctx)


def head(outer, x, batch, ctx):
    losses = optax.softmax_cross_entropy_with_integer_labels(x @ outer.T, batch["target"])
    return losses.sum(), losses.size


# Two stacks, the first feeding the second's `shared`, and one table tied across all outer parts.
TWO_STACKS = Workload(
    init=lambda key: {"outer": jnp.ones((7, 128)), "stacks": (jnp.ones((3, 128, 128)),) * 2},
    embed=lambda outer, batch, ctx: (outer[batch["source"]], None),
    stacks=(
        Stack(encoder, 3),
        Stack(decoder, 3, enter=lambda outer, both, batch, ctx: (outer[batch["source"]], both[0])),
    ),
    head=head,
    positionwise_head=True,
)
PAIRS = {"source": np.arange(20).reshape(4, 5) % 7, "target": np.arange(20).reshape(4, 5) % 3}


def by_hand(optimizer):
    """One step on a tree with separate leaves for each layer, using nothing of the step's code."""
    rng = np.random.default_rng(0)
    outer, *stacks = (
        rng.normal(0, 0.25, s).astype("float32") for s in [(7, 128)] + [(3, 128, 128)] * 2
    )
    params = (outer, list(stacks[0]), list(stacks[1]))

    def loss(params):
        x = y = params[0][PAIRS["source"]]
        for index, w in enumerate(params[1]):
            x = encoder(w, x, None, Context(seed=3, layer=index))
        for index, w in enumerate(params[2]):
            y = decoder(w, y, x, Context(seed=3, layer=3 + index))
        return head(params[0], y, PAIRS, None)[0] / 20

    return jax.jit(lambda p: optimizer.update(jax.grad(loss)(p), optimizer.init(p), p)[0])(params)


CLIPPED = optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(1.0))


@pytest.mark.parametrize(
    ("optimizer", "plan"),
    [
        (optax.adafactor(0.1), Plan()),
        (optax.adafactor(0.1), Plan(fused_update=True, microbatches=2)),
        (optax.adamw(0.1, eps=1e-3), Plan(streamed=True, schedule="sqrt")),
        (CLIPPED, Plan(microbatches=2, loss_chunks=2)),
    ],
)
def test_the_optimizer_sees_each_layer_as_its_own_leaves(optimizer, plan):
    moved = train(TWO_STACKS, plan, PAIRS, optimizer, steps=1, devices=2, sharding="shard_map")[2]
    assert distance(moved, by_hand(optimizer)) < 1e-3


@pytest.mark.parametrize("policy", ["fused_update", "streamed"])
def test_global_clipping_cannot_be_fused(policy):
    with pytest.raises(Unsupported, match="global norm"):
        make_step(TWO_STACKS, CLIPPED, policy)


@pytest.mark.parametrize(
    ("plan", "devices", "reason"),
    [
        ("full", 3, "4 does not divide among 3 devices. Use a multiple of 3, such as 6"),
        ("full", 5, "needs 5 devices, and JAX has 4"),
        (Plan(microbatches=4), 2, "4 does not divide the batch of 2 on each device"),
        (Plan(loss_chunks=6), 1, "6 is more than the 5 positions"),
    ],
)
def test_what_does_not_divide_says_so(plan, devices, reason):
    with pytest.raises(Unsupported, match=reason):
        make_step(TWO_STACKS, optax.sgd(1.0), plan, devices=devices).trace(PAIRS)


def test_the_state_is_donated_and_dropout_changes_with_the_step():
    workload = make_workload(TINY, seq_len=2)
    batch = workload.sample_batch(jax.random.key(0), 2)
    step = make_step(workload, optax.sgd(0.0), "full", devices=1)
    first = step.init()
    second, before = step(first, batch)
    _, after = step(second, batch)
    assert first.params["outer"]["scale"].is_deleted()
    assert before["loss"] != after["loss"]


def test_a_batch_of_padding_changes_nothing():
    workload = make_workload(TINY, seq_len=2, kernels="reference")
    batch = {key: np.ones((1, 2, 16), "float32") for key in ("inputs", "targets")}
    losses, _, moved = train(workload, "none", batch | {"weights": np.zeros((1, 2))}, devices=1)
    assert not flat((losses, moved)).any()


def test_streamed_state_lives_on_the_host_and_is_summed_layer_by_layer():
    step = make_step(TWO_STACKS, optax.adam(0.1), "streamed", devices=2, sharding="shard_map")
    state = step.init()
    stacked = jax.tree.leaves((state.params["stacks"], state.opt_state["stacks"]))
    assert {leaf.sharding.memory_kind for leaf in stacked} == {"pinned_host"}
    sums = [e for e in equations(step.trace(PAIRS).jaxpr.jaxpr) if e.primitive.name == "psum"]
    assert {v.aval.shape for e in sums for v in e.outvars} == {(2,), (7, 128), (128, 128)}


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_a_fused_update_never_holds_the_whole_gradient(optimizer):
    model = {"name": "deep", "base": "vit_t", "layers": 32}
    plain, fused = (
        compiled_memory(cell(model, policy, seq_len=16, optimizer=optimizer)).temp_size_in_bytes
        for policy in ("full", "fused_update")
    )
    assert plain - fused >= 0.8 * 4 * 32 * 444_864


@pytest.mark.parametrize("plan", [{"microbatches": 4}, {"mlp_chunks": 4}])
def test_splitting_the_work_lowers_memory(plan):
    model = TINY | {"mlp": 2048}
    whole, split = (
        compiled_memory(cell(model, {"name": "x"} | fields, seq_len=64)).temp_size_in_bytes
        for fields in ({}, plan)
    )
    assert split < 0.5 * whole


def test_a_mask_is_called_on_each_part_and_noise_differs_between_layers():
    workload = Workload(
        init=lambda key: {"outer": {}, "stacks": ({"w": jnp.ones(2), "bias": jnp.ones(2)},)},
        embed=lambda outer, batch, ctx: (batch, None),
        stacks=(Stack(lambda params, x, shared, ctx: x, 2),),
        head=lambda outer, x, batch, ctx: (x.sum(), 1),
    )

    def moved(optimizer):
        return train(workload, "full", np.ones(1, "float32"), optimizer, 1, devices=1)[2]["stacks"][
            0
        ]

    decayed = moved(optax.add_decayed_weights(1, lambda part: {k: k != "bias" for k in part}))
    assert decayed["w"].all() and not decayed["bias"].any()
    assert abs(np.diff(moved(optax.add_noise(1, 0, 0))["w"])) > 1e-3
