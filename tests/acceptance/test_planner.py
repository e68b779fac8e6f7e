import json
import statistics

import pytest

from tests.cells.test_targets import need
from tests.helpers import TINY, TINY_LLAMA, cell, rematlab
from tests.planner.cases import budgets, drawn_cell, real_peak, searched, shortfalls

pytestmark = pytest.mark.acceptance


def test_no_plan_exceeds_its_budget_and_few_compiles_find_it():
    compiles, refused = [], 0
    for seed in range(1, 14):
        one, search = drawn_cell(seed), None
        for budget in budgets(one, 8, seed):
            search, best = searched(one, budget, search)
            if best:
                assert real_peak(one, best.plan) <= budget
                compiles.append(len(search.trials))
            refused += not best
        print(seed, compiles[-8:], flush=True)
    print(f"\n{refused} budgets were too small. Compiles for the others: {sorted(compiles)}")
    assert len(compiles) >= 100 and not refused
    assert statistics.median(compiles) <= 6


@pytest.mark.parametrize(
    ("one", "microbatches"),
    [
        (cell({"name": "mlp", "width": 64, "layers": 4}, batch_size=512), [1, 2]),
        (cell(TINY | {"layers": 2, "width": 64, "mlp": 256}, batch_size=3, seq_len=64), [1]),
        (cell({"name": "mlp", "width": 128, "layers": 8}, batch_size=1024), [1, 2, 4]),
        (cell(TINY_LLAMA | {"layers": 4, "width": 64, "mlp": 192}, batch_size=2, seq_len=128), [1]),
    ],
)
def test_no_plan_that_fits_is_rated_clearly_faster(one, microbatches):
    found = shortfalls(one, microbatches, [(i + 0.5) / 40 for i in range(40)])
    print(f"\nSlower than the best that fits by at most {max(found):.1%}")
    assert max(found) < 0.03


@pytest.mark.parametrize("target", ["h100", "tpu-v5e"])
def test_a_tight_budget_on_a_target_moves_the_state_to_the_host(target):
    need(target)
    model = {"name": "mlp", "width": 4096, "layers": 12}
    flags = ["--target", target, "--batch-size", 1, "--budget", "1.5GiB", "--json"]
    found = json.loads(rematlab("plan", json.dumps(model), *flags).stdout)
    print(f"\n{found}")
    assert found["plan"]["streamed"] and "step_s" not in found
    assert found["peak_bytes"] <= 1.5 * 2**30 < 4 * 12 * 3 * 4096**2 <= found["host_bytes"]


def test_a_70b_llama_at_32768_tokens_fits_a_host_of_2_tb():
    need("h100")
    sizes = {"layers": 80, "width": 8192, "mlp": 28672, "heads": 64, "kv_heads": 8}
    model = json.dumps({"name": "llama3_70b", "base": "llama3_8b"} | sizes)
    flags = ["--target", "h100", "--devices", 64, "--batch-size", 64, "--seq-len", 32768]
    flags += ["--dtype", "bfloat16", "--optimizer", "adamw", "--sharding", "fsdp", "--json"]
    found = json.loads(rematlab("plan", model, *flags).stdout)
    print(f"\n{found}")
    assert 8 * found.get("host_bytes", 0) < 2e12 and found["peak_bytes"] < 0.75 * 80 * 2**30
