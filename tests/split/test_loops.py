"""Split steps give plain JAX's results, without its large tensors."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

from rematlab.split.program import Program
from tests.split.checks import assert_same, checked, flops, in_pieces, largest_size, normal, split

# The batch is a prime, so no number of pieces divides it.
B, D, H = 23, 4, 50
PARAMS = {"up": normal(D, H) / 2, "down": normal(H, D) / 7}
HIDDEN = split("dot_general", (B, H), 0, 4)


def mlp(params, x):
    return jnp.tanh(x @ params["up"]) @ params["down"]


def mean_loss(params, x):
    return jnp.mean(mlp(params, x) ** 2)


def masked_mean(params, x):
    mask = x[:, 0] > 0
    return jnp.sum(mlp(params, x).sum(1) ** 2 * mask) / mask.sum()


def root_of_mean(params, x):
    return jnp.sqrt(mean_loss(params, x))


def contrastive(params, x):
    y = mlp(params, x)
    return -jnp.diag(jax.nn.log_softmax(y[:, :2] @ y[:, 2:].T)).mean()


def batch_statistics(params, x):
    h = x @ params["up"]
    return jnp.mean((jnp.tanh((h - h.mean(0)) / h.std(0)) @ params["down"]) ** 2)


def extremes(params, x):
    h = x @ params["up"]
    spread = lax.stop_gradient(h.max(0) - h.min(0) + (h > 1).any(0) + (h > -1).all(0))
    return jnp.sqrt(jnp.sum((h / spread).max(1) ** 2))


def sorted_rows(params, x):
    h = x @ params["up"]
    return jnp.sum(jnp.sort(h)[:, ::7] ** 2) + lax.top_k(h, 3)[0].sum() + jnp.cumsum(h, 1).mean()


def by_label(params, x):
    labels = (jnp.abs(x[:, 0]) * 9).astype(int)
    return optax.softmax_cross_entropy_with_integer_labels(x @ params["up"], labels).mean()


def segments(params, x):
    h, ids = jnp.tanh(x @ params["up"]), jnp.arange(B) % 3
    start = params["up"][:3]
    return jnp.sum(start.at[ids].add(h) ** 2 * lax.stop_gradient(start.at[ids].max(h)))


def solves(params, x):
    rows = (x @ params["up"]).reshape(B, 5, 10)
    matrices = rows @ rows.mT + jnp.eye(5)
    return jnp.sum(jnp.linalg.solve(matrices, rows[..., :1])) + jnp.linalg.cholesky(matrices).sum()


def dropout(params, x):
    h = jnp.tanh(x @ params["up"])
    h = jnp.where(jax.random.bernoulli(jax.random.key(3), 0.5, h.shape), h, 0)
    return jnp.mean((h @ params["down"]) ** 2)


def scanned(params, x):
    return jnp.mean(lax.scan(lambda x, _: (x + mlp(params, x), None), x, length=3)[0] ** 2)


def checkpointed(params, x):
    return jnp.mean(jax.checkpoint(mlp)(params, jax.checkpoint(mlp)(params, x)) ** 2)


def branched(params, x):
    return jnp.mean(lax.cond(params["up"][0, 0] < 9, mlp, lambda _, x: x, params, x) ** 2)


@pytest.mark.parametrize(
    "loss",
    [
        mean_loss,
        masked_mean,
        root_of_mean,
        batch_statistics,
        extremes,
        sorted_rows,
        by_label,
        segments,
        solves,
        dropout,
        checkpointed,
    ],
)
def test_a_gradient_in_pieces_is_the_same_and_holds_no_whole_activation(loss):
    args = PARAMS, normal(B, D)
    jitted = checked(jax.value_and_grad(loss), args, HIDDEN)
    assert largest_size(jitted, args) < B * H / 2


@pytest.mark.parametrize(
    ("loss", "passes"), [(mean_loss, 1), (masked_mean, 1), (root_of_mean, 7 / 5)]
)
def test_only_a_loss_that_couples_the_examples_costs_a_second_forward_pass(loss, passes):
    # The plain step has two matmuls forward and three backward, all of one size.
    function, args = jax.value_and_grad(loss), (PARAMS, normal(24, D))
    jitted = in_pieces(function, args, split("dot_general", (24, H), 0, 4))
    assert flops(jitted, args) == pytest.approx(passes * 5 * 2 * 24 * D * H)


@pytest.mark.parametrize(
    "pool", [lambda h: h.max(0), lambda h: PARAMS["up"][:3].at[jnp.arange(B) % 3].max(h)]
)
def test_the_gradient_of_a_maximum_over_the_batch_finds_its_element(pool):
    loss = lambda params, x: jnp.sum(pool(jnp.tanh(jnp.exp(x @ params["up"]) / 9)) ** 2)  # noqa: E731
    checked(jax.grad(loss), (PARAMS, normal(B, D)), HIDDEN)


def test_a_tensor_can_be_read_both_whole_and_in_pieces():
    def function(x):
        y = 2 * x
        return jnp.exp(y @ y.T / 9).sum(1) * y[:, 0]

    checked(function, (normal(B, D),), split("dot_general", (B, B), 0, 4))


def test_a_contrastive_loss_falls_between_two_loops():
    args = PARAMS, normal(B, D)
    jitted = checked(jax.value_and_grad(contrastive), args, HIDDEN.replace(least_size=B * H))
    assert largest_size(jitted, args) == B * B


@pytest.mark.parametrize(
    ("loss", "seed"),
    [(scanned, split("scan", (3, B, H), 1, 4)), (branched, split("cond", (B, H), 0, 4))],
)
def test_the_batch_goes_through_a_scan_and_a_branch(loss, seed):
    args = PARAMS, normal(B, D)
    jitted = checked(jax.value_and_grad(loss), args, seed)
    assert largest_size(jitted, args) < largest_size(jax.jit(jax.grad(loss)), args) / 2


def test_the_batch_goes_through_a_while_loop_unless_its_condition_reads_the_batch():
    def rollout(x, stops):
        def step(carry):
            h, total, count = carry
            return jnp.sin(h), total + h.sum(0), count + 1

        h, total, _ = lax.while_loop(stops, step, (x @ PARAMS["up"], jnp.ones(H), 0))
        return h.sum(1), total

    args = (normal(B, D),)
    counted = checked(lambda x: rollout(x, lambda carry: carry[2] < 3), args, HIDDEN)
    assert largest_size(counted, args) < B * H / 2
    coupled = jax.make_jaxpr(lambda x: rollout(x, lambda carry: carry[0].max() > 0.5))(*args)
    assert not Program.of(coupled).with_split(HIDDEN)


def test_a_scan_whose_steps_couple_the_batch_is_split_inside():
    def step(x, _):
        y = mlp(PARAMS, x)
        return y - y.mean(0), y.max()

    args = (normal(B, D),)
    jitted = checked(lambda x: lax.scan(step, x, length=3, reverse=True), args, HIDDEN)
    assert largest_size(jitted, args) < B * H / 2


def attention(q, k):
    scores = jnp.einsum("bqd,bkd->bqk", q, k)
    scores = jnp.where(jnp.tri(q.shape[1], dtype=bool), scores, -jnp.inf)
    kept = jax.random.bernoulli(jax.random.key(0), 0.8, scores.shape)
    return jnp.einsum("bqk,bkd->bqd", jax.nn.softmax(scores) * kept, k)


@pytest.mark.parametrize("axes", [(0, 1), (1, 0), (1, 2)])
def test_one_split_goes_inside_another(axes):
    args, shape = (normal(5, 37, 2), normal(5, 37, 2, seed=1)), (5, 37, 37)
    function = jax.value_and_grad(lambda q, k: jnp.sum(attention(q, k) ** 2), (0, 1))
    jitted = checked(function, args, *(split("dot_general", shape, a, 3, 37 * 37) for a in axes))
    # The mask has no batch, so it is made before a loop over that.
    expected = {(0, 1): 37 * 37, (1, 0): 2 * 13 * 37, (1, 2): 5 * 13 * 13}
    assert largest_size(jitted, args) == expected[axes]


def test_a_mask_that_jax_hoists_out_of_a_scan_is_cut_with_the_scores():
    def loss(q):
        layer = jax.checkpoint(lambda x, _: (x + attention(x, x), None), prevent_cse=False)
        return jnp.sum(lax.scan(layer, q, length=2)[0] ** 2)

    args = (normal(1, 40, 2) / 2,)
    jitted = checked(jax.grad(loss), args, split("dot_general", (1, 40, 40), 1, 4, 1600))
    assert largest_size(jitted, args) == 10 * 40


@pytest.mark.parametrize("order", [(0,), (1,), (0, 1)])
def test_batch_and_sequence_can_each_be_cut_after_a_reshape_has_merged_them(order):
    def loss(params, x):
        h = jnp.exp(x[..., None] * params["up"]).reshape(3 * 10, -1)
        return jnp.sum(jnp.tanh(h @ params["up"].ravel()).reshape(3, 10) * jnp.arange(10))

    args = {"up": PARAMS["up"] / 9}, normal(3, 10, D)
    jitted = checked(jax.grad(loss), args, *(split("exp", (3, 10, D, H), a, 3) for a in order))
    assert largest_size(jitted, args) == {(0,): 1 * 10, (1,): 3 * 4, (0, 1): 1 * 4}[order] * D * H


def test_convolutions_and_pooling():
    def loss(kernel, images):
        x = lax.conv(images, kernel, (1, 1), "SAME")
        pooled = lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")
        return jnp.mean(pooled**2)

    args = normal(8, 1, 3, 3), normal(7, 1, 6, 6)
    jitted = checked(jax.grad(loss), args, split("conv_general_dilated", (7, 8, 6, 6), 0, 4))
    assert largest_size(jitted, args) == 2 * 8 * 6 * 6


@pytest.mark.parametrize("groups", [1, 4])
def test_each_examples_gradient_of_a_convolution_in_groups(groups):
    def loss(kernel, image):
        x = lax.conv_general_dilated(image[None], kernel, (1,), "SAME", feature_group_count=groups)
        return jnp.tanh(x).sum()

    def clipped(kernel, images):
        return jnp.tanh(jax.vmap(jax.grad(loss), (None, 0))(kernel, images)).sum(0)

    args = normal(16, 4 // groups, 3), normal(7, 4, 30)
    jitted = checked(clipped, args, split("tanh", (7, 1, 16, 30), 0, 4))
    assert largest_size(jitted, args) == 2 * 16 * 30


def test_a_print_stays_whole_and_runs_once():
    seen = []

    def function(x):
        h = jnp.tanh(x @ PARAMS["up"])
        jax.debug.callback(seen.append, h.sum(1))
        return h.sum(0)

    x = normal(B, D)
    jax.block_until_ready(in_pieces(function, (x,), HIDDEN)(x))
    jax.effects_barrier()
    assert_same(list(map(jnp.asarray, seen)), [jnp.tanh(x @ PARAMS["up"]).sum(1)])


def test_a_loop_does_not_reorder_the_reads_and_writes_of_a_mutable_array():
    def function(x):
        total = jax.new_ref(jnp.zeros(H))
        h = jnp.tanh(x @ PARAMS["up"])
        total[...] += h.sum(0)
        return (h * total[...]).sum(1)

    checked(function, (normal(B, D),), HIDDEN)


def test_sums_of_16_bit_numbers_are_kept_in_float32():
    # In bfloat16, 256 + 1 is 256.
    x = jnp.ones((1024, 1), jnp.bfloat16)
    function = lambda x: jnp.einsum("bd,be->de", x * x[0], -x)  # noqa: E731
    (found,) = in_pieces(function, (x,), split("mul", (1024, 1), 0, 1024))(x)
    assert found.dtype == jnp.bfloat16 and found.item() == -1024


def test_an_infinity_in_the_rows_that_two_pieces_share_is_counted_once():
    x = normal(B, D).at[17, 0].set(jnp.inf)
    checked(lambda x: jnp.abs(x @ PARAMS["up"]).T @ jnp.ones((B, 2)), (x,), HIDDEN)


def test_integer_results_are_equal():
    def function(x):
        h = (x @ PARAMS["up"] * 1000).astype(int)
        return h.sum(0) // 7, h.argmax(1), h.argmax(0), jnp.bincount(h.ravel() % 5, length=5)

    checked(function, (normal(B, D),), HIDDEN)
