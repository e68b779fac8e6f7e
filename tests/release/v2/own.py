"""A user's train step, as it was written against the second release."""

import jax
import jax.numpy as jnp

import rematlab

WIDTH = 16


def loss(weights, x):
    for w in weights["first"]:
        x = x + jnp.sin(jnp.tanh(x @ w))
    x, _ = jax.lax.scan(lambda x, w: (x + jnp.sin(jnp.tanh(x @ w)), None), x, weights["stack"])
    return jnp.mean(x**2)


def make_args(key, batch_size):
    first, stack = 0.2 * jax.random.normal(key, (2, 4, WIDTH, WIDTH))
    return {"first": list(first), "stack": stack}, jax.random.normal(key, (batch_size, WIDTH))


step = jax.value_and_grad(rematlab.checkpoint(loss))
model = rematlab.from_step(jax.jit(step), make_args)
