"""Chooses the tree that a user's optimizer sees, so that its masks find the names they look for."""

import functools
from collections.abc import Callable, Iterable

import jax
import optax
from jax.tree_util import SequenceKey

from rematlab.remat.trees import layer_shapes
from rematlab.spec.errors import Unsupported
from rematlab.train.optimizer_view import View, widened
from rematlab.workload import Tree, Workload

OwnTree = Callable[[Tree, list[Tree]], Tree]
"""See `Original.tree`."""


@jax.tree_util.register_pytree_with_keys_class
class _ListToJax(dict):
    """A list to JAX, and a dict to code that walks dicts only."""

    def tree_flatten_with_keys(self) -> tuple[list[tuple[SequenceKey, Tree]], None]:
        return [(SequenceKey(index), item) for index, item in enumerate(self.values())], None

    @classmethod
    def tree_unflatten(cls, _: None, items: Iterable[Tree]) -> "_ListToJax":
        return cls((str(index), item) for index, item in enumerate(items))


def _lists_as(kind: type[dict], tree: Tree) -> Tree:
    if type(tree) in (list, tuple):
        return kind((str(index), _lists_as(kind, item)) for index, item in enumerate(tree))
    if type(tree) is dict:
        return {key: _lists_as(kind, item) for key, item in tree.items()}
    return tree


def _takes(optimizer: optax.GradientTransformation, tree: Tree) -> bool:
    try:
        jax.eval_shape(lambda tree: optimizer.init(widened(tree)), tree)
    except Exception:  # A mask raises anything on a tree that it was not written for.
        return False
    return True


def _misses_names_in_lists(optimizer: optax.GradientTransformation, own: Tree) -> bool:
    """Whether it walks dicts only, and would update otherwise if each list were a dict."""
    as_dicts = functools.partial(_lists_as, dict)
    if _takes(optimizer, _lists_as(_ListToJax, own)) or not _takes(optimizer, as_dicts(own)):
        return False
    names = jax.tree.map_with_path(lambda path, _: jax.tree_util.keystr(path), own)
    views = View(optimizer, own), View(optimizer, own, as_dicts)
    steps = max(view.memory_steps() for view in views)
    return views[0].formulas(names, steps) != views[1].formulas(names, steps)


def own_tree_for(
    optimizer: optax.GradientTransformation, workload: Workload, shapes: Tree
) -> OwnTree | None:
    """How to arrange trained parameters of these shapes; None for the workload's own trees."""
    original = workload.original
    if original is None or (arrange := original.tree) is None or len(workload.stacks) != 1:
        return None
    (stack,), depth = shapes["stacks"], workload.stacks[0].layers
    own = arrange(
        shapes["outer"], [stack] if original.is_stacked else [layer_shapes(stack)] * depth
    )
    if not _takes(optimizer, own):
        # It may be written for the flat names of `outer` and of one layer.
        takes_flat = all(_takes(optimizer, part) for part in (shapes["outer"], layer_shapes(stack)))
        return None if takes_flat else arrange
    if _misses_names_in_lists(optimizer, own):
        raise Unsupported(
            "optimizer: its mask or labels take a list in this model for one leaf, as Flax's "
            "traverse_util does, and so miss the names inside. Make them with "
            "jax.tree.map_with_path"
        )
    return arrange
