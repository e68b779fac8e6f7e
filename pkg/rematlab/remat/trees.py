"""Small operations on pytrees."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from rematlab.workload import Frozen, Tree


def _is_frozen(node: Tree) -> bool:
    return isinstance(node, Frozen)


def floats(tree: Tree) -> Tree:
    """The leaves that can have a gradient, with None for the rest."""

    def keep(x: Any) -> Any:
        return None if _is_frozen(x) or not jnp.issubdtype(x.dtype, jnp.inexact) else x

    return jax.tree.map(keep, tree, is_leaf=_is_frozen)


def with_floats(tree: Tree, new: Tree) -> Tree:
    """`tree`, with the leaves that `floats` selects taken from `new`."""
    return jax.tree.map(
        lambda old, leaf: old if leaf is None else leaf, tree, new, is_leaf=_is_frozen
    )


def tree_bytes(tree: Tree) -> int:
    """The size of all leaves, which may be shapes alone."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def zero_gradient(tree: Tree) -> Tree:
    """Zeros in the shape of the gradient of `tree`."""
    return jax.tree.map(jnp.zeros_like, floats(tree))


def add(a: Tree, b: Tree) -> Tree:
    """Leaf by leaf."""
    return jax.tree.map(jnp.add, a, b)


def take(stacked: Tree, index: Any) -> Tree:
    """One entry of every leaf's leading axis."""
    return jax.tree.map(
        lambda x: lax.dynamic_index_in_dim(x, index, 0, False, allow_negative_indices=False),
        stacked,
    )


def put(stacked: Tree, index: Any, entry: Tree) -> Tree:
    """`stacked`, with one entry of every leaf's leading axis replaced."""
    return jax.tree.map(
        lambda x, new: lax.dynamic_update_index_in_dim(
            x, new, index, 0, allow_negative_indices=False
        ),
        stacked,
        entry,
    )


def unstack(stacked: Tree, count: int) -> list[Tree]:
    """All entries of the leading axis. Its gradient is one concatenation, not `count` paddings."""
    leaves, structure = jax.tree.flatten(stacked)
    columns = [jnp.unstack(leaf) for leaf in leaves]
    return [jax.tree.unflatten(structure, [each[i] for each in columns]) for i in range(count)]
