from contextlib import nullcontext
from functools import partial

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.ad_checkpoint import checkpoint_name

from rematlab import Context, Plan, Unsupported, make_step, make_workload
from rematlab.analysis.compiler import peak_bytes
from rematlab.planner.export import plain_jax
from tests.helpers import TINY_LLAMA, distance, flat

WORKLOAD = make_workload(TINY_LLAMA | {"layers": 12, "dropout": 0, "vocab": 400}, seq_len=64)
PARAMS = jax.jit(WORKLOAD.init)(jax.random.key(0))
BATCH = jax.eval_shape(lambda: WORKLOAD.sample_batch(jax.random.key(0), 8))


def printed_step(plan):
    """A user's own train step, around the printed lines."""
    lines = {}
    exec(plain_jax(plan), lines)

    def block(layer, x):
        return WORKLOAD.stacks[0].block(layer, x, None, Context())

    def loss_sum(params, batch):
        outer, layers = params
        x = lines["apply_layers"](block, layers, WORKLOAD.embed(outer, batch, Context())[0])

        def head(x, targets):
            return WORKLOAD.head(outer, x, targets, Context())[0]

        return lines["summed_loss"](head, x, batch) if plan.loss_chunks > 1 else head(x, batch)

    def step(params, batch):
        if plan.microbatches > 1:
            loss, grads = lines["summed_value_and_grad"](loss_sum, params, batch)
        else:
            loss, grads = jax.value_and_grad(loss_sum)(params, batch)
        return jax.tree.map(lambda p, g: p - 1e-3 * g, params, grads), loss

    def init():
        params = jax.tree.map(jnp.array, PARAMS)
        (layers,) = params["stacks"]
        for rule in plan.layers:
            parts = (slice(rule.start), slice(rule.start, None))
            layers = [
                jax.tree.map(lambda x, part=part: jnp.array(x[part]), layers) for part in parts
            ]
        return params["outer"], layers

    return jax.jit(step, donate_argnums=0), init


@pytest.mark.parametrize(
    "plan",
    [
        Plan(save=["qkv", "context"], loss_chunks=4),
        Plan(offload=["mlp_in", "block_input"], microbatches=2),
        Plan(save="context", layers=[{"start": -5, "save": "everything"}]),
        Plan(layers=[{"start": -1, "save": "everything"}]),
        pytest.param(Plan(save="context", unroll=True), marks=pytest.mark.slow),
    ],
)
def test_the_printed_lines_take_the_same_step_in_the_same_memory(plan):
    step, init = printed_step(plan)
    theirs = step.lower(jax.eval_shape(init), BATCH).compile()
    own = make_step(WORKLOAD, optax.sgd(1e-3), plan, devices=1)
    ours = own.trace(BATCH).lower().compile()
    sizes = [peak_bytes(one.memory_analysis()) for one in (theirs, ours)]
    assert sizes[0] == pytest.approx(sizes[1], rel=0.03)

    batch, before = WORKLOAD.sample_batch(jax.random.key(1), 8), flat(PARAMS["outer"])
    state, metrics = ours(own.init(params=jax.tree.map(jnp.array, PARAMS)).replace(tx=None), batch)
    (outer, _), loss_sum = theirs(init(), batch)
    # Their loss is a sum, and ours a mean.
    assert float(loss_sum / metrics["weight"]) == pytest.approx(float(metrics["loss"]), rel=1e-4)
    expected = (flat(state.params["outer"]) - before) * float(metrics["weight"])
    assert distance(flat(outer) - before, expected) < 0.01


@pytest.mark.parametrize("tag", [None, "mlp_input", "mlp_in"])
def test_the_printed_lines_refuse_a_block_without_the_tags_that_they_keep(tag):
    def block(w, x):
        return jnp.sin(checkpoint_name(x @ w, tag) if tag else x @ w)

    lines, printed = {}, plain_jax(Plan(save="mlp_in"))
    exec(printed, lines)
    assert "checkpoint_name" in printed
    with nullcontext() if tag == "mlp_in" else pytest.raises(AssertionError, match="no mlp_in"):
        jax.eval_shape(partial(lines["apply_layers"], block), jnp.ones((3, 4, 4)), jnp.ones((2, 4)))


@pytest.mark.parametrize("plan", [Plan(fused_update=True), Plan.named("sqrt"), Plan(save="dot_1")])
def test_what_cannot_be_said_is_not_approximated(plan):
    with pytest.raises(Unsupported):
        plain_jax(plan)
