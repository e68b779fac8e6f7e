"""What one device holds of a block's tensors, where several devices work on each example."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import jax
from jax.extend.core import Jaxpr
from jax.sharding import NamedSharding

from rematlab.analysis.estimate.graph import Graph, Tensor, graph_of
from rematlab.axes import on_mesh
from rematlab.ir.dimensions import parts
from rematlab.spec.layout import BATCH, CONTEXT, Layout
from rematlab.train.mesh import ABSTRACT_DEVICE, make_mesh
from rematlab.workload import Tree

Specs = Sequence[jax.P | None]
"""For each argument of a jaxpr, how it is split; None where that follows from its use."""


class Group:
    """The devices that exchange activations within a layer. Blocks are traced for one such group.

    Attributes:
        batch_shards: Into how many parts it splits its examples.
    """

    def __init__(self, layout: Layout) -> None:
        own = layout.replace(devices=layout.group, devices_per_host=None)
        self.size, self.batch_shards = layout.group, layout.expert_parallel
        self._mesh = make_mesh([ABSTRACT_DEVICE] * layout.group, own)
        self._splits_stream = layout.group > layout.tensor_parallel

    def tracing(self) -> AbstractContextManager[None]:
        """Within this, a model's constraints split its tensors among the group."""
        return on_mesh(self._mesh.abstract_mesh) if self.size > 1 else nullcontext()

    def stream_specs(self, x: Tree) -> Specs:
        """How each leaf of a block's input is sharded."""
        spec = jax.P(BATCH, CONTEXT) if self._splits_stream else jax.P()
        return [jax.P(*spec[: leaf.ndim]) for leaf in jax.tree.leaves(x)]

    def shares(self, tree: Tree, specs: Specs) -> list[jax.ShapeDtypeStruct]:
        """One device's part of each leaf."""

        def share(x: jax.ShapeDtypeStruct, spec: jax.P | None) -> jax.ShapeDtypeStruct:
            shape = NamedSharding(self._mesh, spec or jax.P()).shard_shape(x.shape)
            return jax.ShapeDtypeStruct(shape, x.dtype)

        return list(map(share, jax.tree.leaves(tree), specs))

    def graph(self, jaxpr: Jaxpr, specs: Specs) -> Graph:
        """A jaxpr as each device runs it. `specs` may end early."""
        if self.size == 1:
            return graph_of(jaxpr, at_least=True)
        every = [*specs, *[None] * (len(jaxpr.invars) - len(specs))]
        shardings = [None if spec is None else NamedSharding(self._mesh, spec) for spec in every]
        return graph_of(jaxpr, shardings, at_least=True)


def local_shape(tensor: Tensor) -> tuple[int, ...]:
    """A tensor's shape on one device."""
    return tuple(math.ceil(one.size / parts(one.split)) for one in tensor.shape)


def spec_of(tensor: Tensor) -> jax.P | None:
    """A tensor's PartitionSpec; None if that would use an axis of the mesh twice."""
    axes = [tuple(sorted(axis.name for axis in one.split)) for one in tensor.shape]
    is_valid = sum(map(len, axes)) == len(tensor.split)
    return jax.P(*(names or None for names in axes)) if is_valid else None
