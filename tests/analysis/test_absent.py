"""A user's own step on absent GPUs, against what JAX and its compiler make of it directly."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh, NamedSharding

import rematlab
from rematlab.analysis.absent import on_target
from rematlab.analysis.compiler import compile_traced, peak_bytes
from rematlab.analysis.offloading import check_offloading
from rematlab.cells.estimate.row import estimated_row
from rematlab.ir.pruning import live
from rematlab.spec.target import resolve_target
from tests.cells.test_targets import need
from tests.helpers import cell, python

X = jax.ShapeDtypeStruct((64, 128), jnp.float32)
BYTES = 4 * 64 * 128


@pytest.fixture
def rows():
    """Over four absent GPUs, which are not in their usual order."""
    need("h100")
    return NamedSharding(Mesh(np.array(rematlab.target_devices("h100", 4)[::-1]), "d"), jax.P("d"))


@pytest.mark.parametrize("named_by", ["in_shardings", "out_shardings", "constraint", "shard_map"])
def test_plain_shapes_serve_a_step_that_names_the_targets_mesh_itself(rows, named_by):
    step = {
        "constraint": lambda x: lax.with_sharding_constraint(-x, rows),
        "shard_map": jax.shard_map(
            lax.neg, mesh=rows.mesh, in_specs=rows.spec, out_specs=rows.spec
        ),
    }.get(named_by, lambda x: -x)
    options = {named_by: rows} if named_by.endswith("shardings") else {}
    expected = peak_bytes(jax.jit(step, **options).lower(X).compile().memory_analysis())
    assert expected < 2 * BYTES
    assert rematlab.inspect(jax.jit(step, **options), X, target="h100").peak_bytes == expected
    assert rematlab.jit(step, **options).plan(X, target="h100").peak_bytes == expected


def test_a_program_gets_a_targets_devices_without_naming_jaxs_platform():
    need("h100")
    env = {key: value for key, value in os.environ.items() if key != "JAX_PLATFORMS"}
    program = "import jax, rematlab; print(rematlab.target_devices('h100')[0].device_kind)"
    assert "H100" in python("-c", program, env=env).stdout


def test_shapes_on_the_targets_own_mesh_stay_on_it(rows):
    step = jax.jit(lambda x: -x, in_shardings=rows)
    found = rematlab.inspect(step, X.update(sharding=rows), target="h100")
    assert found.argument_bytes == BYTES / 4


def test_a_ref_is_an_argument_that_is_changed_in_place():
    def step(total, x):
        total[...] += x

    need("h100")
    total = jax.new_ref(jnp.zeros(X.shape))
    assert rematlab.inspect(step, total, X, target="h100").peak_bytes == 2 * BYTES
    assert rematlab.jit(step).plan(total, X, target="h100").peak_bytes == 2 * BYTES


def add_from_host(state, x):
    return jax.device_put(state, jax.memory.Space.Device) + x


def test_an_argument_in_pinned_host_stays_on_the_host():
    need("h100")
    on_host = jax.sharding.make_single_device_sharding(jax.devices()[0], memory_kind="pinned_host")
    state = jax.device_put(jnp.zeros(X.shape), on_host)
    found = rematlab.inspect(add_from_host, state, X, target="h100")
    assert (found.argument_bytes, found.host_bytes) == (BYTES, BYTES)
    with pytest.raises(rematlab.Unsupported, match="every argument is in pinned_host"):
        rematlab.inspect(lambda state: add_from_host(state, 1), state, target="h100")


@pytest.mark.parametrize("is_split", [False, True])
def test_each_device_has_its_part_of_a_split_argument_on_the_host(rows, is_split):
    on_host = NamedSharding(rows.mesh.abstract_mesh, rows.spec, memory_kind="pinned_host")
    step = jax.jit(add_from_host, in_shardings=(None, rows if is_split else None))
    found = rematlab.inspect(step, X.update(sharding=on_host), X, target="h100")
    assert (found.argument_bytes, found.host_bytes) == (BYTES / (4 if is_split else 1), BYTES / 4)


def test_a_weak_type_stays_weak():
    def scaled(x, scale):
        return x * scale

    need("h100")
    found = rematlab.inspect(scaled, X.update(dtype="bfloat16"), jnp.asarray(0.5), target="h100")
    assert found.peak_bytes == 2 * BYTES / 2 + 4


def layer(x):
    return jnp.sin(checkpoint_name(x + 1, "kept"))


def offloaded(function):
    policy = jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=["kept"],
        offload_src="device",
        offload_dst="pinned_host",
    )
    return jax.checkpoint(function, policy=policy)


def loop(function, trips=3):
    return lambda x: lax.scan(lambda x, _: (function(x), None), x, length=trips)[0]


def branch(first, second):
    return lambda x: lax.cond(x[0, 0] > 0, first, second, x)


def gradient(function):
    return jax.grad(lambda x: function(x).sum())


EITHER = branch(layer, lambda x: layer(2 * x))


@pytest.mark.parametrize(
    ("step", "is_refused"),
    [
        (gradient(loop(offloaded(layer))), False),
        (gradient(loop(offloaded(loop(layer)))), True),
        (gradient(loop(offloaded(loop(layer, trips=1)))), False),
        (loop(gradient(loop(offloaded(layer)))), False),
        (gradient(offloaded(EITHER)), False),
        (gradient(loop(offloaded(EITHER))), True),
        (gradient(offloaded(branch(layer, jnp.exp))), True),
    ],
)
def test_a_jaxpr_shows_which_offloading_the_compiler_refuses(step, is_refused):
    need("h100")
    traced = jax.jit(step).trace(on_target(X, resolve_target("h100")))
    if is_refused:
        for ask in (lambda: compile_traced(traced), lambda: check_offloading(live(traced.jaxpr))):
            with pytest.raises(rematlab.Unsupported, match="from a loop or a branch"):
                ask()
    else:
        check_offloading(live(traced.jaxpr))
        assert compile_traced(traced).host_bytes >= BYTES


def test_the_estimate_refuses_offloading_from_chunks_as_the_compiler_does():
    def estimate(chunks):
        plan = {"name": "a", "offload": "mlp_in", "mlp_chunks": chunks}
        return estimated_row(
            cell({"name": "vanilla", "layers": 2}, plan, target="h100", seq_len=16)
        )

    assert estimate(1)["estimated_host_bytes"] > 0
    with pytest.raises(rematlab.Unsupported, match="from a loop"):
        estimate(2)
