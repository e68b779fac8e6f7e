"""An Optax optimizer that sees our parameters in the arrangement that it was written for."""

import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from rematlab.ir.digests import digests
from rematlab.ir.pruning import needed_inputs
from rematlab.spec.errors import Unsupported
from rematlab.workload import Tree


def optimizer_dtype(param_dtype: DTypeLike) -> DTypeLike:
    """The dtype in which an optimizer gets such a parameter. Its moments underflow in float16."""
    return jnp.float32 if param_dtype == jnp.float16 else param_dtype


def widened(tree: Tree) -> Tree:
    """Parameters or gradients in the dtypes in which an optimizer gets them."""
    return jax.tree.map(lambda x: x.astype(optimizer_dtype(x.dtype)), tree)


def updated(
    optimizer: optax.GradientTransformation,
    grads: Tree,
    state: Tree,
    params: Tree,
    loss: jax.Array | None,
) -> tuple[Tree, Tree]:
    """Optax's `update`, with the loss as `value` if the optimizer cannot do without."""
    try:
        return optimizer.update(grads, state, params)
    except (TypeError, ValueError):
        return optax.with_extra_args_support(optimizer).update(grads, state, params, value=loss)


def _numbered(tree: Tree) -> Tree:
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, range(len(leaves)))


def _shapes(tree: Tree) -> list[tuple[int, ...]]:
    return [leaf.shape for leaf in jax.tree.leaves(tree)]


class View:
    """Takes and gives trees like `shapes`, while the optimizer gets `arrange(tree)`.

    The moments in its state are kept in our arrangement too, so that sharding and checkpoints find
    them under their parameters' names.

    Raises:
        Unsupported: If the optimizer cannot update such a tree.
    """

    def __init__(
        self,
        optimizer: optax.GradientTransformation,
        shapes: Tree,
        arrange: Callable[[Tree], Tree] = lambda tree: tree,
    ) -> None:
        self._optimizer = optimizer
        self._ours: Tree = jax.tree.structure(shapes)
        self._theirs: Tree
        self._order, self._theirs = jax.tree.flatten(arrange(_numbered(shapes)))
        params = self._arranged(jax.eval_shape(widened, shapes))
        try:
            self._init_jaxpr, state = jax.make_jaxpr(optimizer.init, return_shape=True)(params)
            self._update_jaxpr, (updates, after) = jax.make_jaxpr(
                functools.partial(updated, optimizer), return_shape=True
            )(params, state, params, jax.ShapeDtypeStruct((), jnp.float32))
        except Exception as error:  # Optax raises anything, from AttributeError to ValueError.
            raise Unsupported(
                "optimizer: fails as `update(grads, state, params, value=loss)` on this model's "
                f"parameters, with {type(error).__name__}: {str(error)[:300]}"
            ) from error
        if _shapes((updates, after)) != _shapes((params, state)):
            raise Unsupported("optimizer: an update changes the shapes of its parameters or state")
        self._state = jax.tree.structure(state)
        # A compiled step must give back the dtypes that it takes.
        self._state_dtypes = [leaf.dtype for leaf in jax.tree.leaves(after)]
        stored = jax.tree.map(self._restored, _numbered(state), is_leaf=self._is_arranged)
        self._state_order, self._stored = jax.tree.flatten(stored)

    def _arranged(self, tree: Tree) -> Tree:
        leaves = jax.tree.leaves(tree)
        return jax.tree.unflatten(self._theirs, [leaves[place] for place in self._order])

    def _is_arranged(self, node: Tree) -> bool:
        if self._theirs == self._ours or not self._order:
            return False
        try:
            self._theirs.flatten_up_to(node)
        except (TypeError, ValueError):
            return False
        return True

    def _restored(self, node: Tree) -> Tree:
        """The inverse of `_arranged`. Anything else passes."""
        if not (self._is_arranged(node) or jax.tree.structure(node) == self._theirs):
            return node
        by_place = dict(zip(self._order, self._theirs.flatten_up_to(node), strict=True))
        return jax.tree.unflatten(self._ours, [by_place[place] for place in range(len(by_place))])

    def _stored_state(self, state: Tree) -> Tree:
        pairs = zip(jax.tree.leaves(state), self._state_dtypes, strict=True)
        leaves = [_as_dtype(leaf, dtype) for leaf, dtype in pairs]
        return jax.tree.unflatten(self._stored, [leaves[place] for place in self._state_order])

    def init(self, params: Tree) -> Tree:
        """The optimizer's first state."""
        return self._stored_state(self._optimizer.init(self._arranged(widened(params))))

    def update(
        self, grads: Tree, state: Tree, params: Tree, *, value: jax.Array | None = None
    ) -> tuple[Tree, Tree]:
        """The updates and the next state. `value` is the loss."""
        by_place = dict(zip(self._state_order, jax.tree.leaves(state), strict=True))
        theirs = jax.tree.unflatten(
            self._state, [by_place[place] for place in range(len(by_place))]
        )
        grads, params = (self._arranged(widened(tree)) for tree in (grads, params))
        updates, theirs = updated(self._optimizer, grads, theirs, params, value)
        ours = self._restored(jax.tree.unflatten(self._theirs, jax.tree.leaves(updates)))
        return ours, self._stored_state(theirs)

    def memory_steps(self) -> int:
        """After how many steps all state that can reach an update has done so."""
        count, jaxpr = len(self._order), self._update_jaxpr.jaxpr
        state = jaxpr.invars[count : count + len(self._state_order)]
        reached, steps = [False] * len(state), 1
        while True:
            outputs = itertools.compress(jaxpr.outvars, [True] * count + reached)
            needed = needed_inputs(self._update_jaxpr, *outputs)
            used, steps = [var in needed for var in state], steps + 1
            if used == reached:
                return steps
            reached = used

    def formulas(self, names: Tree, steps: int) -> dict[str, list[object]]:
        """By each parameter's name, the digests of its updates over so many steps."""
        own = jax.tree.leaves(self._arranged(names))
        state = digests(self._init_jaxpr, own)
        found: dict[str, list[object]] = {name: [] for name in own}
        for step in range(steps):
            grads, params = ([(kind, step, name) for name in own] for kind in ("grad", "param"))
            outputs = digests(self._update_jaxpr, [*grads, *state, *params, ("loss", step)])
            state = outputs[len(own) :]
            for name, formula in zip(own, outputs, strict=False):
                found[name].append(formula)
        return found


def _as_dtype(leaf: Tree, dtype: DTypeLike) -> jax.Array:
    is_key = jnp.issubdtype(dtype, jax.dtypes.prng_key)
    return leaf if is_key else jnp.asarray(leaf).astype(dtype)
