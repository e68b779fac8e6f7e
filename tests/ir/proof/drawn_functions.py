"""Functions of `[examples, positions, features]`, some of which mix examples or positions."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

WIDTH, EXPERTS = 4, 3
MATRICES = np.random.default_rng(0).normal(size=(EXPERTS, WIDTH, WIDTH)).astype("float32") / 2


def labels_of(x):
    return jnp.sin(7 * x).argmax(-1)


def by_label(x, rows=jnp.arange):
    flat = x.reshape(-1, WIDTH)
    return x + flat[rows(len(flat)), labels_of(flat)].reshape(*x.shape[:2], 1)


def by_grid(x):
    examples, positions = jnp.arange(len(x))[:, None], jnp.arange(x.shape[1])[None]
    return x.at[examples, positions, labels_of(x)].add(x[examples, positions, labels_of(-x)])


def experts(
    x, *, inverse=jnp.argsort, key=lambda e: e, counted=lambda e: e, token=lambda o: o // 2
):
    """The best two for each token. The arguments each put in one variant or mistake."""
    flat = x.reshape(-1, WIDTH)
    gates, chosen = lax.top_k(jax.nn.softmax(flat[:, :EXPERTS]), 2)
    order = jnp.argsort(key(chosen.ravel()))
    sizes = jnp.bincount(counted(chosen.ravel()), length=EXPERTS)
    rows = lax.ragged_dot(flat[token(order)], MATRICES, sizes) * gates.ravel()[order, None]
    if inverse is None:
        return jnp.zeros_like(flat).at[token(order)].add(rows).reshape(x.shape)
    return rows[inverse(order)].reshape(*x.shape[:2], 2, WIDTH).sum(2)


def by_scatter(order):
    return jnp.zeros_like(order).at[order].set(jnp.arange(len(order)))


def by_repeat(order):
    return jnp.repeat(jnp.arange(len(order) // 2), 2)[order]


def over_capacity(x):
    chosen = jax.nn.one_hot(labels_of(x).ravel(), WIDTH)
    return x * ((chosen.cumsum(0) * chosen).sum(1) < 3).reshape(*x.shape[:2], 1)


def halved(x, goes_on):
    return lax.while_loop(goes_on, lambda x: x / 2, lax.stop_gradient(x))


def with_backward(backward):
    function = jax.custom_vjp(lambda x: x)
    function.defvjp(lambda x: (x, None), lambda _, dy: (backward(dy),))
    return function


def scanned(step, x):
    return lax.scan(lambda x, _: (step(x), None), x, length=3)[0]


def late_mean(x):
    """Mixes only from the second trip on."""
    return scanned(lambda both: (both[0] + both[1], both[0].mean()), (x, jnp.float32(0)))[0]


def noise_from_own_key(generator, x):
    def draw(label):
        return jax.random.normal(jax.random.key(label, impl=generator), (WIDTH,))

    return x + jax.vmap(jax.vmap(draw))(labels_of(x))


def flattened(x):
    return x.reshape(-1, WIDTH)


# Each of these treats every position of every example alone.
APART = {
    "tiled": lambda x: x + jnp.tile(MATRICES[0][:1, None], (*x.shape[:2], 1)),
    "a feature overwritten": lambda x: jax.lax.dynamic_update_slice(x, x[..., 1:2], (0, 0, 0)),
    "softmax": jax.nn.softmax,
    "relu": lambda x: jax.nn.relu(x @ MATRICES[0]) + jax.nn.softplus(x),
    "by label": by_label,
    "by label, from NumPy": lambda x: by_label(x, np.arange),
    "by grid": by_grid,
    "take_along_axis": lambda x: x + jnp.take_along_axis(x, labels_of(x)[..., None], -1),
    "optax": lambda x: (
        x + optax.softmax_cross_entropy_with_integer_labels(x, labels_of(x))[..., None]
    ),
    "one-hot": lambda x: x * jax.nn.one_hot(labels_of(x), WIDTH),
    "table": lambda x: x + jnp.asarray(MATRICES[0])[labels_of(x)],
    "flat": lambda x: jnp.sin(flattened(x) @ MATRICES[1]).reshape(x.shape),
    "flat, positions first": lambda x: (
        jnp.sin(flattened(x.swapaxes(0, 1))).reshape(x.swapaxes(0, 1).shape).swapaxes(0, 1)
    ),
    "experts": experts,
    "experts, added": lambda x: experts(x, inverse=None),
    "experts, scattered": lambda x: experts(x, inverse=by_scatter, token=by_repeat),
    "while": lambda x: (
        x
        + lax.while_loop(
            lambda c: c[0] < 2, lambda c: (c[0] + 1, jnp.sin(c[1])), (0, lax.stop_gradient(x))
        )[1]
    ),
    "while, mapped": lambda x: (
        x + jax.vmap(jax.vmap(lambda row: halved(row, lambda row: abs(row).max() > 0.3)))(x)
    ),
    "cond": lambda x: lax.cond(jnp.sum(MATRICES) > 0, jnp.sin, jnp.cos, x),
    "scan": lambda x: scanned(jnp.sin, x),
    "by feature": lambda x: lax.fori_loop(0, 3, lambda i, x: x.at[..., i].add(x[..., i + 1]), x),
    "map": lambda x: lax.map(jnp.sin, x),
    "clipped backward": with_backward(lambda dy: dy.clip(-0.1, 0.1)),
    "a key for each": functools.partial(noise_from_own_key, "threefry2x32"),
    "scaled and back": lambda x: x * x.size / x.size,
}
# Each of these mixes examples, positions or both.
MIXING = {
    "tiled in pairs": lambda x: x + jnp.tile(MATRICES[0][:2, None], (len(x) // 2, 1, 1)),
    "the first overwritten": lambda x: jax.lax.dynamic_update_slice(
        x, jnp.zeros((1, 1, WIDTH)), (0, 0, 0)
    ),
    "mean of examples": lambda x: x - x.mean(0),
    "mean of positions": lambda x: x - x.mean(1, keepdims=True),
    "label of the last": lambda x: by_label(x, lambda n: jnp.arange(n)[::-1]),
    "label of the next": lambda x: by_label(x, lambda n: (jnp.arange(n) + 1) % n),
    "label of half": lambda x: by_label(x, lambda n: jnp.arange(n) // 2),
    "labels as rows": lambda x: x + flattened(x)[labels_of(x)],
    "rows as labels": lambda x: x + jnp.asarray(MATRICES[0])[jnp.arange(len(x))][:, None],
    "row numbers": lambda x: x + jnp.arange(x.shape[1])[:, None],
    "other order": lambda x: x + flattened(x.swapaxes(0, 1)).reshape(x.shape),
    "index in other order": lambda x: flattened(x.swapaxes(0, 1))[
        jnp.arange(x.size // WIDTH)
    ].reshape(x.shape),
    "power of the size": lambda x: jnp.tanh(x) ** len(x),
    "feature by size": lambda x: x + lax.slice_in_dim(x, len(x) % 3, len(x) % 3 + 1, axis=2),
    "experts, left sorted": lambda x: experts(x, inverse=lambda order: jnp.arange(len(order))),
    "experts, sorted twice": lambda x: experts(x, inverse=lambda order: order),
    "experts, other key": lambda x: experts(x, key=lambda chosen: chosen % 2),
    "experts, other counts": lambda x: experts(x, counted=lambda chosen: chosen % 2),
    "experts, other token": lambda x: experts(x, token=lambda order: order % (len(order) // 2)),
    "experts, wider token": lambda x: experts(x, token=lambda order: order // 4),
    "experts, over capacity": over_capacity,
    "while any": lambda x: x + halved(x, lambda x: abs(x).sum() > 3),
    "cond on all": lambda x: lax.cond(abs(x).sum() > x.max() * 30, jnp.sin, jnp.cos, x),
    "late in a scan": late_mean,
    "scan of examples": lambda x: lax.scan(lambda h, row: (h + row,) * 2, 0 * x[0], x)[1],
    "norm backward": with_backward(lambda dy: dy / jnp.linalg.norm(dy)),
    "count backward": with_backward(lambda dy: dy / dy.size),
    "reversed backward": with_backward(lambda dy: dy[::-1, ::-1]),
    "window of the size": lambda x: (
        x
        + lax.gather(
            jnp.arange(9.0),
            jnp.zeros(1, int),
            lax.GatherDimensionNumbers((0,), (), (0,)),
            x.shape[:1],
        )[:, None, None]
    ),
    "to the first": lambda x: x.at[0, 0].add(1),
    "a key for each, of rbg": functools.partial(noise_from_own_key, "rbg"),
    "noise": lambda x: x + jax.random.normal(jax.random.key(0), x.shape),
}
HEADS = [
    lambda x: (jnp.sin(x).sum(), x.size),
    lambda x: (jnp.sin(x).mean(), 1),
    lambda x: (jnp.where(x > 0, x, 0).sum(), (x > 0).sum()),
    lambda x: (lax.scan(lambda total, row: (total + row.sum(), None), 0.0, x.T)[0], x.size),
    lambda x: (jnp.sin(x).sum() + x.size * x.max(), x.size),
    lambda x: (jnp.sin(x).sum() + x.sum().astype(int), x.size),
    lambda x: (jnp.sin(x).sum(), (x > 0).sum() // 7),
]


def draw(seed):
    """The names of some functions, and their composition under a head."""
    rng = random.Random(seed)
    names = rng.sample(list(APART), rng.randint(1, 2)) + rng.sample(list(MIXING), seed % 2)
    rng.shuffle(names)
    head = rng.choice(HEADS[:4] * 2 + HEADS[4:])

    def function(x):
        for name in names:
            x = (APART | MIXING)[name](x)
        return head(x)

    return names, function
