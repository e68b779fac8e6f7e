"""Small spaces of plans in which every plan was compiled, so that the best one is known.

recorded/ holds each plan's peak by the compiler of JAX 0.12.1. `python -m tests.search.spaces`
compiles them anew, which is needed only if the cost model comes to propose other plans.
"""

import itertools
import json
import math
import statistics
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from rematlab import Plan
from rematlab.analysis.compiler import Compiled
from rematlab.analysis.roofline import Rates
from rematlab.cells.workload_step import WorkloadStep
from rematlab.planner.candidates import WorkloadSource
from rematlab.planner.limits import Limits
from rematlab.search.candidates import Trial
from rematlab.search.history import History
from rematlab.train.mesh import ABSTRACT_DEVICE
from tests.helpers import TINY, TINY_LLAMA, cell
from tests.planner.cases import quiet, real_peak, searched

RECORDED = Path(__file__).with_name("recorded")
# About those of two CPU cores. Measured rates would give each run other predictions.
RATES = Rates({2: 1e11, 4: 1e11}, 1e10, 25e9, link_bandwidth=1e10)
BUDGETS = 40

SPACES = {
    "shallow_mlp": ({"name": "mlp", "width": 64, "layers": 4}, {"batch_size": 512}, [1, 2]),
    "encoder": (
        TINY | {"layers": 2, "width": 64, "mlp": 256},
        {"batch_size": 3, "seq_len": 64},
        [1],
    ),
    "deep_mlp": ({"name": "mlp", "width": 128, "layers": 8}, {"batch_size": 1024}, [1, 2, 4]),
    "llama": (
        TINY_LLAMA | {"layers": 4, "width": 64, "mlp": 192},
        {"batch_size": 2, "seq_len": 128},
        [1],
    ),
    "long_encoder": (
        TINY | {"layers": 3, "width": 96, "mlp": 192},
        {"batch_size": 2, "seq_len": 256},
        [1],
    ),
}
# The search's constants were not chosen on these.
HELD_OUT = {
    "wide_mlp": (
        {"name": "mlp", "width": 256, "layers": 6},
        {"batch_size": 768, "optimizer": "adamw"},
        [1, 3],
    ),
    "mlp_h100": (
        {"name": "mlp", "width": 1024, "layers": 5},
        {"batch_size": 8192, "target": "h100", "dtype": "bfloat16"},
        [1, 2],
    ),
}


class Outcome(NamedTuple):
    """Of the searches at all budgets. Where one found nothing, its shortfall is infinite."""

    worst_shortfall: float
    mean_compiles: float
    most_compiles: int


class Space(WorkloadSource):
    """The planner's candidates among the plans of at most two ranges of layers, on the device."""

    def __init__(self, name):
        model, settings, microbatches = (SPACES | HELD_OUT)[name]
        self.cell = cell(model, **settings)
        step = WorkloadStep(self.cell, devices=[ABSTRACT_DEVICE] if self.cell.target else None)
        with mock.patch("rematlab.analysis.rates.local_rates", lambda dtype: RATES):
            super().__init__(step, quiet, measure=False, limits=Limits(offload=False))
        layers = self.model.layers(1)
        choices = layers.choices(offload=False)
        plans = [Plan(**choice._asdict()) for choice in choices] + [
            Plan(**first._asdict(), layers=[{"start": -count} | last._asdict()])
            for first, last in itertools.combinations(choices, 2)
            for count in range(1, layers.depths[0])
        ]
        self.plans = {
            plan.describe(): plan
            for plan in (one.replace(microbatches=n) for n in microbatches for one in plans)
        }
        offered = super().candidates(math.inf, History())
        self._offered = [one for one in offered if one.plan.describe() in self.plans]
        self.peaks = {}

    def compile_all(self):
        self.peaks = {name: real_peak(self.cell, plan) for name, plan in self.plans.items()}

    def candidates(self, budget_bytes, history):
        return self._offered

    def compile(self, candidate):
        compiled = Compiled(self.peaks[candidate.plan.describe()], 0, executable=object())
        return Trial(candidate, self.step, compiled, self.host_budget_bytes)

    def outcome(self):
        """Search at budgets from the least peak to the largest, and compare with the best plan."""
        seconds = {name: self.candidate_of(plan).step_s for name, plan in self.plans.items()}
        least, most = min(self.peaks.values()), max(self.peaks.values())
        shortfalls, compiles = [], []
        for index in range(BUDGETS):
            budget = least + (index + 0.5) / BUDGETS * (most - least)
            best_s = min(seconds[name] for name in self.plans if self.peaks[name] <= budget)
            search, found = searched(self, budget)
            shortfalls.append(found.candidate.step_s / best_s - 1 if found else math.inf)
            compiles.append(search.history.compiles)
        return Outcome(max(shortfalls), statistics.mean(compiles), max(compiles))


def recorded(name):
    space = Space(name)
    space.peaks = json.loads((RECORDED / f"{name}.json").read_text())
    return space


if __name__ == "__main__":
    for name in sys.argv[1:] or SPACES | HELD_OUT:
        space = Space(name)
        space.compile_all()
        (RECORDED / f"{name}.json").write_text(json.dumps(space.peaks, indent=0) + "\n")
