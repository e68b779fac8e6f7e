"""What the planner measures on the spot: the device's rates, blocks, and whole steps."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rematlab.analysis.compiler import Compiled
from rematlab.analysis.program import Program
from rematlab.analysis.residuals import Parts
from rematlab.analysis.roofline import Rates, rates_of
from rematlab.measure.turns import Prepare, Run, SharedState, in_turns
from rematlab.remat.schedule import Side
from rematlab.remat.stack import run_stack
from rematlab.remat.trees import floats, with_floats
from rematlab.spec.plan import Plan
from rematlab.spec.target import CHIPS, resolve_target
from rematlab.workload import Stack, Tree

TIMED_LAYERS = 2
MIN_TURNS = 5
RACE_S = 6
PCIE_BANDWIDTH = 25e9


@contextlib.contextmanager
def own_work() -> Iterator[None]:
    """Our own copies and made-up values are not what the user's guards are there to catch."""
    with jax.transfer_guard("allow"), jax.debug_nans(False), jax.debug_infs(False):
        yield


@own_work()
def typical_seconds(
    runs: Sequence[Run], seconds: float, before_each: Prepare | None = None
) -> list[float]:
    """Each function's time, from about so many seconds of turns. Shares of a turn cancel drift."""
    in_turns(runs, 1, before_each=before_each)
    times = in_turns(runs, MIN_TURNS, seconds, before_each=before_each)
    shares = np.median(times / times.sum(1, keepdims=True), 0)
    return (shares * np.median(times.sum(1))).tolist()


@functools.cache
@own_work()
def local_rates(dtype: str = "bfloat16") -> Rates:
    """The data sheet's for a chip that is a target too; otherwise measured.

    Its 16-bit matmuls are of float16 if `dtype` is.
    """
    device = jax.local_devices()[0]
    for name, chip in CHIPS.items():
        if chip.kind == device.device_kind:
            return rates_of(resolve_target(name), dtype)  # type: ignore[arg-type]
    # The array that is streamed must be far larger than an accelerator's cache.
    side, length = (1024, 2**22) if device.platform == "cpu" else (4096, 2**26)
    stream = jnp.ones(length)
    narrow = "float16" if dtype == "float16" else "bfloat16"
    matrices = [jnp.ones((side, side), one) for one in (narrow, "float32")]
    runs = [functools.partial(jax.jit(jnp.matmul), x, x) for x in matrices]
    *matmul_s, stream_s = typical_seconds(
        [*runs, functools.partial(jax.jit(jnp.negative), stream)], 0.3
    )
    flops = {width: 2 * side**3 / seconds for width, seconds in zip((2, 4), matmul_s, strict=True)}
    memory_bandwidth = 2 * stream.nbytes / stream_s
    # Virtual devices exchange through memory. Of an unknown card, only its bus is certain.
    link_bandwidth = memory_bandwidth if device.platform == "cpu" else PCIE_BANDWIDTH
    return Rates(flops, memory_bandwidth, PCIE_BANDWIDTH, link_bandwidth=link_bandwidth)


def _filled(shapes: Tree) -> Tree:
    def fill(x: Any) -> jax.Array:
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return jnp.asarray(np.ones(x.shape, x.dtype))
        return jnp.asarray(np.resize(noise, x.shape).astype(x.dtype))

    noise = np.random.default_rng(0).normal(0, 0.05, 10_007).astype(np.float32)
    return jax.tree.map(fill, shapes)


def traced_blocks(parts: Parts, plan: Plan) -> jax.stages.Traced:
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
    return jax.jit(every).trace(shapes)


@own_work()
def block_run(blocks: Compiled, capacity_bytes: int) -> Run | None:
    """A run of what `traced_blocks` gave, compiled, on made-up inputs; None if it is too large."""
    # The other blocks' inputs are on the device at the same time.
    if not blocks.fits(capacity_bytes / 2):
        return None
    return functools.partial(blocks.runnable(), *_filled(blocks.runnable().args_info[0]))


@own_work()
def race(
    program: Program, steps: Sequence[jax.stages.Compiled], seconds: float = RACE_S
) -> list[float]:
    """The times of steps that were compiled for a program's cell, under various plans."""
    shared = SharedState(steps, *program.inputs())
    return typical_seconds(shared.runs, seconds, shared.prepare)
