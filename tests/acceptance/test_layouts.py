import json

import pytest

from benchmarks.layouts import SPACES, shortfalls
from tests.acceptance.test_hosts import summary_of
from tests.cells.test_targets import need
from tests.helpers import rematlab
from tests.train.draws import draw_layout
from tests.train.test_layouts import errors_on_8_devices

pytestmark = pytest.mark.acceptance
ON_H100S = ["--target", "h100", "--dtype", "bfloat16", "--optimizer", "adamw", "--json"]
LONG = ["llama3_8b", "--seq-len", 262144, "--batch-size", 1, *ON_H100S]


def test_drawn_layouts_on_8_devices():
    errors = errors_on_8_devices(range(32))
    print(f"\nThe largest error is {max(errors.values()):.1e}")
    assert max(errors.values()) < 1e-4, errors


@pytest.mark.parametrize("seed", range(3))
def test_drawn_layouts_across_two_processes(tmp_path, seed):
    model, plan, kernels, where, seq_len = draw_layout(seed)
    grid = {"models": [model], "policies": [plan.to_dict() | {"name": "drawn"}], "kernels": kernels}
    summary = summary_of(tmp_path, seq_len=seq_len, **grid, **where | {"devices_per_host": 4})
    (row,) = summary.to_dict("records")
    print(f"\n{where}: {row['grad_error']:.1e}")
    assert row["status"] == "ok" and row["grad_error"] < 1e-4, row["reason"]


def test_a_quarter_of_a_million_tokens_fit_16_h100s():
    need("h100")
    found = json.loads(rematlab("plan", *LONG, "--devices", 16, "--sharding", "auto").stdout)
    assert found["context_parallel"] > 1 and found["peak_bytes"] < 0.75 * 80 * 2**30


def test_activations_fall_in_proportion_to_context_parallel():
    need("h100")
    sizes = {}
    for count in (4, 8, 16):
        flags = ["--devices", count, "--context-parallel", count, "--sharding", "fsdp"]
        row = json.loads(rematlab("inspect", *LONG, *flags, "--policy", "full").stdout)
        sizes[count] = row["temp_bytes"] - row["gradient_bytes"]
    print({count: round(size / 2**30, 1) for count, size in sizes.items()})
    # Some temporaries, such as gathered weights, do not shrink.
    assert sizes[4] / sizes[8] > 1.6 and sizes[8] / sizes[16] > 1.6


@pytest.mark.parametrize(
    "job",
    [
        ["llama3_70b", "--seq-len", 32768, "--batch-size", 128],
        ["qwen3_30b_a3b", "--seq-len", 4096, "--batch-size", 512],
    ],
)
def test_one_command_plans_the_whole_run(job):
    need("h100")
    flags = ["--devices", "auto", "--tokens", "300B", "--price", 2.5]
    found = json.loads(rematlab("plan", *job, *ON_H100S, *flags).stdout)
    print(f"\n{found}")
    assert found["compiles"] <= 6 and found["fewest_devices"] <= found["devices"]
    assert found["cost_low"] < 2.5 * found["devices"] * found["train_hours"] < found["cost_high"]


@pytest.mark.parametrize("space", SPACES)
def test_the_search_is_near_the_best_of_an_enumerated_space(space):
    assert max(shortfalls(space)) < 0.03
