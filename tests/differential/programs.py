"""Draws whole train steps from a seed. To cover a new kind of step, add one with `@gradient`."""

import random
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tests.differential.layers import BATCH, COMBINATORS, HIDDEN, LAYERS, WIDTH, World

GRADIENTS = []


def gradient(function):
    """Registers `function(loss, params, x) -> (gradients, other results)`."""
    GRADIENTS.append(function)
    return function


@gradient
def plain(loss, params, x):
    results, grads = jax.value_and_grad(loss, has_aux=True)(params, x)
    return grads, results


@gradient
def last_layer_alone(loss, params, x):
    grads, aux = jax.grad(lambda last: loss([*params[:-1], last], x), has_aux=True)(params[-1])
    return [*jax.tree.map(jnp.zeros_like, params[:-1]), grads], aux


@gradient
def by_example(loss, params, x):
    each = jax.vmap(jax.grad(loss, has_aux=True), (None, 0))
    grads, aux = each(params, x.reshape(4, -1, WIDTH))
    return jax.tree.map(lambda g: g.mean(0), grads), aux


@gradient
def penalty(loss, params, x):
    return jax.grad(lambda p: (jax.grad(lambda x: loss(p, x)[0])(x) ** 2).sum())(params), None


@gradient
def hessian_times_vector(loss, params, x):
    return jax.jvp(jax.grad(lambda p: loss(p, x)[0]), (params,), (params,))


class WorkloadStep(NamedTuple):
    """A step `(params, x, key, total, rate) -> (params, results)`.

    Attributes:
        step: Makes it, from a wrapper for its loss and a function that its callbacks call.
    """

    description: str
    step: Callable
    params: list
    batches: list
    donates: bool


def _layer(draw, depth=0):
    if depth == 2 or draw.random() < (0.85 if depth else 0.65):
        chosen = draw.choice(LAYERS)
        return chosen, chosen.__name__
    combine = draw.choice(COMBINATORS)
    (first, one), (second, other) = _layer(draw, depth + 1), _layer(draw, depth + 1)
    return combine(first, second, draw), f"{combine.__name__}({one}, {other})"


def program(seed):
    draw = random.Random(seed)
    rng = np.random.default_rng(draw.getrandbits(32))
    layers, names = zip(*(_layer(draw) for _ in range(draw.randint(3, 4))), strict=True)
    skips = [draw.randrange(index + 1) if draw.random() < 0.3 else None for index in range(4)]
    differentiate = plain if draw.random() < 0.4 else draw.choice(GRADIENTS)

    def make_step(wrap, note):
        def step(params, x, key, total, rate):
            def loss(params, x):
                seen = [x]
                for index, (layer, w) in enumerate(zip(layers, params, strict=True)):
                    x = layer(w, x, World(key, total, note).at(index))
                    x = x if skips[index] is None else x + seen[skips[index]]
                    seen.append(x)
                # The root's derivative is infinite, and must not be multiplied by zero.
                aux = {"rows": (x[:, 0] > 0).sum(), "root": jnp.sqrt(0 * abs(x[0, 0])), "one": 1.0}
                return jnp.mean(x**2), aux

            grads, results = differentiate(wrap(loss), params, x)
            return jax.tree.map(lambda w, g: w - rate * jnp.tanh(g), params, grads), (
                grads,
                results,
            )

        return step

    def normal(*shape):
        return jnp.asarray(rng.normal(0, shape[0] ** -0.5, shape), jnp.float32)

    params = [
        {"up": normal(WIDTH, HIDDEN), "down": normal(HIDDEN, WIDTH), "scale": jnp.full(WIDTH, 0.5)}
        for _ in layers
    ]
    batches = [BATCH**0.5 * normal(BATCH, WIDTH) for _ in range(2)]
    description = f"{differentiate.__name__} of {', '.join(names)}"
    return WorkloadStep(description, make_step, params, batches, draw.random() < 0.5)
