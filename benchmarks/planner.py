"""The planner's plan beside the best named policy that fits, at five budgets.

All steps of a model are timed in turns, apart from the planner's own race.
"""

import argparse
import statistics
import time

import numpy as np

from benchmarks.contenders import cell_of, ours
from benchmarks.race import race, use_pooled_allocator
from rematlab.measure.program import Program
from rematlab.planner.planning import fastest_in
from rematlab.planner.search import Search
from rematlab.spec.cell import Cell
from rematlab.spec.plan import Plan

NAMED = ("none", "dots_with_no_batch_dims", "full", "sqrt", "minimum_memory")
LLAMA = {"name": "small llama", "base": "llama3_8b", "layers": 6, "width": 128, "mlp": 384}
MODELS = {
    "vit_t": {"models": "vit_t", "batch_size": 4, "seq_len": 768},
    "llama": {"models": LLAMA | {"heads": 4, "kv_heads": 2, "vocab": 8192}, "batch_size": 4},
    "mlp": {"models": {"name": "mlp", "layers": 16}, "batch_size": 2048},
}


def compare(cell: Cell, rounds: int) -> None:
    """Plan at each budget, race everything, and print a Markdown table."""
    named = [ours(cell.replace(plan=Plan.named(name)))._replace(name=name) for name in NAMED]
    budgets = list(np.geomspace(named[-1].peak_bytes, named[0].peak_bytes, 5).round())
    if cell.model.name == "vit_t":
        named.append(ours(cell.replace(kernels="reference")))
        budgets.append(named[-1].peak_bytes)
    start = time.perf_counter()
    search = Search(Program(cell), lambda line: None)
    ready_s, found = time.perf_counter() - start, []
    for budget in budgets:
        search.trials, start = [], time.perf_counter()
        planned = fastest_in(search, int(budget), lambda line: None)
        rating_s = next(trial.rating_s for trial in search.trials if trial.plan == planned.plan)
        found.append((planned, rating_s, ready_s + time.perf_counter() - start))
    plans = dict.fromkeys(planned.plan for planned, _, _ in found)
    steps = [ours(cell.replace(plan=plan))._replace(name=plan.describe()) for plan in plans]
    times = race(named + steps, rounds)
    print(
        f"\n{cell.model.name}, {cell.batch_size} × {cell.seq_len or 1}\n\n"
        "| budget MiB | plan | compiles | search s | s | model's error | named | speed "
        "| quartiles |\n" + "|---" * 9 + "|"
    )
    for index, (planned, rating_s, search_s) in enumerate(found):
        fitting = [one for one in named[: len(NAMED)] if one.peak_bytes <= planned.budget_bytes]
        rival = (
            named[-1] if index == 5 else min(fitting, key=lambda one: np.median(times[one.name]))
        )
        own = times[planned.plan.describe()]
        low, speed, high = np.percentile(times[rival.name] / own, [25, 50, 75])
        print(
            f"| {planned.budget_bytes / 2**20:.0f} | {planned.plan.describe()} "
            f"| {planned.compiles} | {search_s:.0f} | {statistics.median(own):.2f} "
            f"| {rating_s / np.median(own) - 1:+.0%} "
            f"| {rival.name} | {speed:.2f}× | {low:.2f} to {high:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.planner", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    use_pooled_allocator()
    for name in args.models:
        compare(cell_of(policies="full", **MODELS[name]), args.rounds)
