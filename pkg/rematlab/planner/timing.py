"""What the planner measures on the spot: the device's rates, blocks, and whole steps."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rematlab.measure.program import Program, peak_bytes
from rematlab.measure.residuals import Parts
from rematlab.measure.roofline import Rates, rates_of
from rematlab.remat.schedule import Side
from rematlab.remat.stack import run_stack
from rematlab.remat.trees import floats, with_floats
from rematlab.spec.plan import Plan
from rematlab.spec.target import CHIPS, resolve_target
from rematlab.train import ranks
from rematlab.workload import Stack, Tree

TIMED_LAYERS = 2
MIN_TURNS, MAX_TURNS = 5, 200
PCIE_BANDWIDTH = 25e9


def in_turns(runs: Sequence[Callable[[], object]], seconds: float) -> list[float]:
    """Each function's typical time. Taking turns, and ratios within a turn, cancel drift."""
    turns: list[list[float]] = []
    while len(turns) <= MIN_TURNS or (sum(map(sum, turns)) < seconds and len(turns) < MAX_TURNS):
        turns.append([])
        for run in runs:
            start = time.perf_counter()
            jax.block_until_ready(run())
            turns[-1].append(ranks.largest(time.perf_counter() - start))
    times = np.array(turns[1:])
    shares = np.median(times / times.sum(1, keepdims=True), 0)
    return (shares * statistics.median(times.sum(1))).tolist()


@functools.cache
def local_rates() -> Rates:
    """The data sheet's for a chip that is a target too; otherwise measured."""
    device = jax.local_devices()[0]
    for name, chip in CHIPS.items():
        if chip.kind == device.device_kind:
            return rates_of(resolve_target(name))  # type: ignore[arg-type]
    side, stream = 1024 if device.platform == "cpu" else 4096, jnp.ones(2**22)
    matrices = [jnp.ones((side, side), dtype) for dtype in (jnp.bfloat16, jnp.float32)]
    runs = [functools.partial(jax.jit(jnp.matmul), x, x) for x in matrices]
    *matmul_s, stream_s = in_turns([*runs, functools.partial(jax.jit(jnp.negative), stream)], 0.3)
    flops = {width: 2 * side**3 / seconds for width, seconds in zip((2, 4), matmul_s, strict=True)}
    return Rates(flops, 2 * stream.nbytes / stream_s, PCIE_BANDWIDTH)


def _filled(shapes: Tree) -> Tree:
    def fill(x: Any) -> jax.Array:
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return jnp.asarray(np.ones(x.shape, x.dtype))
        return jnp.asarray(np.resize(noise, x.shape).astype(x.dtype))

    noise = np.random.default_rng(0).normal(0, 0.05, 10_007).astype(np.float32)
    return jax.tree.map(fill, shapes)


def lowered_blocks(parts: Parts, plan: Plan) -> Any:
    """Both passes of a few layers of each stack, on one device."""

    def gradients(stack: Stack, params: Tree, x: Tree, shared: Tree, ctx: Any) -> Tree:
        def run(trained: Tree) -> Tree:
            own, start = with_floats((params, x), trained)
            return floats(
                run_stack(Stack(stack.block, TIMED_LAYERS), plan, own, start, Side(shared, ctx))
            )

        y, pullback = jax.vjp(run, floats((params, x)))
        return pullback(y)

    def stacked(x: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((TIMED_LAYERS, *x.shape), x.dtype)

    def every(inputs: list[Any]) -> list[Tree]:
        return [
            gradients(stack, *one) for (stack, _), one in zip(parts.stacks, inputs, strict=True)
        ]

    shapes = [(jax.tree.map(stacked, layer), *rest) for _, (layer, *rest) in parts.stacks]
    return jax.jit(every).lower(shapes)


def block_run(compiled: Any, capacity_bytes: int) -> Callable[[], object] | None:
    """Those, compiled, with inputs; None if even they are too large."""
    # The others' inputs are on the device at the same time.
    if 2 * peak_bytes(compiled.memory_analysis()) > capacity_bytes:
        return None
    return functools.partial(compiled, *_filled(compiled.args_info[0]))


def race(steps: Sequence[tuple[Program, Any]], seconds: float = 6) -> list[float]:
    """The step times of compiled programs for one cell. They share one state, to fit."""
    state, batch = steps[0][0].inputs()

    def run(executable: Any) -> Tree:
        nonlocal state
        state, _ = executable(jax.device_put(state, executable.input_shardings[0][0]), batch)
        return state

    return in_turns([functools.partial(run, executable) for _, executable in steps], seconds)
