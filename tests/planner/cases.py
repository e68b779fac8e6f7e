"""Checks of the planner that the tests run on a few cases, and `make acceptance` on many."""

import functools
import math
import random

from rematlab import Plan
from rematlab.analysis.compiler import peak_bytes
from rematlab.cells.workload_step import WorkloadStep
from rematlab.planner.candidates import WorkloadSource
from rematlab.search.history import History
from rematlab.search.loop import Search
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


class Remembering(WorkloadSource):
    """Spares the time of the compiles that an earlier search has done."""

    def __init__(self, one):
        super().__init__(WorkloadStep(one), quiet, measure=False)
        self.compile = functools.cache(self.compile)


def searched(source, budget):
    """A new search, and the trial that it finds fastest, if any fits."""
    search = Search(source, quiet)
    return search, next(iter(search.run(budget)), None)


def every_plan(step, say=quiet, **options):
    """The plans of all candidates for a step."""
    source = WorkloadSource(step, say, measure=False, **options)
    return [one.plan for one in source.candidates(math.inf, History())]
