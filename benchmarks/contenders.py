"""The JAX steps to time, and the machine's limit."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from rematlab.cells.workload_step import WorkloadStep
from rematlab.spec.cell import Cell
from rematlab.spec.config import Source, load_config

LARGE = 2048


class Contender(NamedTuple):
    """`run` takes one step and waits for it."""

    name: str
    run: Callable[[], object]
    temp_bytes: int | None = None
    peak_bytes: int | None = None


def cell_of(**values: object) -> Cell:
    """The cell that these keys of a config describe."""
    return load_config([Source("benchmark", values)]).cells[0]


def ours(cell: Cell) -> Contender:
    """The step that the grid would measure for this cell."""
    step = WorkloadStep(cell)
    compiled, (state, batch) = step.compiled, step.inputs()

    def run() -> None:
        nonlocal state
        state, _ = jax.block_until_ready(compiled.runnable()(state, batch))

    name = f"{cell.kernels} {cell.plan.name}"
    return Contender(name, run, compiled.temp_bytes, compiled.peak_bytes)


def useful_flops(cell: Cell) -> float:
    """Forward and backward matmuls with nothing done twice, and half of causal attention."""
    model, tokens = cell.model, cell.batch_size * cell.seq_len
    weights = 4 * model.width**2 + 2 * model.width * model.mlp
    return 3 * model.layers * tokens * (2 * weights + 2 * cell.seq_len * model.width)


def large_matmul(dtype: str) -> Contender:
    """One product of two LARGE × LARGE matrices."""
    x = jax.random.normal(jax.random.key(0), (LARGE, LARGE), dtype)
    product = jax.jit(jnp.matmul)
    return Contender("limit", lambda: product(x, x).block_until_ready())
