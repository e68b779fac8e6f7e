"""Train steps of other people's libraries, in which only `jit` is ours. It needs `libraries`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import rematlab

pytestmark = pytest.mark.acceptance
KEY = jax.random.key(0)


def keras_convolutions(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    keras = pytest.importorskip("keras")
    keras.utils.set_random_seed(0)
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            layers.Conv2D(32, 3, activation="gelu"),
            layers.SeparableConv2D(32, 3, activation="gelu"),
            layers.AveragePooling2D(2),
            layers.Dropout(0.25),
            layers.Conv2D(32, 3, activation="gelu"),
            layers.GlobalAveragePooling2D(),
            layers.BatchNormalization(),
            layers.Dense(10),
        ]
    )
    optimizer = keras.optimizers.SGD(0.1, momentum=0.9)
    optimizer.build(model.trainable_variables)
    cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    def loss(trainable, others, images, labels):
        logits, others = model.stateless_call(trainable, others, images, training=True)
        return cross_entropy(labels, logits), others

    def step(state, batch):
        trainable, others, moments = state
        (value, others), grads = jax.value_and_grad(loss, has_aux=True)(trainable, others, *batch)
        trainable, moments = optimizer.stateless_apply(moments, grads, trainable)
        return (trainable, others, moments), value

    variables = model.trainable_variables, model.non_trainable_variables, optimizer.variables
    state = tuple([one.value for one in group] for group in variables)
    images = jax.random.normal(KEY, (250, 28, 28, 1)) * jnp.linspace(0, 9, 250)[:, None, None, None]
    return jax.jit, step, state, (images, jnp.arange(250) % 10)


def haiku_transformer(monkeypatch):
    hk = pytest.importorskip("haiku")

    @hk.transform
    def loss(tokens):
        def normalized(x):
            return hk.LayerNorm(-1, create_scale=True, create_offset=True)(x)

        embed, length = hk.Embed(2000, 64), tokens.shape[1] - 1
        x, mask = embed(tokens[:, :-1]), jnp.tri(length, dtype=bool)[None, None]
        for _ in range(2):
            attention = hk.MultiHeadAttention(4, 16, w_init=hk.initializers.VarianceScaling())
            x += hk.dropout(hk.next_rng_key(), 0.1, attention(*[normalized(x)] * 3, mask=mask))
            mlp = hk.nets.MLP([256, 64], activation=jax.nn.gelu)
            x += mlp(normalized(x), dropout_rate=0.1, rng=hk.next_rng_key())
        logits = hk.Linear(2000)(normalized(x))
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    optimizer, tokens = optax.sgd(0.1, momentum=0.9), jax.random.randint(KEY, (14, 257), 0, 2000)

    def step(state, tokens):
        params, moments, key = state
        key, own = jax.random.split(key)
        value, grads = jax.value_and_grad(loss.apply)(params, own, tokens)
        updates, moments = optimizer.update(grads, moments)
        return (optax.apply_updates(params, updates), moments, key), value

    params = jax.jit(loss.init)(KEY, tokens)
    return jax.jit, step, (params, optimizer.init(params), jax.random.PRNGKey(1)), tokens


def flowjax_spline_flow(monkeypatch):
    flows, bijections, distributions, train = (
        pytest.importorskip(f"flowjax.{name}")
        for name in ("flows", "bijections", "distributions", "train")
    )
    flow = flows.masked_autoregressive_flow(
        KEY,
        base_dist=distributions.Normal(jnp.zeros(8)),
        transformer=bijections.RationalQuadraticSpline(knots=8, interval=4),
    )
    params, static = eqx.partition(flow, eqx.is_inexact_array)
    optimizer, loss = optax.sgd(0.01, momentum=0.9), train.losses.MaximumLikelihoodLoss()

    def step(state, x):
        params, moments = state
        value, grads = eqx.filter_value_and_grad(loss)(params, static, x)
        updates, moments = optimizer.update(grads, moments)
        return (eqx.apply_updates(params, updates), moments), value

    x = jax.random.laplace(KEY, (3000, 8))
    return eqx.filter_jit, step, (params, optimizer.init(params)), x


def largest_error(found, expected):
    """Of any leaf, over that leaf's norm. One that should be zero is held to the largest's."""
    pairs = list(zip(*map(jax.tree.leaves, (found, expected)), strict=True))
    floats = [pair for pair in pairs if jnp.issubdtype(pair[1].dtype, jnp.floating)]
    assert all(np.array_equal(x, y) for x, y in pairs if not jnp.issubdtype(y.dtype, jnp.floating))
    least = 1e-5 * max(np.linalg.norm(y) for _, y in floats)
    return max(np.linalg.norm(x - y) / max(np.linalg.norm(y), least) for x, y in floats)


@pytest.mark.parametrize("make", [keras_convolutions, haiku_transformer, flowjax_spline_flow])
def test_it_runs_in_a_third_of_its_temporaries_with_the_same_results(make, monkeypatch):
    jit, step, state, batch = make(monkeypatch)
    plain = jit(step)
    before = rematlab.inspect(plain, state, batch)
    budget = before.peak_bytes - 2 * before.temp_bytes // 3
    ours = rematlab.jit(step, budget=budget)
    found = ours(state, batch)
    planned, error = ours.planned, largest_error(found, plain(state, batch))
    sizes = (f"{one / 2**20:.1f}" for one in (before.peak_bytes, planned.peak_bytes, budget))
    print("\n{}: {} to {} of {} MiB".format(make.__name__, *sizes), end=", ")
    print(f"{planned.compiles} compiles, error {error:.1e}: {planned.plan.describe()}")
    assert planned.plan.splits and planned.peak_bytes <= budget
    assert error < 1e-4
