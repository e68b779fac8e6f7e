"""Small operations on pytrees."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from rematlab.ir.sizes import array_bytes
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
    return sum(map(array_bytes, jax.tree.leaves(tree)))


def as_double(array: ArrayLike) -> np.ndarray:
    """On the host, in 64 bits."""
    return np.asarray(array, np.complex128 if np.iscomplexobj(array) else np.float64)


def relative_error(actual: Tree, expected: Tree) -> float:
    """One norm over the whole tree, since some leaves (the key's bias) are nothing but noise."""
    difference = size = 0.0
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        difference += np.square(np.abs(as_double(a) - as_double(b))).sum()
        size += np.square(np.abs(as_double(b))).sum()
    return math.sqrt(difference / size) if size else math.nan


def zero_gradient(tree: Tree) -> Tree:
    """Zeros in the shape of the gradient of `tree`."""
    return jax.tree.map(jnp.zeros_like, floats(tree))


def sum_dtype(dtype: DTypeLike) -> DTypeLike:
    """The dtype for a long sum of such values. In 16 bits it would soon stop growing."""
    return jnp.promote_types(dtype, jnp.float32)


def zero_sum(tree: Tree) -> Tree:
    """Zeros to add many gradients of `tree` to."""
    return jax.tree.map(lambda x: jnp.zeros_like(x, sum_dtype(x.dtype)), floats(tree))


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


def layer_shapes(stacked: Tree) -> Tree:
    """The shapes of one entry of every leaf's leading axis."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), stacked)


def unstack(stacked: Tree, count: int) -> list[Tree]:
    """All entries of the leading axis. Its gradient is one concatenation, not `count` paddings."""
    leaves, structure = jax.tree.flatten(stacked)
    columns = [jnp.unstack(leaf) for leaf in leaves]
    return [jax.tree.unflatten(structure, [each[i] for each in columns]) for i in range(count)]
