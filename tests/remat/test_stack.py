import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.ad_checkpoint import checkpoint_name

from rematlab import InputError, Plan, Positionwise, Reversible, Unsupported, apply_stack
from rematlab.ir.flops import matmul_flops
from rematlab.ir.jaxprs import equations
from rematlab.ir.pruning import live
from rematlab.remat.binomial import extra_steps, timetable
from tests.helpers import distance

GRIEWANK = {(10, 1): 45, (10, 2): 20, (10, 3): 15, (12, 3): 21, (24, 4): 51, (32, 5): 68}


def branch(w, x, shared, ctx):
    hidden = checkpoint_name(x @ w, "hidden")
    return jnp.tanh(hidden + shared["bias"] * ctx.layer) * shared["mask"] / 3


BLOCK = Reversible(branch, Positionwise(lambda w, *rest: branch(w.T, *rest)))


def problem(depth, batch=2):
    normal = np.random.default_rng(0).normal
    x = tuple(jnp.asarray(normal(size=(batch, 5, 8)), jnp.float32) for _ in range(2))
    return jnp.asarray(normal(size=(depth, 8, 8)) / 3, jnp.float32), x, jnp.ones(8) / 10


def loss(run):
    def function(params, x, bias):
        shared = {"bias": bias, "mask": jnp.arange(8) != 3}
        return sum(jnp.square(y).sum() for y in run(params, x, shared))

    return jax.jit(jax.value_and_grad(function, (0, 1, 2)))


def under(plan):
    return loss(lambda params, x, shared: apply_stack(BLOCK, params, x, plan, shared=shared))


def by_hand(params, x, shared):
    from rematlab import Context

    for index, w in enumerate(params):
        x = BLOCK(w, x, shared, Context(layer=index))
    return x


@pytest.mark.parametrize(
    ("plan", "depth"),
    [
        (Plan.named("sqrt"), 1),
        (Plan.named("sqrt"), 11),
        (Plan(schedule="sqrt", unroll=True, save="everything"), 5),
        (Plan(schedule="sqrt", layers={"every": 2, "save": "hidden"}), 7),
        (Plan(schedule="binomial", snapshots=1), 1),
        (Plan(schedule="binomial", snapshots=2, mlp_chunks=2), 9),
        (Plan(schedule="binomial", snapshots=50), 4),
        (Plan(schedule="reversible", unroll=True, mlp_chunks=5), 3),
        (Plan(schedule="reversible", mlp_chunks="auto"), 6),
        (Plan(offload=["hidden", "block_input"], save="dots"), 3),
        (Plan(unroll=True, save="hidden"), 3),
        (Plan(layers=[{"every": 3, "save": "everything"}, {"start": -1, "offload": "hidden"}]), 11),
    ],
)
def test_gradients_of_params_input_and_shared_equal_a_plain_loop(plan, depth):
    assert distance(under(plan)(*problem(depth)), loss(by_hand)(*problem(depth))) < 1e-5


@pytest.mark.parametrize(("depth", "snapshots"), GRIEWANK)
def test_binomial_evaluates_the_optimal_number_of_blocks(depth, snapshots):
    calls = []

    def counted(x):
        calls.append(1)
        return x

    def block(w, x, shared, ctx):
        seen = jax.pure_callback(counted, x, jax.lax.stop_gradient(x))
        return jnp.tanh((x + seen) @ w / 2)

    plan = Plan(schedule="binomial", snapshots=snapshots)
    step = jax.value_and_grad(lambda w: apply_stack(block, w, jnp.ones((1, 8)), plan).sum())
    jax.block_until_ready(jax.jit(step)(problem(depth)[0]))
    jax.effects_barrier()
    assert len(calls) == depth + GRIEWANK[depth, snapshots] + 1
    # Beside those, each layer has two matmuls in its backward pass.
    assert matmul_flops(live(jax.make_jaxpr(step)(problem(depth)[0]))) == pytest.approx(
        2 * 64 * (len(calls) + 2 * depth)
    )


@given(st.integers(1, 150), st.integers(1, 8))
def test_the_timetable_is_optimal_and_restarts_only_from_what_it_holds(depth, snapshots):
    restarts, holds = timetable(depth, snapshots)
    assert (np.arange(depth) - restarts).sum() == extra_steps(depth, snapshots)
    assert all(restarts[i] in holds[i + 1][:snapshots] for i in range(depth - 1))


GROWTH = {"full": (3.7, 4.1), "sqrt": (1.4, 2.1), "binomial": (0.9, 1.1), "reversible": (0.9, 1.1)}


@pytest.mark.parametrize("policy", GROWTH)
def test_activation_memory_grows_with_depth_as_theory_says(policy):
    def activations(depth):
        small, large = (
            under(policy).lower(*problem(depth, batch)).compile().memory_analysis()
            for batch in (64, 128)
        )
        return large.temp_size_in_bytes - small.temp_size_in_bytes

    low, high = GROWTH[policy]
    assert low < activations(256) / activations(64) < high


@pytest.mark.parametrize("plan", ["sqrt", "binomial", Plan(layers={"every": 3, "save": "hidden"})])
def test_the_program_does_not_grow_with_depth(plan):
    small, large = (
        len(list(equations(under(plan).trace(*problem(n)).jaxpr.jaxpr))) for n in (36, 225)
    )
    assert large == small


@pytest.mark.parametrize("field", ["microbatches", "loss_chunks", "fused_update", "streamed"])
def test_a_step_field_is_refused_by_name(field):
    plan = Plan(**{field: 2 if field.endswith("s") else True})
    with pytest.raises(InputError, match=field):
        under(plan)(*problem(2))


@pytest.mark.parametrize(
    ("plan", "reason"),
    [
        (Plan(schedule="reversible"), "two-stream"),
        (Plan(mlp_chunks=2), "no Positionwise part"),
        (Plan(schedule="binomial", snapshots=2, save="hidden"), "nothing to save"),
        (Plan(schedule="binomial", snapshots=2, unroll=True), "Remove unroll"),
    ],
)
def test_what_cannot_work_says_why(plan, reason):
    with pytest.raises(Unsupported, match=reason):
        apply_stack(lambda w, x, *_: x @ w, jnp.ones((2, 3, 3)), jnp.ones((1, 4, 3)), plan)


def test_auto_chunks_leave_a_block_without_such_a_part_whole():
    out = apply_stack(
        lambda w, x, *_: x * w, jnp.full(2, 3.0), jnp.ones(1), Plan(mlp_chunks="auto")
    )
    assert out == 9


def test_unstacked_parameters_are_refused():
    with pytest.raises(InputError, match="no single depth"):
        apply_stack(branch, [jnp.ones((2, 3)), jnp.ones(3)], jnp.ones(3), "full")


def test_a_part_that_is_not_positionwise_is_not_run_in_chunks():
    block = Positionwise(lambda w, x, *_: w * x.cumsum(1))
    with pytest.raises(Unsupported, match=r"mlp_chunks: .*cumsum at test_stack"):
        apply_stack(block, jnp.ones(2), jnp.ones((1, 4, 3)), Plan(mlp_chunks=2))


def test_reversing_is_refused_in_16_bits():
    block = Reversible(*[lambda w, x, *_: w * x] * 2)
    x = jnp.ones(3, "bfloat16")
    with pytest.raises(Unsupported, match=r"reversible: .* in 16 bits.*`binomial`"):
        apply_stack(block, jnp.ones(2, "bfloat16"), (x, x), "reversible")


def test_reversing_a_deep_stack_does_not_magnify_rounding():
    # A small input under a norm, as in a language model, is where a rebuilt one is furthest off.
    block = Reversible(*[lambda w, x, *_: jnp.tanh(jax.nn.standardize(x) @ w)] * 2)
    params, x, _ = problem(48)
    x = tuple(one / 1000 for one in x)

    def gradient(run):
        return jax.jit(jax.grad(lambda params: sum(map(jnp.sum, run(params)))))(params / 3)

    ours = gradient(lambda params: apply_stack(block, params, x, "reversible"))
    plain = gradient(
        lambda params: jax.lax.scan(lambda x, w: (block(w, x, None, None), None), x, params)[0]
    )
    assert distance(ours[0], plain[0]) < 1e-4
