import json
import statistics

import pytest

from tests.cells.test_targets import need
from tests.helpers import rematlab
from tests.planner.cases import Remembering, budgets, drawn_cell, real_peak, searched
from tests.search.spaces import SPACES, Space

pytestmark = pytest.mark.acceptance


def test_no_plan_exceeds_its_budget_and_few_compiles_find_it():
    compiles, refused = [], 0
    for seed in range(1, 14):
        source = Remembering(one := drawn_cell(seed))
        for budget in budgets(one, 8, seed):
            search, best = searched(source, budget)
            if best:
                assert real_peak(one, best.plan) <= budget
                compiles.append(search.history.compiles)
            refused += not best
        print(seed, compiles[-8:], flush=True)
    print(f"\n{refused} budgets were too small. Compiles for the others: {sorted(compiles)}")
    assert len(compiles) >= 100 and not refused
    assert statistics.median(compiles) <= 6


@pytest.mark.parametrize("name", SPACES)
def test_no_plan_that_fits_is_rated_clearly_faster(name):
    space = Space(name)
    space.compile_all()
    print(f"\n{name}: {(outcome := space.outcome())}")
    assert outcome.worst_shortfall < 0.03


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
