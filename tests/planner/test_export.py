import jax
import jax.numpy as jnp
import optax
import pytest

from rematlab import Context, Plan, Unsupported, make_step, make_workload
from rematlab.measure.program import peak_bytes
from rematlab.planner.export import maxtext, plain_jax
from rematlab.remat.trees import tree_bytes
from tests.helpers import TINY_LLAMA

WORKLOAD = make_workload(TINY_LLAMA | {"layers": 12, "dropout": 0, "vocab": 400}, seq_len=64)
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
            loss, grads = None, lines["summed_gradient"](loss_sum, params, batch)
        else:
            loss, grads = jax.value_and_grad(loss_sum)(params, batch)
        return jax.tree.map(lambda p, g: p - 1e-3 * g, params, grads), loss

    def init():
        params = WORKLOAD.init(jax.random.key(0))
        (layers,) = params["stacks"]
        for rule in plan.layers:
            parts = (slice(rule.start), slice(rule.start, None))
            layers = [
                jax.tree.map(lambda x, part=part: jnp.array(x[part]), layers) for part in parts
            ]
        return params["outer"], layers

    return jax.jit(step, donate_argnums=0), jax.eval_shape(init)


@pytest.mark.parametrize(
    "plan",
    [
        Plan(save=["qkv", "context"], loss_chunks=4),
        Plan(offload=["mlp_in", "block_input"], microbatches=2),
        Plan(save="context", layers=[{"start": -5, "save": "everything"}]),
    ],
)
def test_the_printed_lines_compile_to_the_same_memory(plan):
    step, params = printed_step(plan)
    theirs = peak_bytes(step.lower(params, BATCH).compile().memory_analysis())
    ours = make_step(WORKLOAD, optax.sgd(1e-3), plan, devices=1).trace(BATCH).lower().compile()
    second_gradient = tree_bytes(params) * (plan.microbatches > 1)
    assert theirs == pytest.approx(peak_bytes(ours.memory_analysis()) + second_gradient, rel=0.03)


def test_maxtext_gets_its_own_names_and_the_size_of_a_microbatch():
    assert maxtext(Plan(save="context", offload="block_input", microbatches=2), 8) == (
        "remat_policy=custom context=device decoder_layer_input=offload "
        "per_device_batch_size=4 gradient_accumulation_steps=2"
    )


@pytest.mark.parametrize("export", [plain_jax, lambda plan: maxtext(plan, 1)])
@pytest.mark.parametrize("plan", [Plan(fused_update=True), Plan.named("sqrt"), Plan(save="dot_1")])
def test_what_cannot_be_said_is_not_approximated(export, plan):
    with pytest.raises(Unsupported):
        export(plan)
