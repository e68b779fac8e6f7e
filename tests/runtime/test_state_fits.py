"""Making, moving, saving and restoring a state need no more of a device than the step."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding
from orbax.checkpoint._src.serialization import replica_slices

import rematlab
from rematlab.analysis.compiler import Compiled, compile_traced
from rematlab.cells.workload_step import WorkloadStep
from rematlab.loop import checkpoints, fit
from rematlab.train import first_state
from rematlab.turns import CompiledTrainStep, in_turns, sharing_inputs
from tests.cells.test_targets import need
from tests.helpers import cell, flat

LAYERS, WIDTH = 6, 8
LLAMA = {"name": "m", "base": "llama3_8b", "layers": 16, "width": 1024, "mlp": 4096}
LLAMA |= {"heads": 8, "kv_heads": 2, "vocab": 3200}
# The compiler rounds each small array up.
SLACK_BYTES = 2**16


def draw(key):
    first, second = jax.random.split(key)
    stack = {"w": jax.random.normal(second, (LAYERS, WIDTH, WIDTH)), "id": jnp.arange(LAYERS)}
    return {"outer": jax.random.normal(first, (WIDTH,)), "stacks": (stack,)}


# The state starts as a copy of the weights, so zeros would not do for it.
COPYING = optax.GradientTransformation(lambda params: params, lambda g, state, _=None: (g, state))


def step_of(plan, devices=1, optimizer=COPYING, **options):
    workload = rematlab.Workload(
        init=draw,
        embed=lambda outer, batch, ctx: (batch * outer, None),
        stacks=(rematlab.Stack(lambda layer, x, shared, ctx: jnp.tanh(x @ layer["w"]), LAYERS),),
        head=lambda outer, x, batch, ctx: (x.sum(), len(x)),
    )
    return rematlab.make_step(workload, optimizer, plan, devices=devices, **options)


def shardings(tree):
    return [leaf.sharding for leaf in jax.tree.leaves(tree)]


@pytest.fixture
def stacks_on_device(monkeypatch):
    """The whole stacks that are in a device's memory, each time that some array is placed."""
    seen, real = [], jax.device_put
    earlier = jax.live_arrays()

    def device_put(*args, **options):
        seen.extend(
            x.shape
            for x in jax.live_arrays()
            if x.shape == (LAYERS, WIDTH, WIDTH)
            and x.sharding.memory_kind == "device"
            and x.committed
            and not any(x is old for old in earlier)
        )
        return real(*args, **options)

    monkeypatch.setattr(jax, "device_put", device_put)
    return seen


@pytest.mark.parametrize("options", [{}, {"devices": 4, "sharding": "fsdp"}])
def test_a_streamed_state_is_the_usual_one_and_never_whole_on_a_device(
    stacks_on_device, monkeypatch, tmp_path, options
):
    monkeypatch.setattr(first_state, "GROUP_BYTES", 100)
    step, weights = step_of("streamed", **options), jax.device_get(draw(jax.random.key(3)))
    drawn, given = (step.init(3, params).replace(tx=None) for params in (None, weights))
    checkpoints.save(path := checkpoints.path_of(tmp_path, 1), drawn, {})
    for state in (drawn, given, checkpoints.restore(path, step.state_shapes)):
        assert state.params["stacks"][0]["w"].sharding.memory_kind == "pinned_host"
        assert shardings(state) == shardings(step.state_shapes)
        np.testing.assert_allclose(flat(state.params), flat(weights), rtol=1e-5)
        copied = weights["outer"], weights["stacks"][0]["w"]
        np.testing.assert_allclose(flat(state.opt_state), flat(copied), rtol=1e-5)
    assert stacks_on_device == []


def test_given_weights_are_copied_once_and_outlive_the_step():
    step, weights = step_of("full", optimizer=optax.sgd(0.1)), draw(jax.random.key(0))
    expected = flat(weights)
    rest = compile_traced(step.complete.trace(np.uint32(0), step.state_shapes.params))
    assert rest.peak_bytes < weights["stacks"][0]["w"].nbytes
    step(step.init(params=weights), jnp.ones((2, WIDTH)))
    np.testing.assert_array_equal(flat(weights), expected)


def test_an_init_that_runs_out_of_the_devices_memory_is_made_on_the_host():
    def runs_out(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    step = step_of("full")
    step.create = runs_out
    np.testing.assert_allclose(flat(step.init(5).params), flat(draw(jax.random.key(5))), rtol=1e-5)


def on_h100(model, policy, **settings):
    return pytest.param(model, policy, settings, marks=pytest.mark.acceptance)


@pytest.mark.parametrize(
    ("model", "policy", "settings"),
    [
        ({"name": "mlp", "width": 256, "layers": 16}, "streamed", {"optimizer": "adamw"}),
        on_h100(LLAMA, "streamed", optimizer="adamw"),
        on_h100(LLAMA, "fused_update", param_dtype="bfloat16"),
        on_h100(LLAMA, "fused_update", devices=8, sharding="fsdp"),
        on_h100(LLAMA, "fused_update", devices=8, sharding="fsdp_tp", tensor_parallel=2),
    ],
)
def test_making_the_state_needs_no_more_of_an_h100_than_the_step(model, policy, settings):
    need("h100")
    shape = {"seq_len": 16, "per_device_batch_size": 1, "dtype": "bfloat16"}
    step = WorkloadStep(cell(model, policy, target="h100", **shape, **settings))
    train, seed = step.train_step, np.uint32(0)
    if policy == "streamed":
        making = compile_traced(train.complete.trace(seed, train.state_shapes.params))
    else:
        making = compile_traced(train.create.trace(seed, None))
    running = step.compiled
    assert making.peak_bytes <= running.peak_bytes
    assert making.host_bytes <= running.host_bytes + SLACK_BYTES


def test_a_race_charges_nobody_for_moving_the_state(monkeypatch):
    steps, batch = [step_of(plan) for plan in ("streamed", "full")], jnp.ones((2, WIDTH))
    compiled = [compile_traced(step.trace(batch)).runnable() for step in steps]
    inputs = steps[0].init().replace(tx=None), batch
    shared = sharing_inputs([CompiledTrainStep(step, lambda: inputs) for step in compiled])
    clock, real = [0], jax.device_put

    def slow_put(*args):
        clock[0] += 1
        return real(*args)

    monkeypatch.setattr(jax, "device_put", slow_put)
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    assert in_turns(shared.runs, 3, before_each=shared.prepare).sum() == 0
    assert clock[0] > 0


def test_saving_brings_a_bounded_part_to_the_host_and_slices_nothing(tmp_path, monkeypatch):
    everywhere = NamedSharding(Mesh(np.array(jax.devices()), "x"), jax.P())
    state = {name: jax.device_put(np.ones((64, 128), "float32"), everywhere) for name in "abcdef"}
    monkeypatch.setattr(checkpoints, "IN_FLIGHT_GB", 2.5 * state["a"].nbytes / 1e9)
    moved, real = [], replica_slices.transfer_arrays_to_host

    def transfer(*args, **options):
        on_host = real(*args, **options)
        moved.append([part.data().shape for one in on_host for part in one.replica_slices])
        return on_host

    monkeypatch.setattr(replica_slices, "transfer_arrays_to_host", transfer)
    checkpoints.save(checkpoints.path_of(tmp_path, 1), state, {})
    assert moved == [[(64, 128)] * 2] * 3


def test_training_refuses_a_plan_that_its_host_cannot_hold():
    class Offloading(Compiled):
        host_bytes = 2**60

    with pytest.raises(rematlab.NothingFits, match="of host memory per device"):
        fit._check_limit(cell(), Offloading(1, 0))
