"""What the planner measures on the spot: the time of a few blocks."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rematlab.analysis.compiler import Compiled
from rematlab.cells.residuals import Parts
from rematlab.remat.schedule import SideInputs
from rematlab.remat.stack import run_stack
from rematlab.remat.trees import floats, with_floats
from rematlab.spec.plan import Plan
from rematlab.turns import Run, own_work
from rematlab.workload import Stack, Tree

TIMED_LAYERS = 2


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
                run_stack(
                    Stack(stack.block, TIMED_LAYERS), plan, own, start, SideInputs(shared, ctx)
                )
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
