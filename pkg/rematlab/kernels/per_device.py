"""Runs a kernel on each device's own examples and heads.

The compiler cannot split a Pallas kernel among devices. It can split cuDNN's, but only through a
callback into Python, and a program that holds one can be neither pickled nor found in JAX's cache.
And it would sort the tokens of all devices together for a mixture of experts.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh

from rematlab.axes import mesh_axes, undivided_axes

Result = TypeVar("Result")


class Shares(NamedTuple):
    """How a kernel is spread over a mesh.

    Attributes:
        batch: The axes of the mesh that split the examples.
        heads: Those that split the heads, or a feed-forward's units.
    """

    mesh: AbstractMesh
    batch: tuple[str, ...]
    heads: tuple[str, ...]

    @classmethod
    def of(cls, q: jax.Array) -> Self:
        """For these queries."""
        return cls.along(len(q), "heads", q.shape[2])

    @classmethod
    def along(cls, examples: int, name: str, size: int) -> Self:
        """For so many examples, and one more logical axis of this size."""
        mesh = jax.sharding.get_abstract_mesh()
        return cls(mesh, mesh_axes("batch", examples), mesh_axes(name, size))

    def spec(self, heads_axis: int = 2) -> jax.P:
        """Of an array that has the examples on axis 0 and the heads on this axis."""
        return jax.P(self.batch or None, *[None] * (heads_axis - 1), self.heads or None)

    def with_enough_heads(self, x: jax.Array) -> jax.Array:
        """Keys or values, with heads repeated until they divide among the devices."""
        parts = math.prod(self.mesh.shape[axis] for axis in self.heads)
        copies = parts // math.gcd(parts, x.shape[2])
        return x if copies == 1 else jnp.repeat(x, copies, axis=2)

    def mapped(
        self,
        kernel: Callable[..., Result],
        inputs: jax.P | tuple[jax.P, ...],
        outputs: jax.P | tuple[jax.P, ...],
    ) -> Callable[..., Result]:
        """The kernel, on each device's share of arrays that are split in these ways."""
        axes = undivided_axes(self.mesh)
        if not axes or self.mesh.size == 1:
            return kernel
        return jax.shard_map(
            kernel,
            mesh=self.mesh,
            in_specs=inputs,
            out_specs=outputs,
            axis_names=axes,
            check_vma=False,
        )
