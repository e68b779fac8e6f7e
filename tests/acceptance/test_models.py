"""What experts, a large vocabulary and LoRA need on a GPU, by its compiler; and the RL example."""

import json
import re

import pytest

from tests.cells.test_targets import need
from tests.helpers import python, rematlab

pytestmark = pytest.mark.acceptance
GIB = 2**30

LOSS = """
import jax, rematlab
workload = rematlab.make_workload("gemma3_1b", seq_len=8192, dtype="bfloat16")
outer = jax.eval_shape(workload.init, jax.random.key(0))["outer"]
batch = jax.eval_shape(lambda key: workload.sample_batch(key, 1), jax.random.key(0))
x = jax.ShapeDtypeStruct((1, 8192, 1152), "bfloat16")
loss = lambda *inputs: workload.head(*inputs, rematlab.Context())[0]
found = rematlab.inspect(jax.value_and_grad(loss, (0, 1)), outer, x, batch, target="h100")
print(found.peak_bytes)
"""

EXPERTS = """
import json, rematlab
from tests.helpers import analysis, cell
model = {"name": "qwen3_30b_a3b", "layers": 1, "vocab": 128, "experts": %d}
settings = {"seq_len": 4096, "dtype": "bfloat16", "target": "h100"}
rows = [analysis(cell(model, "none", batch_size=size, **settings)).row for size in (2, 4)]
print(json.dumps(rows, default=str))
"""


def test_gemmas_loss_takes_under_a_gib_beside_the_table_and_its_gradient():
    need("h100")
    beside = int(python("-c", LOSS).stdout) - 2 * 4 * 262144 * 1152
    print(f"\n{beside / GIB:.2f} GiB")
    assert beside < GIB


def test_128_experts_cost_little_more_than_16():
    need("h100")
    few, many = (json.loads(python("-c", EXPERTS % count).stdout) for count in (16, 128))
    # Gradients grow with the experts and not with the batch, so the difference leaves them out.
    memory = [large["temp_bytes"] - small["temp_bytes"] for small, large in (few, many)]
    saved = many[0]["saved_bytes"] / few[0]["saved_bytes"]
    flops = many[0]["executed_flops"] / many[0]["useful_flops"]
    print(f"\nactivations {memory}; saved tensors {saved:.2f}; FLOPs {flops:.2f}")
    assert memory[1] <= 1.5 * memory[0] and saved <= 1.5 and flops <= 1.3


def test_llama_with_lora_fits_what_jax_takes_of_a_4090():
    need("rtx-4090")
    command = "plan llama3_8b --lora-rank 16 --frozen-dtype int8 --target rtx4090 --seq-len 4096"
    command += " --batch-size 1 --dtype bfloat16 --optimizer adamw --json"
    planned = json.loads(rematlab(*command.split()).stdout)
    print(f"\n{planned}")
    assert planned["peak_bytes"] <= 0.75 * 23.5 * GIB


def test_the_trajectory_policy_learns_to_walk_to_its_reward():
    printed = python("examples/trajectory_policy.py").stdout
    print(printed)
    before, after = map(float, re.findall(r"\d+\.\d", printed))
    assert before < 2 and after > 8
