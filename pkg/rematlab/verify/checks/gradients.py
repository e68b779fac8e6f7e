"""Holds the gradients and updates under a plan against plain JAX and Optax."""

import jax
import numpy as np

from rematlab.measure.gradients import TOLERANCE, check_gradients, fault_in
from rematlab.measure.references.jax_grad import STEPS, JaxGradCheck
from rematlab.models.build import workload_of
from rematlab.verify.checks.caching import share_compiled
from rematlab.verify.items import Record, Skip, Workspace, judged
from rematlab.verify.sizes import cell_of, llama


def against_grad(workspace: Workspace, policy: str) -> Record:
    """In float32, against `jax.grad` of a Python loop over the layers, and AdamW on that tree."""
    device = workspace.needed_device()
    share_compiled(workspace)
    width = 16 if device.is_cpu else 256
    cell = cell_of(llama(width, 3, width // 2), policy, batch_size=2, seq_len=width)
    # Accelerators round float32 matmuls to fewer bits by default, which would hide real errors.
    with jax.default_matmul_precision("highest"):
        check = JaxGradCheck(cell, workload_of(cell))
        errors = check.errors(check.compile())
    error, tolerance = float(np.max(np.array(errors, float))), TOLERANCE["float32"]
    detail = (
        f"over {STEPS} steps, off jax.grad by {errors.gradient:.1e} and off Optax by "
        f"{errors.update or 0:.1e}; {tolerance:g} is allowed"
    )
    fault = fault_in(errors, check.by_leaf, "float32")
    return judged(not fault, fault or detail, error=error, tolerance=tolerance)


def against_stock_layers(workspace: Workspace) -> Record:
    """The grid's own check, in 16 bits, where a step has the fused attention kernel."""
    device = workspace.needed_device()
    if device.is_cpu:
        raise Skip("a CPU has no 16-bit kernels of its own")
    share_compiled(workspace)
    settings = {"batch_size": 2, "seq_len": 256, "dtype": device.dtype}
    cell = cell_of(llama(256, 3, 128), "minimal_with_context", **settings)
    row = check_gradients(cell, device.capacity_bytes, device.capacity_bytes)
    if "grad_error" not in row:
        return judged(False, row["warnings"])
    error, tolerance = row["grad_error"], TOLERANCE[device.dtype]
    detail = f"in {device.dtype}, off stock layers by {error:.1e}; {tolerance:g} is allowed"
    return judged("status" not in row, row.get("reason", detail), error=error, tolerance=tolerance)
