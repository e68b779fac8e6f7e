"""Devices, and how a batch is spread over them."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from rematlab.spec.errors import InputError, Unsupported
from rematlab.spec.units import count_of
from rematlab.workload import Tree

DATA = "data"
LOGICAL_RULES = (("batch", DATA),)
Devices = int | Sequence[Any] | None


def make_mesh(devices: Devices) -> Mesh:
    """A one-axis mesh of these devices, of the first so many, or of all."""
    if devices is None or isinstance(devices, int):
        found = jax.devices()
        if devices is not None and not 1 <= devices <= len(found):
            raise Unsupported(
                f"needs {count_of(devices, 'device')}, and JAX has {len(found)} "
                f"({found[0].device_kind}). Ask for 1 to {len(found)}"
            )
        devices = found[:devices]
    return Mesh(np.array(devices), (DATA,))


def batch_size(batch: Tree, devices: int) -> int:
    """The number of examples, which must be the same in every leaf and divide evenly."""
    sizes = {np.shape(leaf)[:1] for leaf in jax.tree.leaves(batch)}
    if len(sizes) != 1 or () in sizes:
        raise InputError(
            f"batch: leading axes {sorted(sizes)} give no single size. "
            "Put the examples on axis 0 of every leaf"
        )
    (size,) = sizes.pop()
    if size % devices:
        raise Unsupported(
            f"batch_size: {size} does not divide among {devices} devices. "
            f"Use a multiple of {devices}, such as {size + -size % devices}"
        )
    return size


def shard_batch(batch: Tree, devices: Devices = None) -> Tree:
    """Put an equal share of the examples (axis 0 of every leaf) on each device."""
    mesh = make_mesh(devices)
    batch_size(batch, mesh.size)
    return jax.device_put(batch, NamedSharding(mesh, jax.P(DATA)))
