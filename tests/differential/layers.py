"""The parts that drawn programs are made of. To cover something new, add a function with `@layer`.

A layer is `layer(w, x, world) -> x`, where `x` is `[batch, WIDTH]`. A combinator makes a layer of
two others. A layer may be something that JAX itself refuses in some places: such a draw is dropped.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import io_callback

WIDTH, HIDDEN, BATCH = 8, 32, 256
LAYERS, COMBINATORS = [], []


def layer(function):
    LAYERS.append(function)
    return function


def combinator(function):
    COMBINATORS.append(function)
    return function


class World(NamedTuple):
    """A layer's random key, a mutable array that it may add to, and a function that notes calls."""

    key: jax.Array
    total: jax.Ref
    note: Callable

    def at(self, index):
        return self._replace(key=jax.random.fold_in(self.key, index))


@layer
def mlp(w, x, world):
    return x + jax.nn.gelu(x @ w["up"]) @ w["down"]


@layer
def tagged(w, x, world):
    return x + jnp.tanh(checkpoint_name(x @ w["up"], "hidden")) @ w["down"]


@layer
def towers(w, x, world):
    return jnp.tanh(x @ w["up"]) @ w["down"] * jax.nn.sigmoid(jnp.cos(x @ w["down"].T) @ w["up"].T)


@layer
def convolved(w, x, world):
    kernel = w["up"].reshape(WIDTH, WIDTH, -1)
    return x + jnp.tanh(lax.conv(x.T[None], kernel, (1,), "SAME"))[0].T


@layer
def routed(w, x, world):
    best = lax.stop_gradient(x @ w["up"]).argmax(-1)
    return x + jnp.tanh(w["down"][best] * x)


@layer
def dropout(w, x, world):
    hidden = jnp.tanh(x @ w["up"])
    return x + jnp.where(jax.random.bernoulli(world.key, 0.8, hidden.shape), hidden, 0) @ w["down"]


@layer
def batch_statistics(w, x, world):
    hidden = x @ w["up"]
    return x + jnp.tanh((hidden - hidden.mean(0)) * lax.rsqrt(hidden.var(0) + 0.1)) @ w["down"]


@layer
def contrastive(w, x, world):
    similarities = jnp.tanh(x @ w["up"]) @ jnp.tanh(x @ w["down"].T).T / HIDDEN
    both_ways = jax.nn.log_softmax(similarities, 0) + jax.nn.log_softmax(similarities, 1)
    return x * (1 + jnp.diag(both_ways)[:, None] / 20)


@layer
def attention(w, x, world):
    heads = jnp.tanh(x @ w["up"]).reshape(2, -1, 4, WIDTH)
    mixed = jax.nn.dot_product_attention(heads, heads[:, ::-1], heads, is_causal=True)
    return x + mixed.reshape(-1, HIDDEN) @ w["down"]


@layer
def segment_sums(w, x, world):
    # Some ids are out of range, and are dropped.
    ids = jax.random.randint(world.key, x.shape[:1], 0, 12)
    sums = jax.ops.segment_sum(jnp.tanh(x @ w["up"]), ids, 10)
    return x + jnp.tanh(sums / 4).at[ids].get(mode="fill", fill_value=0.5) @ w["down"]


@layer
def largest_of_the_batch(w, x, world):
    hidden = jnp.sin(x @ w["up"] / 9)
    return x + jnp.tanh(hidden - hidden.max(0) + hidden.min(1, keepdims=True)) @ w["down"]


@layer
def running_sums(w, x, world):
    hidden = jnp.tanh(x @ w["up"])
    return x + jnp.sin(jnp.cumsum(hidden, 0) / 16 + jnp.cumsum(hidden, 1) / 4) @ w["down"]


@layer
def depthwise(w, x, world):
    kernel, images = w["up"].reshape(HIDDEN, 1, WIDTH), x.reshape(2, -1, WIDTH).mT
    hidden = lax.conv_general_dilated(images, kernel, (1,), "SAME", feature_group_count=WIDTH)
    return x + jnp.tanh(hidden.mT.reshape(-1, HIDDEN)) @ w["down"]


@layer
def steps_by_example(w, x, world):
    def settled(row, steps):
        def step(carry):
            return jnp.tanh(carry[0] @ fixed["up"]) @ fixed["down"], carry[1] + 1

        return lax.while_loop(lambda carry: carry[1] < steps, step, (row, 0))[0]

    fixed, rows = lax.stop_gradient((w, x))
    return mlp(w, x + jax.vmap(settled)(rows, jnp.arange(len(x)) % 4), world)


@layer
def weakly_typed(w, x, world):
    return x + w["scale"] * jnp.sin(jnp.tanh(x @ w["up"])) @ w["down"]


# Neither rule is the true derivative, so that losing one shows.
damped, steep = jax.custom_vjp(lambda x: jnp.sin(x)), jax.custom_jvp(lambda x: jnp.sin(x))
damped.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (0.5 * g * jnp.cos(x),))
steep.defjvps(lambda t, _, x: 2 * t * jnp.cos(x))


@layer
def custom_derivatives(w, x, world):
    return x + steep(damped(x @ w["up"])) @ w["down"]


@layer
def rule_with_a_closure(w, x, world):
    mask = (x @ w["up"] > 0).astype(x.dtype)
    masked = jax.custom_vjp(lambda h: h)
    masked.defvjp(lambda h: (h, None), lambda _, g: (g * mask,))
    return x + masked(jnp.tanh(x @ w["up"])) @ w["down"]


@layer
def inner_gradient(w, x, world):
    return x + 0.3 * jax.grad(lambda x: jnp.tanh(x @ w["up"]).sum())(x)


@layer
def complex_numbers(w, x, world):
    z = jnp.sin(0.3 * (x + 0.5j * jnp.tanh(x)) @ (w["up"] + 1j * w["down"].T))
    return x + (jnp.fft.fft(z) @ w["down"].astype(z.dtype)).real / HIDDEN**0.5


@layer
def float8(w, x, world):
    rounded = w["up"].astype(jnp.float8_e4m3fn).astype(x.dtype)
    return x + jnp.tanh(x @ (w["up"] + lax.stop_gradient(rounded - w["up"]))) @ w["down"]


@layer
def int8(w, x, world):
    narrow = (40 * w["up"]).astype(jnp.int8)
    gram = lax.dot(narrow.T, narrow, preferred_element_type=jnp.int32)
    return x + jnp.tanh(x @ w["up"] @ (gram / 5000)) @ w["down"]


def _positive_definite(w):
    return w["up"] @ w["up"].T + jnp.diag(jnp.arange(1.0, 3 * WIDTH, 3))


@layer
def solved(w, x, world):
    return x + jnp.tanh(jnp.linalg.solve(_positive_definite(w), x.T).T @ w["up"]) @ w["down"]


@layer
def factored(w, x, world):
    matrix = _positive_definite(w)
    scaled = x @ jnp.linalg.cholesky(matrix) / jnp.linalg.eigvalsh(matrix)
    return x + jnp.tanh(scaled @ w["up"]) @ w["down"]


@layer
def while_loop(w, x, world):
    norm = lax.while_loop(lambda s: s > 1, lambda s: s / 2, lax.stop_gradient(abs(x).max()))
    return mlp(w, norm * x, world)


@layer
def mutable_array(w, x, world):
    world.total[...] += lax.stop_gradient(jnp.mean(x**2))
    return mlp(w, x, world)


@layer
def debug_callback(w, x, world):
    hidden = jnp.tanh(x @ w["up"])
    jax.debug.callback(world.note, jnp.mean(hidden**2))
    return x + jnp.sin(hidden) @ w["down"]


@layer
def input_and_output(w, x, world):
    io_callback(world.note, None, lax.stop_gradient(jnp.mean(x**2)))
    return mlp(w, x, world)


def _both(first, second, world):
    return lambda w, x, key: second(w, first(w, x, world._replace(key=key)), world.at(1))


@combinator
def jit(first, second, draw):
    return lambda w, x, world: jax.jit(_both(first, second, world))(w, x, world.key)


@combinator
def checkpoint(first, second, draw):
    return lambda w, x, world: jax.checkpoint(_both(first, second, world))(w, x, world.key)


@combinator
def cond(first, second, draw):
    def run(w, x, world):
        return lax.cond(x[0, 0] > 0, lambda: first(w, x, world), lambda: second(w, x, world))

    return run


@combinator
def vmap(first, second, draw):
    def run(w, x, world):
        halves = jax.vmap(lambda half: first(w, half, world))(x.reshape(2, -1, WIDTH))
        return halves.reshape(x.shape)

    return run


@combinator
def scan(first, second, draw):
    length, reverse = draw.choice([1, 3, 7, 12]), draw.random() < 0.5

    def run(w, x, world):
        def step(x, index):
            x = jnp.tanh(first(w, x, world.at(index)))
            return x, x.mean(0)

        x, means = lax.scan(step, x, jnp.arange(length), reverse=reverse)
        return x + jnp.linspace(0, 1, length) @ means

    return run
