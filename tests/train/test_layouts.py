"""Split sequences and spread experts change nothing of the maths, and send what they should."""

import os

import jax
import numpy as np
import optax
import pytest

from rematlab import InputError, Plan, Unsupported, make_step, make_workload
from rematlab.analysis.collectives import transfers
from rematlab.analysis.hlo import Module
from rematlab.cells.residuals import Parts
from rematlab.cells.state_sizes import state_row
from rematlab.cells.workload_step import WorkloadStep
from tests.cells.test_targets import need
from tests.helpers import TINY_LLAMA, cell, distance, python
from tests.train.draws import drawn_weights

EXPERTS = TINY_LLAMA | {"layers": 1, "experts": 4, "experts_per_token": 2}


def errors_on_8_devices(seeds):
    code = "from tests.train.draws import *\n"
    code += f"for seed in {list(seeds)}: print(max(errors(seed, draw_layout)))"
    done = python("-c", code, env=os.environ | {"JAX_NUM_CPU_DEVICES": "8"})
    return dict(zip(seeds, map(float, done.stdout.split()), strict=True))


@pytest.mark.slow
def test_drawn_layouts_train_as_one_device_does():
    assert max(errors_on_8_devices([4]).values()) < 1e-4


@pytest.mark.slow
def test_no_token_is_dropped_when_all_choose_the_experts_of_one_device():
    model = EXPERTS | {"router_bias": True}

    def gradient(**where):
        workload = make_workload(model, seq_len=8)
        params = jax.tree.map_with_path(
            lambda path, x: x + np.float32([9, 9, 0, 0]) if "router']['bias" in name(path) else x,
            drawn_weights(jax.eval_shape(workload.init, jax.random.key(0))),
        )
        assert max(x.max() for x in jax.tree.leaves(params)) > 8
        step = make_step(workload, optax.sgd(1, momentum=0.5), "full", **where)
        batch = workload.sample_batch(jax.random.key(0), 4)
        return step(step.init(params=params), batch)[0].opt_state

    name = jax.tree_util.keystr
    assert distance(gradient(devices=4, expert_parallel=4), gradient(devices=1)) < 1e-4


def test_each_device_stores_only_its_experts():
    model = EXPERTS | {"expert_mlp": 1024}
    whole, split = (
        state_row(WorkloadStep(cell(model, devices=4, expert_parallel=n)))["param_bytes"]
        for n in (1, 4)
    )
    # Three of four experts, each with three matrices of float32.
    assert whole - split == 3 * 3 * 16 * 1024 * 4


@pytest.mark.parametrize(
    ("where", "shapes"),
    [
        ({"sharding": "fsdp"}, ("[1, 16, 16]", "[1, 16, 32]")),
        ({"context_parallel": 4}, ("[4, 4, 16]", "[4, 4, 32]")),
        ({"sharding": "fsdp_tp", "tensor_parallel": 2}, ("[2, 16, 16]", "[2, 16, 16]")),
    ],
)
def test_saved_tensors_are_listed_as_one_device_holds_them(where, shapes):
    policy = {"name": "mine", "save": ["mlp_in"]}
    program = WorkloadStep(cell(TINY_LLAMA, policy, devices=4, batch_size=4, seq_len=16, **where))
    with program.tracing():
        rows = {row["name"]: row["shape"] for row in Parts(program).saved(program.cell.plan)}
    assert (rows["block_input"], rows["mlp_in"]) == shapes


@pytest.mark.parametrize(
    ("model", "where", "message"),
    [
        (TINY_LLAMA, {"context_parallel": 3}, "3 does not divide 4 devices"),
        (TINY_LLAMA, {"context_parallel": 4, "seq_len": 6}, "4 does not divide the 6 positions"),
        (TINY_LLAMA, {"context_parallel": 2, "sharding": "shard_map"}, "splits only the batch"),
        (TINY_LLAMA | {"feed_forward": "sru"}, {"context_parallel": 2}, "neither an SRU"),
        ("mlp", {"context_parallel": 2}, "needs a built-in or hf: transformer"),
        (TINY_LLAMA, {"expert_parallel": 2}, "has no experts"),
        (EXPERTS | {"experts": 3}, {"expert_parallel": 2}, "experts axis of 3"),
    ],
)
def test_a_layout_that_cannot_run_is_refused_by_name(model, where, message):
    with pytest.raises(Unsupported, match=message):
        _ = WorkloadStep(cell(model, devices=4, **where)).traced


def test_a_step_takes_its_layout_from_the_plan():
    workload = make_workload(TINY_LLAMA, seq_len=8)
    plan = Plan(layout={"devices": 2, "sharding": "fsdp", "context_parallel": 2})
    mesh = make_step(workload, optax.sgd(1), plan).batch_sharding.mesh
    assert (mesh.size, mesh.shape["context"]) == (2, 2)
    with pytest.raises(InputError, match="devices: the plan was made for 2 devices"):
        make_step(workload, optax.sgd(1), plan, devices=4)


@pytest.mark.slow
def test_hsdp_sends_only_its_shard_across_hosts():
    need("h100")
    model = TINY_LLAMA | {"layers": 2, "width": 256, "mlp": 512, "vocab": 2048, "dropout": 0}
    where = {"target": "h100", "devices": 16, "batch_size": 16, "sharding": "hsdp"}
    program = WorkloadStep(cell(model, seq_len=8, **where))
    sent = transfers(Module(program.traced.lower().compile().as_text()), 16)
    across = sum(one.bytes for one in sent if len({device // 8 for device in one.group}) > 1)
    # Between two hosts, a ring sends half of a shard and gets the other half's sum.
    assert across == pytest.approx(state_row(program)["param_bytes"], rel=0.05)
