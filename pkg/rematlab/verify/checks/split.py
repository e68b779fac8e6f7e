"""Runs a step with dropout in pieces of its batch, beside the same step under `jax.jit`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import rematlab
from rematlab.analysis.compiler import compile_traced
from rematlab.measure.gradients import TOLERANCE
from rematlab.remat.trees import relative_error
from rematlab.spec.config import one_cell
from rematlab.spec.plan import Plan, Split
from rematlab.spec.units import format_bytes
from rematlab.turns import Runnable
from rematlab.verify.checks.caching import share_compiled
from rematlab.verify.checks.peaks import peak_of
from rematlab.verify.items import Record, Workspace, judged

WIDTH, HIDDEN, PIECES = 16, 1024, 16
# Of the plain step's peak, the split one may take this share.
PEAK_SHARE = 0.5
Weights = tuple[jax.Array, jax.Array]


def _loss(weights: Weights, x: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The loss, and a checksum of each row's dropout mask."""
    hidden = jnp.sin(jnp.matmul(x, weights[0], precision="highest"))
    mask = jax.random.bernoulli(key, 0.9, hidden.shape)
    y = jnp.matmul(jnp.where(mask, hidden, 0), weights[1], precision="highest")
    return jnp.mean((y - x) ** 2), jnp.sum(mask * jnp.arange(1, HIDDEN + 1) ** 2, axis=1)


def _arguments(rows: int) -> tuple[Weights, jax.Array, jax.Array]:
    rng = np.random.default_rng(0)
    up, down, x = (
        jnp.asarray(rng.standard_normal(shape, np.float32))
        for shape in ((WIDTH, HIDDEN), (HIDDEN, WIDTH), (rows, WIDTH))
    )
    return (up / WIDTH**0.5, down / HIDDEN**0.5), x, jax.random.key(0, impl="threefry2x32")


def in_pieces(workspace: Workspace) -> Record:
    """Its loss, gradient and masks must be those of `jax.jit`, and its peak far lower."""
    share_compiled(workspace)
    # They are primes, so that the pieces do not divide them.
    rows = 4093 if workspace.needed_device().is_cpu else 131_071
    inputs = functools.partial(_arguments, rows)
    step = jax.value_and_grad(_loss, has_aux=True)
    split = Split(operation="dot_general", shape=(rows, HIDDEN), axis=0, pieces=PIECES)
    ours = rematlab.jit(step, plan=Plan(splits=(split,)))
    # An accelerator's peak cannot be reset, so the plain step is compiled only after this.
    peak = peak_of(one_cell("verify", "dummy", "full", {}), Runnable(ours, inputs))
    plain = compile_traced(jax.jit(step).trace(*inputs()))
    (loss, masks), gradient = ours(*inputs())
    (plain_loss, plain_masks), plain_gradient = plain.runnable()(*inputs())
    error = float(
        np.max([relative_error(loss, plain_loss), relative_error(gradient, plain_gradient)])
    )
    same_masks, tolerance = np.array_equal(masks, plain_masks), TOLERANCE["float32"]
    assert ours.planned
    # An earlier peak, such as the autotuner's, says nothing of the step.
    taken_bytes = max(ours.planned.peak_bytes, peak.measured_peak_bytes or 0)
    detail = (
        f"a step of {format_bytes(plain.peak_bytes)}, in {PIECES} pieces, compiled to "
        f"{format_bytes(ours.planned.peak_bytes)} and took {peak.describe()}; off jax.jit by "
        f"{error:.1e}, with {'the same' if same_masks else 'other'} dropout masks"
    )
    holds = same_masks and error <= tolerance and taken_bytes <= PEAK_SHARE * plain.peak_bytes
    return judged(holds, detail, error=error, tolerance=tolerance)
