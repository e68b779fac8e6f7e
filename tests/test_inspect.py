"""`rematlab.inspect` on a user's own step: its verdict, its advice, and how results are shown."""

import re

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import rematlab
from rematlab.analysis.modules import module_groups
from rematlab.spec.units import parse_bytes
from tests.helpers import peak_of
from tests.test_jit import step_of

BATCH, WIDTH, HIDDEN, LAYERS = 256, 8, 64, 6
X = jax.ShapeDtypeStruct((BATCH, WIDTH), jnp.float32)
WEIGHTS = [(jnp.ones((WIDTH, HIDDEN)), jnp.ones((HIDDEN, WIDTH)))] * LAYERS
HIDDEN_BYTES = 4 * BATCH * HIDDEN


def layer(w, x):
    hidden = jnp.sin(x @ w[0])
    return hidden @ w[1]


def loss_with(one_layer):
    def loss(weights, x):
        for w in weights:
            x = one_layer(w, x)
        return x.sum()

    return loss


def scanned_loss(weights, x):
    stacked = jax.tree.map(lambda *each: jnp.stack(each), *weights)
    return jax.lax.scan(lambda x, w: (layer(w, x), None), x, stacked)[0].sum()


@pytest.mark.parametrize("loss", [loss_with(layer), loss_with(jax.jit(layer)), scanned_loss])
def test_saved_bytes_are_grouped_by_function_and_line_and_the_advice_counts_each_call(loss):
    found = rematlab.inspect(step_of(loss), WEIGHTS, X)
    # Each layer keeps a sine and a cosine.
    line = f"test_inspect.py:{layer.__code__.co_firstlineno + 1}"
    assert found.by_line[line] == 2 * LAYERS * HIDDEN_BYTES
    assert next(iter(found.by_module)).endswith("/layer")
    assert found.gradient_bytes == 4 * 2 * WIDTH * HIDDEN * LAYERS
    # All but one layer's 128 KiB.
    assert found.by_hand[0].startswith("jax.checkpoint around layer (test_inspect.py:")
    assert "6 calls) frees about 640 KiB" in found.by_hand[0]


def test_following_the_advice_costs_what_it_says():
    plain, wrapped = (
        rematlab.inspect(step_of(loss_with(one)), WEIGHTS, X)
        for one in (layer, jax.checkpoint(layer))
    )
    assert f"for {wrapped.flops / plain.flops - 1:.0%} more FLOPs" in plain.by_hand[0]
    assert not wrapped.by_hand


def test_the_advice_frees_no_more_than_the_compiler_holds():
    def cheap_to_redo(w, x):
        return jax.nn.gelu(jax.nn.gelu(x @ w[0])) @ w[1]

    found = rematlab.inspect(step_of(loss_with(cheap_to_redo)), WEIGHTS, X)
    assert sum(found.by_line.values()) > found.temp_bytes and "upper bounds" in str(found)
    freed = parse_bytes(re.search(r"frees about (.*?),", found.by_hand[0])[1])
    assert found.temp_bytes / 2 < freed < found.temp_bytes


def test_the_verdict_follows_the_budget():
    step = jax.jit(step_of(loss_with(layer)))
    peak = peak_of(step.lower(WEIGHTS, X).compile())
    fitting, not_fitting = (rematlab.inspect(step, WEIGHTS, X, budget=b) for b in (peak, peak - 1))
    assert (fitting.fits, not_fitting.fits) == (True, False)
    assert "It fits" in str(fitting) and "It does not fit" in str(not_fitting)


def test_only_a_state_that_is_returned_and_not_donated_is_warned_of():
    step, loss = step_of(loss_with(layer)), loss_with(layer)
    (warning,) = rematlab.inspect(step, WEIGHTS, X).warnings
    assert "24.0 KiB of it is held twice" in warning
    assert not rematlab.inspect(jax.jit(step, donate_argnums=0), WEIGHTS, X).warnings
    assert not rematlab.inspect(jax.grad(loss), WEIGHTS, X).warnings


class Cell(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(WIDTH)(jnp.sin(nn.Dense(HIDDEN)(x)))


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        return Cell(name="decoder")(Cell()(Cell()(x))).sum()


def test_linen_modules_go_by_their_names():
    params = jax.eval_shape(Net().init, jax.random.key(0), X)
    found = rematlab.inspect(jax.grad(Net().apply), params, X)
    assert found.by_module["Net/Cell_*"] == 2 * found.by_module["Net/decoder"] == 4 * HIDDEN_BYTES
    assert found.by_hand[0].startswith("nn.remat around Cell (")


class NnxCell(nnx.Module):
    def __init__(self, rngs):
        self.up = nnx.Linear(WIDTH, HIDDEN, rngs=rngs)
        self.down = nnx.Linear(HIDDEN, WIDTH, rngs=rngs)

    def __call__(self, x):
        return self.down(jnp.sin(self.up(x)))


def test_a_function_from_nnx_jit_is_taken_with_its_donation():
    def step(model, x):
        grads = nnx.grad(lambda model: model(x).sum())(model)
        nnx.update(model, jax.tree.map(jnp.subtract, nnx.state(model), grads))

    model = nnx.Sequential(*(NnxCell(nnx.Rngs(seed)) for seed in range(3)))
    jitted = nnx.jit(step, donate_argnums=0)
    found = rematlab.inspect(jitted, model, X)
    assert found.peak_bytes == peak_of(jitted.lower(model, X).compile()) and not found.warnings
    assert found.by_hand[0].startswith("nnx.remat around NnxCell (")
    assert rematlab.inspect(nnx.jit(step), model, X).warnings


def test_a_function_from_filter_jit_is_taken_with_its_donation_and_its_plain_numbers():
    def step(x, model, repeats):
        def loss(model):
            return sum(jax.vmap(lambda x: model(x, key=key))(x).sum() for _ in range(repeats))

        return eqx.apply_updates(model, eqx.filter_grad(loss)(model))

    key = jax.random.key(0)
    model = eqx.nn.Sequential([eqx.nn.MLP(WIDTH, 2, HIDDEN, 2, key=key), eqx.nn.Dropout(0.1)])
    args = jnp.ones(X.shape), model, 2
    jitted = eqx.filter_jit(step, donate="all-except-first")
    found = rematlab.inspect(jitted, *args)
    assert found.peak_bytes == pytest.approx(
        peak_of(jitted.lower(*args).compile().compiled), abs=64
    )
    assert not found.warnings and rematlab.inspect(eqx.filter_jit(step), *args).warnings
    # Dropout branches on a Python bool.
    ours = rematlab.jit(step, static_argnums=2)(*args)
    assert eqx.tree_equal(ours, eqx.filter_jit(step)(*args), rtol=1e-5)


def test_a_step_under_our_jit_is_shown_under_its_plan_and_the_plan_names_what_to_wrap():
    loss = rematlab.checkpoint(loss_with(layer))
    budget = int(0.6 * rematlab.inspect(step_of(loss_with(layer)), WEIGHTS, X).peak_bytes)
    step = rematlab.jit(step_of(loss), budget=budget, split=False)
    planned, found = step.plan(WEIGHTS, X), rematlab.inspect(step, WEIGHTS, X)
    assert (found.peak_bytes, found.budget_bytes) == (planned.peak_bytes, budget)
    assert "jax.checkpoint around layer" in planned.by_hand[0]
    assert planned.by_hand[0] in str(planned) and "segments:" in planned._repr_html_()


def test_splitting_frees_what_inspect_says_and_a_split_step_has_no_saved_tensors():
    def step(weights, points):
        return jax.grad(loss_with(layer))(weights, points)

    points = jax.ShapeDtypeStruct((16 * BATCH, WIDTH), jnp.float32)
    plain = rematlab.inspect(step, WEIGHTS[:2], points)
    (words,) = plain.suggested_splits
    pieces = re.fullmatch(r"split the 4,096 points of .*test_inspect.py.* into (\d+) pieces", words)
    assert pieces and words in str(plain) and "counted and not compiled" in str(plain)
    in_pieces = rematlab.jit(step, plan=rematlab.Plan(microbatches=int(pieces[1])))
    split = rematlab.inspect(in_pieces, WEIGHTS[:2], points)
    freed_bytes = plain.temp_bytes - split.temp_bytes
    assert plain.freed_by_splits_bytes == pytest.approx(freed_bytes, rel=0.1)
    assert (split.saved, split.gradient_bytes, split.freed_by_splits_bytes) == ([], None, None)
    assert split.flops == plain.flops and "Saved for the backward pass" not in str(split)


def test_a_step_that_no_split_helps_is_told_so():
    square = jax.ShapeDtypeStruct((64, 64), jnp.float32)
    found = rematlab.inspect(lambda x: jnp.linalg.cholesky(x @ x.T).sum(), square)
    assert found.freed_by_splits_bytes == 0 and "no split was found" in str(found)


def test_a_model_is_taken_by_name_and_its_name_stays_text():
    model = {"name": "<b>m", "base": "mlp", "layers": 2}
    found = rematlab.inspect(model, policy="none", batch_size=4, budget="1KiB")
    assert not found.fits and found.saved and "batch_size 4" in repr(found)
    assert "<table>" in found._repr_html_() and "<b>" not in found._repr_html_()
    with pytest.raises(rematlab.InputError, match="batch_size: is a setting of a model"):
        rematlab.inspect(layer, batch_size=4)


def test_large_modules_are_opened_and_small_ones_share_a_group():
    sizes = {"N/B_0/a": 40, "N/B_1/a": 20, "N/B_1/b": 30, "N/c/x": 6, "N/c/y": 1, "N/d": 2, "": 1}
    groups = module_groups(sizes, 4)
    assert [groups[module] for module in sizes] == [
        *("N/B_*/a", "N/B_*/a", "N/B_*/b", "N/c", "N/c", "(others)", "(others)")
    ]
