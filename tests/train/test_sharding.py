import jax
import pytest

from rematlab import Plan, Unsupported, make_workload
from rematlab.analysis.collectives import first_group
from rematlab.cells.state_sizes import state_row
from rematlab.cells.workload_step import WorkloadStep
from tests.helpers import TINY, TINY_LLAMA, cell, distance
from tests.train.draws import train


@pytest.fixture(scope="module")
def plain():
    workload = make_workload(TINY_LLAMA, seq_len=6, kernels="reference")
    batch = workload.sample_batch(jax.random.key(0), 8)
    return batch, train(workload, "none", batch, devices=1)


@pytest.mark.parametrize(
    ("where", "plan"),
    [
        ({"sharding": "dp"}, Plan()),
        ({"sharding": "shard_map"}, Plan()),
        ({"sharding": "fsdp"}, Plan(save="everything")),
        ({"sharding": "fsdp_tp", "tensor_parallel": 2}, Plan(save="qkv", loss_chunks=2)),
        ({"sharding": "hsdp", "devices_per_host": 2}, Plan(fused_update=True, microbatches=2)),
    ],
)
def test_every_sharding_trains_as_one_device_does(plain, where, plan):
    actual = train(make_workload(TINY_LLAMA, seq_len=6), plan, plain[0], devices=4, **where)
    assert max(map(distance, actual, plain[1])) < 1e-4


def test_fsdp_divides_the_state_and_moves_no_activations():
    settings = {"devices": 4, "optimizer": "adamw", "seq_len": 16}
    whole, split = (WorkloadStep(cell(TINY_LLAMA, sharding=s, **settings)) for s in ("dp", "fsdp"))
    for column in ("param_bytes", "optimizer_bytes"):
        assert state_row(split)[column] == pytest.approx(state_row(whole)[column] / 4, rel=0.02)
    compiled = split.traced.lower().compile()
    assert "all-gather" in compiled.as_text()
    assert "all-to-all" not in compiled.as_text()
    state = sum(state_row(split)[column] for column in ("param_bytes", "optimizer_bytes"))
    assert compiled.memory_analysis().alias_size_in_bytes == pytest.approx(state, rel=0.02)


def test_heads_that_do_not_divide_are_refused():
    with pytest.raises(Unsupported, match="4 does not divide the model's heads axis of 2"):
        WorkloadStep(cell(TINY, devices=4, sharding="fsdp_tp", tensor_parallel=4))


@pytest.mark.parametrize(
    ("text", "group"),
    [
        ("replica_groups={{0,2},{1,3}}", (0, 2)),
        ("replica_groups=[2,4]<=[4,2]T(1,0), x=1", (0, 2, 4, 6)),
        ("replica_groups=mesh['a'=2,'b'=4] {'a'}", (0, 4)),
        ("replica_groups={}", tuple(range(8))),
    ],
)
def test_each_notation_for_a_group_of_devices(text, group):
    assert first_group(text, 8) == group
