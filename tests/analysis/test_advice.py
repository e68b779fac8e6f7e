"""Following `by_hand` keeps the loss, the gradients and the state, in each framework.

Each model is made by a function that takes the wrapper for its `block`, and gives a step with its
arguments. The blocks have their own weights, and state and dropout where the framework has them.
"""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from rematlab.analysis.jaxpr_counts import JaxprCounts

WIDTH, HIDDEN, LAYERS = 4, 32, 3
KEY = jax.random.key(0)
X = np.linspace(-1, 1, 16 * WIDTH, dtype="float32").reshape(16, WIDTH)
WRAPPERS = {
    "jax.checkpoint": jax.checkpoint,
    "nn.remat": nn.remat,
    "nnx.remat": nnx.remat,
    "eqx.filter_checkpoint": eqx.filter_checkpoint,
    "hk.remat": hk.remat,
}


def unwrapped(function):
    return function


def drawn(shapes):
    """Weights for these shapes, without compiling an initializer."""
    random = np.random.default_rng(0)
    return jax.tree.map(lambda x: random.uniform(0.1, 0.5, x.shape).astype(x.dtype), shapes)


def plain_jax(wrap):
    @wrap
    def block(w, x):
        return jnp.sin(x @ w) @ w.T

    def loss(weights):
        x = X
        for w in weights:
            x = block(w, x)
        return x.sum()

    return jax.value_and_grad(loss), drawn([np.empty((WIDTH, HIDDEN), "float32")] * LAYERS)


def haiku_layers(x):
    hidden = hk.dropout(hk.next_rng_key(), 0.5, jnp.sin(hk.Linear(HIDDEN)(x)))
    return hk.ExponentialMovingAverage(0.9)(x) + hk.Linear(WIDTH)(hidden)


def haiku_step(apply_block):
    @hk.transform_with_state
    def net(x):
        for _ in range(LAYERS):
            x = apply_block(x)
        return x.sum()

    params, state = drawn(jax.eval_shape(net.init, KEY, X))
    return jax.value_and_grad(lambda p: net.apply(p, state, KEY, X), has_aux=True), params


def haiku_function(wrap):
    def block(x):
        return jnp.sin(haiku_layers(x))

    return haiku_step(lambda x: wrap(block)(x))


def haiku_method(wrap):
    class Block(hk.Module):
        def __call__(self, x):
            return jnp.sin(haiku_layers(x))

    return haiku_step(lambda x: wrap(Block())(x))


def around_haiku(wrap):
    net = hk.transform(lambda x: hk.nets.MLP([HIDDEN, WIDTH], activation=jnp.sin)(x))

    @wrap
    def block(params, x):
        return jnp.sin(net.apply(params, None, x))

    def loss(params):
        return block(params[1], block(params[0], X)).sum()

    return jax.value_and_grad(loss), drawn([jax.eval_shape(net.init, KEY, X)] * 2)


def linen_layers(x):
    hidden = nn.BatchNorm(use_running_average=False)(jnp.sin(nn.Dense(HIDDEN)(x)))
    return nn.Dense(WIDTH)(nn.Dropout(0.5, deterministic=False)(hidden))


def linen_step(apply_block, base=nn.Module):
    class Net(base):
        @nn.compact
        def __call__(self, x):
            for _ in range(LAYERS):
                x = apply_block(self, x)
            return x.sum()

    variables = drawn(jax.eval_shape(Net().init, KEY, X))

    def loss(params):
        return Net().apply(variables | {"params": params}, X, rngs=KEY, mutable="batch_stats")

    return jax.value_and_grad(loss, has_aux=True), variables["params"]


def linen_module(wrap):
    class Block(nn.Module):
        @wrap
        @nn.compact
        def __call__(self, x):
            return jnp.sin(linen_layers(x))

    return linen_step(lambda _, x: Block()(x))


def linen_method(wrap):
    class Base(nn.Module):
        @wrap
        def block(self, x):
            return jnp.sin(linen_layers(x))

    return linen_step(lambda net, x: net.block(x), Base)


def linen_function(wrap):
    @wrap
    def block(_, x):
        return jnp.sin(linen_layers(x))

    return linen_step(block)


def pure_function_in_linen(wrap):
    @wrap
    def block(x):
        return jnp.sin(jnp.sin(jnp.tile(x, 8)))[:, :WIDTH]

    return linen_step(lambda _, x: block(nn.Dense(WIDTH)(x)))


class NnxLayers(nnx.Module):
    def __init__(self, seed):
        self.w = nnx.Param(np.linspace(0, seed + 1, WIDTH * HIDDEN, dtype="float32"))
        self.mean = nnx.BatchStat(jnp.zeros(()))

    def weights(self):
        return self.w.get_value().reshape(WIDTH, HIDDEN)


def nnx_step(layers, apply_block):
    def loss(model):
        x = X
        for layer in model:
            x = apply_block(layer, x)
        return x.sum()

    graph, state = nnx.split(nnx.List(layers))

    def step(state):
        model = nnx.merge(graph, state, copy=True)
        return nnx.value_and_grad(loss)(model), nnx.state(model, nnx.Not(nnx.RngKey))

    return step, state


def nnx_method(wrap):
    class Block(NnxLayers):
        def __init__(self, seed):
            super().__init__(seed)
            self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(seed))

        @wrap
        def __call__(self, x):
            self.mean.set_value(x.mean())
            return self.dropout(jnp.sin(x @ self.weights())) @ self.weights().T

    return nnx_step(map(Block, range(LAYERS)), lambda layer, x: layer(x))


def nnx_function(wrap):
    @wrap
    def block(layer, x):
        layer.mean.set_value(x.mean())
        return jnp.sin(x @ layer.weights()) @ layer.weights().T

    return nnx_step(map(NnxLayers, range(LAYERS)), block)


def equinox_step(layers, apply_block):
    weights, rest = eqx.partition(layers, eqx.is_array)
    leaves, structure = jax.tree.flatten(weights)

    def loss(leaves):
        x = X
        for layer in eqx.combine(structure.unflatten(leaves), rest):
            x = apply_block(layer, x)
        return x.sum()

    return jax.value_and_grad(loss), drawn(leaves)


def equinox_method(wrap):
    class Block(eqx.Module):
        w: jax.Array
        activation: object

        @wrap
        def __call__(self, x):
            return self.activation(x @ self.w) @ self.w.T

    layers = [Block(np.empty((WIDTH, HIDDEN), "float32"), jnp.sin)] * LAYERS
    return equinox_step(layers, lambda layer, x: layer(x))


def equinox_function(wrap):
    @wrap
    def block(layer, x):
        return jnp.sin(jax.vmap(layer)(x))

    return equinox_step([eqx.nn.MLP(WIDTH, WIDTH, HIDDEN, 1, jnp.sin, key=KEY)] * LAYERS, block)


# Each is written in the way that its advice must name.
MODELS = [
    (plain_jax, ""),
    (haiku_function, "where it is called"),
    (haiku_method, "where it is called"),
    (around_haiku, ""),
    (linen_module, "Decorate its __call__"),
    (linen_method, ""),
    (linen_function, "the module that calls it as its first argument"),
    (pure_function_in_linen, ""),
    (nnx_method, "Decorate its __call__"),
    (nnx_function, "the modules that it uses as arguments"),
    (equinox_method, ""),
    (equinox_function, ""),
]


@pytest.mark.parametrize(("make", "how"), MODELS, ids=[make.__name__ for make, _ in MODELS])
def test_the_advised_checkpoint_saves_memory_and_changes_no_result(make, how):
    step, weights = make(unwrapped)
    plain = JaxprCounts(traced := jax.jit(step).trace(weights))
    (advice,) = (one for one in plain.wraps(None, 1) if one.name.lower().endswith("block"))
    assert how in str(advice)
    # The same weights must serve, so that a user's checkpoints still load.
    followed = jax.jit(make(WRAPPERS[advice.checkpoint.name])[0]).trace(weights)
    found, expected = (one.lower().compile()(weights) for one in (followed, traced))
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4), found, expected
    )
    before, after = (
        sum(row["bytes"] for row in one.forward.saved()) for one in (plain, JaxprCounts(followed))
    )
    assert before - after >= advice.frees_bytes > 0
