"""Slices and indices along the axis that is split, as losses commonly have them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests.split.checks import checked, largest_size, normal, split

B, T, D, V = 2, 38, 3, 40
LABELS = jnp.asarray(np.random.default_rng(0).integers(0, V, (B, T)))
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def next_token(w, h):
    return cross_entropy((h @ w)[:, :-1], LABELS[:, 1:]).mean()


def capped(w, h):
    logits = 3 * jnp.tanh((jnp.sin(h) @ w + w[0]) / 3)
    return cross_entropy(logits[:, 1:], LABELS[:, 1:]).mean()


def after_the_softmax(w, h):
    scores = jax.nn.log_softmax(h @ w)[:, :-1]
    return -jnp.take_along_axis(scores, LABELS[:, 1:, None], -1).mean()


@pytest.mark.parametrize("loss", [next_token, capped, after_the_softmax])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["plain", "checkpointed"])
def test_logits_that_are_shifted_by_one_token_are_split(loss, wrap):
    args, step = (normal(D, V), normal(B, T, D)), jax.value_and_grad(wrap(loss), (0, 1))
    jitted = checked(step, args, split("dot_general", (B, T - 1, V), 1, 5))
    assert largest_size(jitted, args) < B * T * V / 4


@pytest.mark.parametrize(
    "other", [jnp.sum, lambda x: x.max(1), lambda x: x[:, 1:].sum(), lambda x: x.sum(-1)]
)
def test_rows_that_something_else_reads_are_kept(other):
    def step(w, h):
        logits = h @ w
        return jnp.sin(logits[:, :-1]).sum() + (other(logits) ** 2).mean() / 100

    args = normal(D, V), normal(B, T, D)
    checked(jax.value_and_grad(step, (0, 1)), args, split("dot_general", (B, T, V), 0, 2))


def test_padded_rows_count_where_they_do_not_stay_zero():
    def step(w, h):
        return jnp.cos(jnp.pad(jnp.sin((h @ w)[:, :-1]), [(0, 0), (0, 1), (0, 0)])).sum(1)

    checked(step, (normal(D, V), normal(B, T, D)), split("dot_general", (B, T, V), 0, 2))


ROWS = jnp.arange(T)
PICKS = {
    "by label": lambda s: jax.nn.log_softmax(s)[ROWS, LABELS[0] % T],
    "diagonal": lambda s: jnp.diag(jax.nn.log_softmax(s)) ** 2,
    "filled diagonal": lambda s: jax.nn.logsumexp(jnp.fill_diagonal(s, -9, inplace=False), 1),
    "added to": lambda s: jnp.sin(s.at[LABELS[0] % 7, LABELS[1] % 3].add(s[0, 1])).sum(1),
    "beyond the ends, clipped": lambda s: s.at[2 * ROWS - T // 2, ROWS].get(mode="clip"),
    "beyond the ends, filled": lambda s: s.at[2 * ROWS, 50 - ROWS].get(mode="fill", fill_value=2),
    "beyond the ends, dropped": lambda s: jnp.sin(s.at[2 * ROWS, ROWS].set(1.0)).sum(1),
}


@pytest.mark.parametrize("name", PICKS)
def test_single_elements_are_read_and_written_across_the_cut(name):
    step = jax.value_and_grad(lambda a, b: PICKS[name](a @ b.T).sum(), (0, 1))
    args = normal(T, D), normal(T, D, seed=1)
    jitted = checked(step, args, split("dot_general", (T, T), 0, 5))
    assert name == "added to" or largest_size(jitted, args) < T * T / 4
    checked(step, args, split("dot_general", (T, T), 0, 3), split("dot_general", (T, T), 1, 4))


def test_labels_are_picked_from_a_sharded_batch():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), "data")
    a = jax.device_put(normal(T, D), jax.NamedSharding(mesh, jax.P("data")))
    step = jax.value_and_grad(lambda b, a: PICKS["by label"](a @ b.T).sum())
    checked(step, (normal(T, D, seed=1), a), split("dot_general", (T, T), 0, 3))
