"""Runs a step of plain JAX under `rematlab.jit`, with less memory than it takes as it is."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import rematlab
from rematlab.analysis.compiler import compile_traced
from rematlab.measure.gradients import TOLERANCE
from rematlab.remat.trees import relative_error
from rematlab.spec.config import one_cell
from rematlab.spec.units import format_bytes
from rematlab.turns import Runnable
from rematlab.verify.checks.caching import share_compiled
from rematlab.verify.checks.peaks import peak_of
from rematlab.verify.items import Record, Workspace, judged
from rematlab.verify.tables import MEMORY_TOLERANCE

LAYERS = 24
BUDGET_SHARE = 0.6
Loss = Callable[[jax.Array, jax.Array], jax.Array]


def _loss(weights: jax.Array, x: jax.Array) -> jax.Array:
    def layer(x: jax.Array, weight: jax.Array) -> tuple[jax.Array, None]:
        return x + jnp.sin(jnp.matmul(x, weight, precision="highest")) / 4, None

    return jnp.mean(jax.lax.scan(layer, x, weights)[0] ** 2)


def _step(loss: Loss, weights: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    gradient = jax.grad(loss)(weights, x)
    return weights - 0.1 * gradient, gradient


def _arguments(rows: int, width: int) -> tuple[jax.Array, jax.Array]:
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((LAYERS, width, width), np.float32) / width**0.5
    return jnp.asarray(weights), jnp.asarray(rng.standard_normal((rows, width), np.float32))


def under_a_budget(workspace: Workspace) -> Record:
    """It must fit, by the compiler and as measured, and give the gradient of `jax.jit`."""
    device = workspace.needed_device()
    share_compiled(workspace)
    inputs = functools.partial(_arguments, *((8192, 32) if device.is_cpu else (32768, 256)))
    plain = compile_traced(jax.jit(functools.partial(_step, _loss)).trace(*inputs()))
    budget = int(BUDGET_SHARE * plain.peak_bytes)
    step = rematlab.jit(
        lambda *args: _step(rematlab.checkpoint(_loss), *args), budget=budget, split=False
    )
    # On arrays the search races its best plans, which a CPU's small version has no time for.
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs()]
    planned = step.plan(*(shapes if device.is_cpu else inputs()))
    # An accelerator's peak cannot be reset, so the plain step runs only after this.
    peak = peak_of(one_cell("verify", "dummy", "full", {}), Runnable(step, inputs))
    error = relative_error(step(*inputs())[1], plain.runnable()(*inputs())[1])
    tolerance = TOLERANCE["float32"]
    # After a race, the step's own peak is hidden by that of the race, which must fit as well.
    taken_bytes = peak.at_most_bytes or planned.peak_bytes
    fits = planned.peak_bytes <= budget and taken_bytes <= (1 + MEMORY_TOLERANCE) * budget
    detail = (
        f"a step of {format_bytes(plain.peak_bytes)}, given {format_bytes(budget)}, compiled to "
        f"{format_bytes(planned.peak_bytes)} and took {peak.describe()}; off jax.jit by {error:.1e}"
    )
    return judged(fits and error <= tolerance, detail, error=error, tolerance=tolerance)
