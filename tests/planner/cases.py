"""Checks of the planner that the tests run on a few cases, and `make acceptance` on many."""

import functools
import itertools
import math
import random

from rematlab import Plan
from rematlab.analysis.compiler import peak_bytes
from rematlab.cells.workload_step import WorkloadStep
from rematlab.planner.space import Family, point_of
from rematlab.planner.workload_search import WorkloadSearch
from rematlab.search.loop import Proposal
from tests.helpers import TINY, TINY_LLAMA, cell, compiled_memory


def quiet(line):
    pass


def drawn_cell(seed):
    rng = random.Random(seed)
    model = rng.choice([TINY, TINY_LLAMA | {"vocab": 500}, TINY | {"residual": "reversible"}])
    model = model | {"layers": rng.randint(3, 16), "mlp": rng.choice([32, 128])}
    settings = {"seq_len": rng.choice([32, 64]), "batch_size": rng.choice([2, 4, 6])}
    if seed % 4:
        model, settings = (
            {"name": "mlp", "width": 32, "layers": model["layers"]},
            {"batch_size": rng.choice([1021, 1024])},
        )
    return cell(model, optimizer=rng.choice(["sgd", "adamw"]), **settings)


@functools.cache
def real_peak(one, plan):
    """Compiled apart from any search."""
    return peak_bytes(compiled_memory(one.replace(plan=plan)))


def budgets(one, count, seed):
    """From what `minimum_memory` needs up to what `none` needs."""
    least, most = (real_peak(one, Plan.named(name)) for name in ("minimum_memory", "none"))
    rng = random.Random(seed)
    return [int(most * (least / most) ** rng.random()) for _ in range(count)]


class Remembering(WorkloadSearch):
    """Counts every compile, and spares the time of those that it has done before."""

    def __init__(self, one):
        super().__init__(WorkloadStep(one), quiet, measure=False)
        self._done = {}

    def compile(self, proposal):
        if proposal.plan in self._done:
            self.trials.append(self._done[proposal.plan])
        else:
            self._done[proposal.plan] = super().compile(proposal)
        return self.trials[-1]


def searched(one, budget, like=None):
    """A search that knows nothing of earlier ones, and the plan that it returns, if any."""
    search = like or Remembering(one)
    search.trials = []
    return search, next(iter(search.run(budget)), None)


def every_plan(search, choices, microbatches):
    """All plans of at most two ranges over these choices, as proposals."""
    layers = search.model.layers(1)
    plans = [Plan(**choice._asdict()) for choice in choices] + [
        Plan(**first._asdict(), layers=[{"start": -count} | last._asdict()])
        for first, last in itertools.combinations(choices, 2)
        for count in range(1, layers.depths[0])
    ]
    return [
        Proposal(
            Family(
                search.model.frame(Plan(microbatches=n)),
                "by layer" if plan.layers else "uniform",
                [],
            ),
            point_of(layers, plan),
        )
        for n in microbatches
        for plan in plans
    ]


def shortfalls(one, microbatches, shares):
    """At each budget, how much slower the planner's plan is rated than the best that fits."""
    search = Remembering(one)
    search.families = [
        family
        for family in search.families
        if family.schedule in ("uniform", "by layer", "last layer")
        and family.frame.plan in [Plan(microbatches=n) for n in microbatches]
    ]
    every = every_plan(search, search.model.layers(1).choices(offload=False), microbatches)
    peaks = [real_peak(one, p.plan) for p in every]
    found = []
    for share in shares:
        budget = min(peaks) + share * (max(peaks) - min(peaks))
        best = min(p.rating_s for p, peak in zip(every, peaks, strict=True) if peak <= budget)
        own = searched(one, budget, search)[1]
        found.append(own.rating_s / best - 1 if own else math.inf)
    return found
