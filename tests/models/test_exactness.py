"""A user's model trains as it does without rematlab, or is refused in words."""

import functools
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, traverse_util

import rematlab
import rematlab.models.adapter  # It would take a patched function for good, if imported later.
from rematlab.measure.gradients import check_gradients
from tests.helpers import cell, distance
from tests.models import drawn_models as drawn
from tests.models.drawn_models import Draw, causes_to_refuse, draw, outcome

X = np.random.default_rng(0).normal(size=(4, 3, 2)).astype("float32")
QUICK_SEEDS = (10, 23, 40)


def assert_exact_or_rightly_refused(one):
    result = outcome(one)
    if isinstance(result, str):
        assert any(words in result for words in causes_to_refuse(one)), (result, one)
    else:
        assert result < 1e-4, one


@pytest.mark.parametrize(
    "seed",
    [s if s in QUICK_SEEDS else pytest.param(s, marks=pytest.mark.acceptance) for s in range(120)],
)
def test_a_drawn_model_and_optimizer(seed):
    assert_exact_or_rightly_refused(draw(seed))


@pytest.mark.parametrize(
    "one",
    [
        Draw(drawn.flax_nnx, "sharing", "words", optimizer="adamw by name"),
        Draw(drawn.flax_nnx, "buffers", "auxiliary loss", plan={"microbatches": 2}),
        Draw(drawn.linen, "buffers", "widened", optimizer="plateau", plan={"fused_update": True}),
        Draw(trait="stacked", carry="counter", optimizer="lamb"),
        Draw(loss="by index", optimizer="late scale", plan={"microbatches": 2}),
    ],
    ids=lambda one: f"{one.trait}, {one.carry}, {one.optimizer}",
)
def test_what_ordinary_models_have_runs_exactly(one):
    assert outcome(one) < 1e-5


@pytest.mark.parametrize(
    ("one", "words"),
    [
        (Draw(trait="constants"), "layer 1 differs from layer 0 in a setting or a function"),
        (Draw(drawn.flax_nnx, "constants"), "layer 1 differs"),
        (Draw(carry="counter in an if"), "needs a Python value"),
        (Draw(carry="rounded first"), "changes the dtype, from bfloat16 to float32"),
        (Draw(carry="late entry"), "changes the structure"),
        (Draw(optimizer="late scale", plan={"fused_update": True}), "needs them all"),
        (Draw(optimizer="rates by layer", plan={"streamed": True}), "treats layers differently"),
        (Draw(optimizer="lbfgs"), "value_fn"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_run_exactly_is_refused_by_name(one, words):
    assert words in outcome(one)


def adapted(init, block, head=lambda model, x, batch, ctx: ((x**2).sum(), x.size)):
    return rematlab.from_model(
        init=init,
        layers=lambda model: model["layers"],
        embed=lambda model, batch, ctx: (batch, None),
        block=lambda layer, x, shared, ctx: block(layer, x),
        head=head,
    )


def after_a_step(workload, optimizer=None, plan="full"):
    step = rematlab.make_step(workload, optimizer or optax.sgd(0.1), plan, devices=1)
    return step(step.init(), X)[0].params


def two(make):
    return lambda key: {"layers": [make(one) for one in jax.random.split(key)]}


def test_running_statistics_are_refused_unless_they_are_fixed():
    def norm(fixed):
        return two(lambda key: nnx.BatchNorm(2, use_running_average=fixed, rngs=nnx.Rngs(key)))

    with pytest.raises(rematlab.InputError, match="changes its own layers/0/mean"):
        after_a_step(adapted(norm(False), nnx.BatchNorm.__call__))
    # An NNX transform writes every variable back, which is no change.
    fixed = adapted(norm(True), nnx.jit(lambda layer, x: layer(x)))
    (stack,) = after_a_step(fixed, optax.adamw(0.1, weight_decay=1))["stacks"]
    assert (stack["var/value"].value == 1).all() and (stack["scale/value"] < 1).all()

    linen = nn.BatchNorm(use_running_average=False)
    with pytest.raises(rematlab.InputError, match="collection batch_stats"):
        after_a_step(
            adapted(
                two(lambda key: linen.init(key, X)),
                lambda layer, x: linen.apply(layer, x, mutable="batch_stats")[0],
            )
        )


def test_a_head_that_reaches_into_the_layers_is_refused():
    def penalised(model, x, batch, ctx):
        return x.sum() + optax.tree.norm(model), 1

    with pytest.raises(rematlab.InputError, match="head: depends on layers/0"):
        after_a_step(adapted(two(lambda key: jnp.ones(2)), jnp.multiply, penalised))

    def sowing(layer, x):
        layer.sow(nnx.Intermediate, "extra", layer(x).sum())
        return x

    def collecting(model, x, batch, ctx):
        return sum(jax.tree.leaves(nnx.state(model["layers"], nnx.Intermediate)), x.sum()), 1

    linear = two(lambda key: nnx.Linear(2, 2, rngs=nnx.Rngs(key)))
    with pytest.raises(rematlab.InputError, match="auxiliary loss"):
        after_a_step(adapted(linear, sowing, collecting))


def test_layers_that_differ_only_backward_or_by_a_count_in_python_are_refused():
    def damped(factor):
        function = jax.custom_vjp(lambda x: x)
        function.defvjp(lambda x: (x, None), lambda _, dy: (factor * dy,))
        return function

    calls = itertools.count(1)
    cases = [
        ([damped(1.0), damped(0.5)], lambda layer, x: layer["f"](x * layer["w"])),
        ([jnp.sin] * 2, lambda layer, x: x * layer["w"] / next(calls)),
    ]
    for functions, block in cases:
        model = {"layers": [{"w": np.ones(2, "float32"), "f": f} for f in functions]}
        with pytest.raises(rematlab.InputError, match="layer 1 differs"):
            after_a_step(adapted(lambda key, model=model: model, block))


@pytest.mark.parametrize(
    "mask",
    [
        functools.partial(jax.tree.map_with_path, lambda path, _: path[-1].key != "bias"),
        {"layers": [{"dense": {"kernel": True, "bias": False}}] * 2},
        # Written for the flat names, on which the first release called it.
        functools.partial(jax.tree.map_with_path, lambda p, _: p[-1].key.split("/")[1] != "bias"),
    ],
    ids=["jax", "tree", "flat"],
)
def test_a_mask_by_name_spares_the_bias_even_in_a_fused_update(mask):
    init = two(lambda key: {"dense": {"kernel": jnp.ones((2, 2)), "bias": jnp.ones(2)}})
    decay = optax.adamw(0.1, weight_decay=1, mask=mask)
    (stack,) = after_a_step(adapted(init, lambda layer, x: x), decay, "fused_update")["stacks"]
    np.testing.assert_allclose(stack["dense/kernel"], 0.9)
    np.testing.assert_allclose(stack["dense/bias"], 1)


def test_a_mask_that_cannot_see_into_a_list_is_refused_where_that_matters():
    def decay(choose):
        mask = functools.partial(traverse_util.path_aware_map, choose)
        return optax.adamw(0.1, weight_decay=1, mask=mask)

    workload = adapted(two(lambda key: {"bias": jnp.ones(2)}), lambda layer, x: x)
    with pytest.raises(rematlab.Unsupported, match=r"traverse_util.*jax\.tree\.map_with_path"):
        after_a_step(workload, decay(lambda path, _: path[-1] != "bias"))
    (stack,) = after_a_step(workload, decay(lambda path, _: path[0] == "layers"))["stacks"]
    np.testing.assert_allclose(stack["bias"], 0.9)


def test_a_mask_on_top_level_keys_acts_as_in_optax():
    init = two(lambda key: {"bias": jnp.ones(2)})
    decay = optax.adamw(0.1, weight_decay=1, mask=lambda tree: {k: "bias" not in k for k in tree})
    model = init(jax.random.key(0))
    updates, _ = decay.update(optax.tree.zeros_like(model), decay.init(model), model)
    (stack,) = after_a_step(adapted(init, lambda layer, x: x), decay)["stacks"]
    np.testing.assert_allclose(stack["bias"][0], 1 + updates["layers"][0]["bias"])


@pytest.mark.parametrize("plan", ["sqrt", rematlab.Plan(microbatches=2, fused_update=True)])
def test_a_block_may_clip_its_gradient(plan):
    clip = jax.custom_vjp(lambda x: x)
    clip.defvjp(lambda x: (x, None), lambda _, dy: (dy.clip(-0.05, 0.05),))

    def block(w, x):
        return clip(x * w)

    start = jnp.array([[1.0, 2.0], [0.5, 1.5]])
    workload = adapted(lambda key: {"layers": list(start)}, block)
    moved = after_a_step(workload, plan=plan)["stacks"][0][""] - start
    gradient = jax.grad(lambda w: (block(w[1], block(w[0], X)) ** 2).mean())(start)
    assert distance(moved, -0.1 * gradient) < 1e-5


def test_apply_stack_takes_a_carry_that_holds_more_than_arrays():
    def block(w, x, shared, ctx):
        return {"h": shared["act"](x["h"] * w), "name": x["name"]}

    x = {"h": jnp.asarray(X, "bfloat16"), "name": "stream"}
    y = rematlab.apply_stack(block, jnp.array([2.0, 3.0]), x, "sqrt", shared={"act": jnp.sin})
    assert y["name"] == "stream"
    np.testing.assert_allclose(y["h"], np.sin(3 * np.sin(2 * np.float32(x["h"]))), atol=1e-6)


def test_unrolled_layers_may_change_the_shape_of_x():
    def block(w, x, shared, ctx):
        return w * x[:, 1:]

    plan = rematlab.Plan(unroll=True)
    y = rematlab.apply_stack(block, jnp.array([2.0, 3.0]), X, plan)
    np.testing.assert_allclose(y, 6 * X[:, 2:], rtol=1e-6)
    workload = rematlab.Workload(
        init=lambda key: {"outer": {}, "stacks": (jnp.ones(2),)},
        embed=lambda outer, batch, ctx: (batch, None),
        stacks=(rematlab.Stack(block, 2),),
        head=lambda outer, x, batch, ctx: (x.reshape(4, 2).sum(), 1),
    )
    moved = after_a_step(workload, plan=plan)["stacks"][0] - 1
    np.testing.assert_allclose(moved, -0.1 * X[:, 2:].sum(), rtol=1e-5)


class Sowing(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = (
            self.param("w", nn.initializers.ones, 2)
            * self.variable("fixed", "c", jnp.ones, 2).value
            * x
        )
        self.sow("losses", "size", x.sum())
        return x


def test_a_linen_collection_is_never_trained_unasked_and_may_be_sown_to():
    def block(layer, x):
        y, sown = Sowing().apply({c: layer[c] for c in ("params", "fixed")}, x, mutable="losses")
        return y + sown["losses"]["size"][0]

    init = two(lambda key: Sowing().init(key, X))
    (stack,) = after_a_step(adapted(init, block))["stacks"]
    assert (stack["fixed/c"].value == 1).all() and (stack["params/w"] != 1).all()
    loaded = init(jax.random.key(0))
    with pytest.raises(rematlab.InputError, match="Linen collection fixed"):
        after_a_step(adapted(lambda key: loaded, block))


def test_a_buffer_that_trainable_picks_beside_weights_is_refused():
    parts = {"layers": lambda model: model.blocks, "embed": None, "block": None, "head": None}
    with pytest.raises(rematlab.Unsupported, match=r"picks blocks/0/gain/value, which is no nnx"):
        rematlab.from_model(
            init=drawn.flax_nnx("buffers").init, trainable=lambda path: "table" not in path, **parts
        )


def test_two_parts_of_a_block_draw_different_masks_from_one_nnx_dropout():
    def drop(layer, x, shared, ctx):
        return layer(x)

    workload = rematlab.from_model(
        init=lambda key: [nnx.Dropout(0.5, rngs=nnx.Rngs(key))],
        layers=list,
        embed=lambda model, batch, ctx: (batch, None),
        block=rematlab.Chain(drop, drop),
        head=lambda model, x, batch, ctx: ((x > 0).sum(), x.size),
    )
    step = rematlab.make_step(workload, optax.sgd(1.0), "full", devices=1)
    assert step(step.init(), np.ones(4000, "float32"))[1]["loss"] == pytest.approx(0.25, abs=0.03)


MODEL_FILE = """
import jax, rematlab
from tests.models import drawn_models as drawn

model, embed, block, head = drawn.functions(drawn.Draw(drawn.flax_nnx, "sharing"))
loaded = model.init(jax.random.key(0))
workload = rematlab.from_model(
    init=lambda key: loaded, layers=model.layers, embed=embed, block=block, head=head,
    optimizer=drawn.OPTIMIZERS["late scale"](),
    sample_batch=lambda key, size: jax.tree.map(lambda x: x[:size], drawn.batch_of(0)),
)
"""


@pytest.mark.parametrize(("fault", "wrong"), [("untied", "gradient"), ("by layer", "update")])
def test_the_grids_check_catches_an_adapter_that_changes_the_model(
    tmp_path, monkeypatch, fault, wrong
):
    if fault == "untied":
        monkeypatch.setattr("rematlab.models.skeleton.is_variable", lambda node: False)
        monkeypatch.setattr("rematlab.models.storage._trained", lambda slots, _: set(slots))
    else:
        monkeypatch.setattr("rematlab.train.optimizer._parts_agree", lambda *views: True)
    (tmp_path / "mine.py").write_text(f"{MODEL_FILE}# {fault}")
    row = check_gradients(cell(str(tmp_path / "mine.py"), batch_size=4), 2**34, 2**34)
    assert row["status"] == "wrong" and f"its {wrong} is off" in row["reason"]
