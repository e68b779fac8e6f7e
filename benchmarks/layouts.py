"""The search for a layout and a plan, held against enumerated spaces and against published runs.

Everything is rated by the estimate, so this needs no compiler. It shows how well the search finds
what the estimate rates best, and says nothing of the estimate's own error.
"""

import argparse
import gc
import itertools
import math
import sys
from collections.abc import Iterator
from contextlib import suppress

import jax

from benchmarks.contenders import cell_of
from rematlab.cells.environment import host_budget_bytes
from rematlab.cells.estimate.abstract import abstract_step
from rematlab.planner.layouts.cheapest import estimated_plan
from rematlab.planner.layouts.estimate import Estimate
from rematlab.runtime.process import set_up
from rematlab.scoreboard.runs import Run, published_runs
from rematlab.spec.cell import Cell
from rematlab.spec.errors import InputError, Unsupported
from rematlab.spec.layout import Layout
from rematlab.spec.plan import AUTO, Plan

_LLAMA = {"base": "llama3_8b", "vocab": 32000}
SPACES = {
    "long": {"target": "a100-80gb", "devices": 8, "batch_size": 2, "seq_len": 16384}
    | {"models": _LLAMA | {"name": "long", "layers": 12, "kv_heads": 4}},
    "hosts": {"target": "l40s", "devices": 16, "batch_size": 32, "seq_len": 2048}
    | {
        "models": _LLAMA
        | {"name": "hosts", "layers": 16, "width": 2048, "mlp": 8192, "kv_heads": 2}
    },
    "experts": {"target": "h200", "devices": 4, "batch_size": 8, "seq_len": 4096}
    | {"models": {"name": "experts", "base": "mixtral_8x7b", "layers": 4, "kv_heads": 2}},
    "slice": {"target": "tpu-v5p", "devices": 4, "batch_size": 8, "seq_len": 8192}
    | {
        "models": _LLAMA | {"name": "slice", "layers": 6, "width": 3072, "heads": 24, "kv_heads": 2}
    },
}
_NAMES = ("context", "qkv", "mid_attention", "mlp_in")
_CHOICES = [
    {"save": ["everything"]},
    *({"save": _NAMES[:count]} for count in range(len(_NAMES) + 1)),
    {"offload": ["block_input", "context"]},
    {"offload": ["block_input", *_NAMES[:3]]},
]
# Between the least memory of any layout and plan, and that of the fastest.
BUDGET_PLACES = (0.15, 0.4, 0.65, 0.9)


def _estimate(cell: Cell) -> Estimate:
    return Estimate.of(abstract_step(cell))


def _searched(cell: Cell, budget_bytes: int) -> Estimate:
    asked = cell.laid_out(Layout(devices=cell.devices, devices_per_host=cell.per_host))
    asked = asked.replace(plan=AUTO, sharding="auto", memory_limit=budget_bytes)
    found = _estimate(asked.under(estimated_plan(asked, lambda line: None)))
    jax.clear_caches()
    gc.collect()
    return found


def _every_cell(cell: Cell) -> Iterator[Cell]:
    """Written apart from the search's own space. Many of these cannot run."""
    degrees = [n for n in range(1, cell.devices + 1) if cell.devices % n == 0]
    shardings = ["dp", "fsdp", "fsdp_tp", *(["hsdp"] if cell.per_host < cell.devices else [])]
    for sharding, tensor, context, expert in itertools.product(shardings, *[degrees] * 3):
        if (sharding == "fsdp_tp") != (tensor > 1):
            continue
        parallel = {"tensor_parallel": tensor, "context_parallel": context}
        laid_out = cell.replace(sharding=sharding, expert_parallel=expert, **parallel)
        for choice, microbatches, fused in itertools.product(_CHOICES, (1, "max"), (False, True)):
            if not (fused and microbatches == "max"):
                plan = Plan(**choice, microbatches=microbatches, fused_update=fused)
                yield laid_out.replace(plan=plan)


def shortfalls(name: str) -> list[float]:
    """At each budget, how much slower the search's answer is than the best of the space."""
    cell = cell_of(policies="full", dtype="bfloat16", optimizer="adamw", **SPACES[name])
    estimates = []
    for one in _every_cell(cell):
        with suppress(Unsupported, InputError):
            estimates.append(_estimate(one))
    estimates = [one for one in estimates if one.host_bytes <= host_budget_bytes(cell)]
    least = min(one.peak_bytes for one in estimates)
    most = min(estimates, key=lambda one: one.step_s).peak_bytes
    layouts = len({one.cell.layout for one in estimates})
    found = []
    for budget in (round(least * (most / least) ** place) for place in BUDGET_PLACES):
        best = min((one for one in estimates if one.fits(budget)), key=lambda one: one.step_s)
        own = _searched(cell, budget)
        found.append(own.step_s / best.step_s - 1 if own.fits(budget) else math.inf)
        print(f"{budget / 2**30:5.1f} GiB: {found[-1]:+.1%}", file=sys.stderr)
        for label, one in (("search", own), ("best", best)):
            text = f"{one.cell.layout.describe()}; {one.cell.plan.describe()}"
            print(f"  {label}: {text}", file=sys.stderr)
    print(f"| {name} | {len(estimates)} | {layouts} | {min(found):+.1%} to {max(found):+.1%} |")
    return found


def gains(runs: list[Run]) -> list[float]:
    """For each run that ran, its estimated step time over that of the search's answer."""
    answers: dict[Cell, Estimate] = {}
    found = []
    for run in (run for run in runs if not run.fields["left_out"] and run.fields["status"] == "ok"):
        cell = run.cell()
        assert cell.target
        key = cell.replace(plan=AUTO, sharding="auto", context_parallel=1)
        own = answers[key] = answers.get(key) or _searched(cell, cell.target.memory)
        fits = own.fits(cell.target.memory)
        found.append(_estimate(cell).step_s / own.step_s if fits else 0)
        answer = f"{own.cell.layout.describe()}; {own.cell.plan.describe()}"
        print(f"{found[-1]:.4f}× | {run.label} | {answer}", flush=True)
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.layouts", description=__doc__)
    parser.add_argument("what", nargs="+", choices=[*SPACES, "published"])
    parser.add_argument("--rows", type=int, nargs=2, default=(0, None), help="of runs.csv")
    args = parser.parse_args()
    set_up(None)
    if set(args.what) & set(SPACES):
        print("| space | steps | layouts | the search's time over the best that fits |")
        print("|---" * 4 + "|")
    for what in args.what:
        if what == "published":
            gains(published_runs()[slice(*args.rows)])
        else:
            shortfalls(what)
