"""Splits weights and optimizer state among devices, and gathers weights where they are used.

Sharding the state alone leaves the compiler free to move activations instead. So each layer's
weights are constrained to be whole while it runs, and its gradient to be split again at once.
"""

from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import Mesh, NamedSharding

from rematlab.remat.store import Store
from rematlab.remat.trees import floats
from rematlab.spec.errors import Unsupported
from rematlab.train.mesh import DATA, TENSOR, TENSOR_AXES
from rematlab.workload import Block, Tree, Workload


def _spec(shape: tuple[int, ...], names: Any, mesh: Mesh, stacked: bool) -> jax.P:
    """Tensor parallelism goes by name. FSDP takes `embed`, or the largest axis that divides."""
    names = [*(names or ()), *[None] * len(shape)]
    axes: list[Any] = [None] * len(shape)
    split = next((i for i in range(len(shape)) if names[i] in TENSOR_AXES), None)
    if split is not None and mesh.shape[TENSOR] > 1:
        if shape[split] % mesh.shape[TENSOR] == 0:
            axes[split] = TENSOR
        elif names[split] != "vocab":
            raise Unsupported(
                f"tensor_parallel: {mesh.shape[TENSOR]} does not divide the model's "
                f"{names[split]} axis of {shape[split]}. Use a divisor of it"
            )
    free = [
        i for i in range(stacked, len(shape)) if not axes[i] and shape[i] % mesh.shape[DATA] == 0
    ]
    if free:
        axes[max(free, key=lambda i: (names[i] == "embed", shape[i]))] = DATA
    return jax.P(*axes)


def param_specs(workload: Workload, params: Tree, mesh: Mesh) -> Tree:
    """A PartitionSpec for each parameter."""
    if workload.param_axes is None and mesh.shape[TENSOR] > 1:
        raise Unsupported(
            "sharding: fsdp_tp needs the workload's param_axes. Add them, or use fsdp"
        )
    axes = dict(jax.tree.leaves_with_path(workload.param_axes))
    return jax.tree.map_with_path(
        lambda path, x: _spec(x.shape, axes.get(path), mesh, path[0].key == "stacks"), params
    )


def optimizer_specs(opt_state: Tree, params: Tree, specs: Tree, mesh: Mesh) -> Tree:
    """State that has a parameter's path and shape is split as that parameter is."""
    known = {}
    for (path, x), spec in zip(
        jax.tree.leaves_with_path(params), jax.tree.leaves(specs), strict=True
    ):
        stacked = path[0].key == "stacks"
        known[path[1 + stacked :], x.shape] = spec
        known[path[1 + stacked :], x.shape[stacked:]] = jax.P(*spec[stacked:])

    def choose(path: Any, x: Any) -> jax.P:
        keys = ((path[start:], x.shape) for start in range(len(path) + 1))
        fallback = _spec(x.shape, None, mesh, bool(path) and getattr(path[0], "key", 0) == "stacks")
        return next((known[key] for key in keys if key in known), fallback)

    return jax.tree.map_with_path(choose, opt_state)


@dataclass(frozen=True, eq=False)
class Shards:
    """How one layer's parameters, or `outer`, are stored.

    Attributes:
        shapes: For each leaf, its shape, dtype and sharding.
        matrix_dtype: What matrices are cast to before they are gathered, if anything.
    """

    shapes: Tree
    matrix_dtype: Any

    def gather(self, params: Tree) -> Tree:
        """The parameters, split only for tensor parallelism."""

        def one(x: jax.Array, like: Any) -> jax.Array:
            if self.matrix_dtype and x.ndim > 1 and jnp.issubdtype(x.dtype, jnp.floating):
                x = x.astype(min(x.dtype, jnp.dtype(self.matrix_dtype), key=lambda t: t.itemsize))
            return _constrain(x, like.sharding, _whole(like.sharding))

        return jax.tree.map(one, params, self.shapes)

    def scatter(self, gradient: Tree) -> Tree:
        """The gradient of gathered parameters, as that of the stored ones."""

        def one(x: jax.Array, like: Any) -> jax.Array:
            return _constrain(x, _whole(like.sharding), like.sharding).astype(like.dtype)

        return jax.tree.map(one, gradient, floats(self.shapes))

    def around(self, block: Block) -> Block:
        """The block, on stored parameters."""
        return lambda params, x, shared, ctx: block(self.gather(params), x, shared, ctx)


def _whole(sharding: NamedSharding) -> NamedSharding:
    return NamedSharding(sharding.mesh, jax.P(*(None if a == DATA else a for a in sharding.spec)))


def _constrain(x: jax.Array, first: NamedSharding, then: NamedSharding) -> jax.Array:
    return jax.lax.with_sharding_constraint(jax.lax.with_sharding_constraint(x, first), then)


def shards_of(workload: Workload, params: Tree, specs: Tree, mesh: Mesh) -> list[Shards]:
    """Those of `outer`, then of one layer of each stack."""

    def part(tree: Tree, specs: Tree, skip: int) -> Shards:
        def one(x: Any, spec: jax.P) -> jax.ShapeDtypeStruct:
            sharding = NamedSharding(mesh, jax.P(*spec[skip:]))
            return jax.ShapeDtypeStruct(x.shape[skip:], x.dtype, sharding=sharding)

        return Shards(jax.tree.map(one, tree, specs), workload.matrix_dtype)

    stacks = (part(*pair, 1) for pair in zip(params["stacks"], specs["stacks"], strict=True))
    return [part(params["outer"], specs["outer"], 0), *stacks]


class Gathering(struct.PyTreeNode):
    """A store of shards that hands out whole layers."""

    inner: Store
    shards: Shards = struct.field(pytree_node=False)

    def read(self, index: Any) -> Tree:
        return self.shards.gather(self.inner.read(index))

    def top(self, index: Any) -> Tree:
        return self.shards.gather(self.inner.top(index))

    def write(self, index: Any, gradient: Tree) -> Self:
        return self.replace(inner=self.inner.write(index, self.shards.scatter(gradient)))
