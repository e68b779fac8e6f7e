"""The planner's plan beside the best named policy that fits, at five budgets.

One race picks each budget's named rival. A second gives the figures, since the best of many noisy
times flatters its policy.
"""

import argparse
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from benchmarks.contenders import Contender, cell_of
from benchmarks.race import race
from rematlab.analysis.compiler import Compiled, compile_traced
from rematlab.cells.workload_step import WorkloadStep
from rematlab.planner.candidates import WorkloadSource
from rematlab.results.stats import interval
from rematlab.runtime.process import set_up
from rematlab.search.candidates import Trial
from rematlab.search.loop import Search
from rematlab.spec.catalog import POLICIES
from rematlab.spec.cell import Cell
from rematlab.spec.errors import Unsupported
from rematlab.spec.plan import Plan
from rematlab.turns import sharing_inputs

REFERENCE = "reference full"
PICKING_ROUNDS = 3
LLAMA = {"name": "small llama", "base": "llama3_8b", "layers": 6, "width": 128, "mlp": 384}
MODELS = {
    "vit_t": {"models": "vit_t", "batch_size": 4, "seq_len": 768},
    "llama": {"models": LLAMA | {"heads": 4, "kv_heads": 2, "vocab": 8192}, "batch_size": 4},
    "mlp": {"models": {"name": "mlp", "layers": 16}, "batch_size": 2048},
}


class Found(NamedTuple):
    """What a search that knew nothing of the others returned."""

    trial: Trial
    compiles: int
    search_s: float


def _named(program: WorkloadStep) -> dict[str, Compiled]:
    """Every built-in policy that this model allows, and that can save memory on a CPU."""
    steps = {}
    for plan in map(Plan.named, POLICIES):
        with suppress(Unsupported):
            if not plan.uses_host:
                steps[plan.name] = compile_traced(program.under(plan).traced)
    return steps


def _searches(cell: Cell, budgets: list[int]) -> Iterator[Found]:
    """Tracing and timing the blocks is done once, and counted in each search's time."""
    start = time.perf_counter()
    source = WorkloadSource(WorkloadStep(cell), lambda line: None)
    ready_s = time.perf_counter() - start
    for budget in budgets:
        search, start = Search(source, lambda line: None), time.perf_counter()
        planned = search.fastest(budget)
        trial = next(trial for trial in search.history.trials if trial.plan == planned.plan)
        yield Found(trial, planned.compiles, ready_s + time.perf_counter() - start)


def _times(program: WorkloadStep, steps: dict[str, Compiled], rounds: int) -> dict[str, np.ndarray]:
    shared = sharing_inputs([program.runnable(one) for one in steps.values()])
    contenders = [Contender(*pair) for pair in zip(steps, shared.runs, strict=True)]
    return race(contenders, rounds, shared.prepare)


def compare(cell: Cell, rounds: int) -> None:
    """Plan at each budget, race everything, and print a Markdown table."""
    program = WorkloadStep(cell)
    named = _named(program)
    ends = (named[name].peak_bytes for name in ("minimum_memory", "none"))
    cases = [(round(budget), named) for budget in np.geomspace(*ends, 5)]
    steps = dict(named)
    if cell.model.name == "vit_t":
        steps[REFERENCE] = compile_traced(WorkloadStep(cell.replace(kernels="reference")).traced)
        cases.append((steps[REFERENCE].peak_bytes, {REFERENCE: steps[REFERENCE]}))
    found = list(_searches(cell, [budget for budget, _ in cases]))
    first = _times(program, steps, PICKING_ROUNDS)
    rivals = [
        min(
            (name for name, one in options.items() if one.peak_bytes <= budget),
            key=lambda name: np.median(first[name]),
        )
        for budget, options in cases
    ]
    plans = {one.trial.plan.describe(): one.trial.compiled for one in found}
    times = _times(program, plans | {name: steps[name] for name in rivals}, rounds)
    print(
        f"\n{cell.model.name}, {cell.batch_size} × {cell.seq_len or 1}; {len(named)} named\n\n"
        "| budget MiB | plan | compiles | search s | step s | model's error | named | speed "
        "| 95% |\n" + "|---" * 9 + "|"
    )
    for (budget, _), rival, (trial, compiles, search_s) in zip(cases, rivals, found, strict=True):
        own = times[trial.plan.describe()]
        speed, low, high = interval(list(times[rival] / own))
        print(
            f"| {budget / 2**20:.0f} | {trial.plan.describe()} | {compiles} | {search_s:.0f} "
            f"| {np.median(own):.2f} | {trial.candidate.step_s / np.median(own) - 1:+.0%} "
            f"| {rival} | {speed:.2f}× | {low:.2f} to {high:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.planner", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=12)
    args = parser.parse_args()
    set_up(None, "pooled")
    for name in args.models:
        compare(cell_of(policies="full", **MODELS[name]), args.rounds)
