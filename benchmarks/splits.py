"""Sets the splits of `rematlab.jit` beside an expert's rewrite of each example."""

import importlib
import sys
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

import rematlab
from benchmarks.contenders import Contender
from benchmarks.race import race
from rematlab.analysis.compiler import Compiled, compile_traced, peak_bytes
from rematlab.analysis.function_step import Call, FunctionStep
from rematlab.ir.flops import matmul_flops
from rematlab.results.stats import interval
from rematlab.search.segments.candidates import PLAIN
from rematlab.spec.target import resolve_target
from rematlab.upstream.xla_compiler import compile_with

EXAMPLES = Path(__file__).parents[1] / "examples/any_step"
# For a race on a CPU, each example's batch or length is this.
RACE_SIZES = {
    "long_sequence": 1024,
    "long_scanned": 1024,
    "conv_net": 64,
    "contrastive": 1024,
    "laplacian": 32_768,
    "clipping": 256,
    "graph_net": 65_536,
    "all_pairs": 16_384,
}
# The budget is this much of the expert's peak.
ROOM = 1.1
# XLA recomputes when temporaries exceed a percentage of this share of the card, less the arguments.
XLA_SHARE = 0.8


def modules_of(name: str) -> list[Any]:
    """An example and its rewrite, which imports it."""
    if str(EXAMPLES) not in sys.path:
        sys.path.append(str(EXAMPLES))
    return [importlib.import_module(one) for one in (name, f"{name}_by_hand")]


def _unchanged(module: Any, args: tuple, target: str) -> tuple[FunctionStep, Compiled]:
    jitted = jax.jit(module.train_step, donate_argnums=0)
    step = Call.of(jitted, args, resolve_target(target)).under(PLAIN)
    return step, compile_traced(step.traced)


def _by_xla(step: FunctionStep, plain: Compiled, budget: int) -> int:
    """The peak if XLA's own rematerialization is told to reach the budget, or nearly."""
    fixed = plain.peak_bytes - plain.temp_bytes
    percent = max(100 * (budget - fixed) / (XLA_SHARE * step.target.memory - fixed), 1)
    options = {"xla_gpu_memory_limit_slop_factor": int(percent)}
    return peak_bytes(compile_with(step.traced.lower(), options).memory_analysis())


def memory_row(name: str) -> list[str]:
    """An example at its full size, compiled for an absent H100."""
    example, rewrite = modules_of(name)
    args = jax.eval_shape(lambda: example.make_args(jax.random.key(0), example.BATCH))
    (step, plain), (hand_step, hand) = (_unchanged(one, args, "h100") for one in (example, rewrite))
    budget, start = int(ROOM * hand.peak_bytes), time.perf_counter()
    jitted = rematlab.jit(example.train_step, budget=budget, donate_argnums=0)
    found = jitted.plan(*args, target="h100")
    seconds = time.perf_counter() - start
    peaks = plain.peak_bytes, _by_xla(step, plain, budget), hand.peak_bytes, found.peak_bytes
    flops = (matmul_flops(one.jaxpr) for one in (hand_step, step.under(found.plan)))
    return [
        name,
        *(f"{peak / 2**20:,.0f}" for peak in peaks),
        *(f"{one / matmul_flops(step.jaxpr):.2f}" for one in flops),
        f"{found.compiles}, {seconds:.0f} s",
        found.plan.describe(),
    ]


def race_row(name: str, rounds: int = 7) -> list[str]:
    """A small version of an example and of its rewrite, timed in turns on this machine."""
    example, rewrite = modules_of(name)
    state, batch = jax.jit(example.make_args, static_argnums=1)(jax.random.key(0), RACE_SIZES[name])
    hand = jax.jit(rewrite.train_step)
    hand_bytes = compile_traced(hand.trace(state, batch)).peak_bytes
    ours = rematlab.jit(example.train_step, budget=int(ROOM * hand_bytes))
    steps = {"hand": hand, "ours": ours}
    contenders = [
        Contender(label, lambda step=step: jax.block_until_ready(step(state, batch)))
        for label, step in steps.items()
    ]
    times = race(contenders, rounds)
    ratio, low, high = interval(list(times["ours"] / times["hand"]))
    return [
        name,
        f"{RACE_SIZES[name]:,}",
        *(f"{np.median(times[label]):.2f}" for label in steps),
        f"{ratio:.2f} ({low:.2f} to {high:.2f})",
        ours.planned.plan.describe(),
    ]
