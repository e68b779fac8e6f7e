"""Makes what blocks hand to each other fit a loop: arrays only, of one type in every layer."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from rematlab.ir.jaxprs import equations
from rematlab.ir.primitives import Kind, traits_of
from rematlab.spec.errors import Unsupported
from rematlab.workload import Block, Context, Tree, map_parts

# These round nothing, whatever their dtype.


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Static:
    """A value that is no array, such as a string or a size. JAX carries it without tracing it."""

    value: object

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Static) or type(self.value) is not type(other.value):
            return False
        return self.value is other.value or (self.value == other.value) is True

    def __hash__(self) -> int:
        return hash(type(self.value))


def _is_static(node: Tree) -> bool:
    return isinstance(node, Static)


def packed(tree: Tree) -> Tree:
    """The tree with every leaf that is no array wrapped in `Static`."""

    def pack(leaf: object) -> object:
        is_array = isinstance(leaf, jax.Array | np.ndarray | np.generic)
        return jnp.asarray(leaf) if is_array else Static(leaf)

    return jax.tree.map(pack, tree)


def unpacked(tree: Tree) -> Tree:
    """The inverse of `packed`."""
    return jax.tree.map(lambda x: x.value if _is_static(x) else x, tree, is_leaf=_is_static)


def _structure(tree: Tree) -> object:
    return jax.tree.structure(tree, is_leaf=_is_static)


def _is_number(leaf: Tree) -> bool:
    return _is_static(leaf) and isinstance(leaf.value, int | float | complex)


def numbers_as_arrays(tree: Tree) -> Tree:
    """A packed tree with arrays for its Python numbers."""
    return jax.tree.map(
        lambda x: jnp.asarray(x.value) if _is_number(x) else x, tree, is_leaf=_is_static
    )


def on_packed(block: Block) -> Block:
    """The same block, taking and giving packed trees."""

    def keep_array(old: Tree, new: Tree) -> Tree:
        return jnp.asarray(new.value) if _is_number(new) and not _is_static(old) else new

    def wrap(part: Block) -> Block:
        def run(params: Tree, x: Tree, shared: Tree, ctx: Context) -> Tree:
            with _refusing_python_branches():
                y = packed(part(params, unpacked(x), unpacked(shared), ctx))
            if _structure(y) != _structure(x):
                return y
            return jax.tree.map(keep_array, x, y, is_leaf=_is_static)

        return run

    return map_parts(block, wrap)


@contextmanager
def _refusing_python_branches() -> Iterator[None]:
    """Around the trace of a block: explains why Python cannot look at what differs by layer."""
    try:
        yield
    except (
        jax.errors.ConcretizationTypeError,
        jax.errors.TracerArrayConversionError,
        jax.errors.TracerIntegerConversionError,
    ) as error:
        raise Unsupported(
            "block: needs a Python value where it has a traced one. One trace serves all layers, "
            "so ctx.layer, and any number in x that changes, are arrays. Use jnp.where or "
            f"jax.lax.switch on them. JAX says: {str(error).splitlines()[0]}"
        ) from error


def _changed(path: jax.tree_util.KeyPath, what: str, remedy: str) -> Unsupported:
    return Unsupported(
        f"block: changes {what} of x{jax.tree_util.keystr(path)}, and all layers must take the "
        f"same. {remedy} before the first block"
    )


def _like_output(path: jax.tree_util.KeyPath, old: Tree, new: Tree) -> Tree:
    """One leaf of a block's input, as the type that the block gives back for it."""
    if _is_static(old) and old == new:
        return old
    if _is_number(old):
        return jnp.asarray(old.value)
    if _is_static(old) or _is_static(new):
        raise _changed(path, "the value", "Make it an array")
    if old.shape != new.shape:
        raise _changed(path, f"the shape, from {old.shape} to {new.shape},", "Give it that shape")
    if old.dtype == new.dtype and (new.weak_type or not old.weak_type):
        return old
    if not old.weak_type and jnp.promote_types(old.dtype, new.dtype) != new.dtype:
        raise _changed(path, f"the dtype, from {old.dtype} to {new.dtype},", "Cast it")
    return old.astype(new.dtype)


def settled(block: Block, params: Tree, x: Tree, shared: Tree, ctx: Context) -> Tree:
    """A packed `x` in the types that the block gives back, where that changes no result.

    Args:
        block: One that `on_packed` made.
        params: One layer's, as shapes.

    Raises:
        Unsupported: If the first layer computes something else than the others.
    """

    def trace(x: Tree) -> tuple[ClosedJaxpr, Tree]:
        return jax.make_jaxpr(lambda *args: block(*args), return_shape=True)(params, x, shared, ctx)

    try:
        jaxpr, y = trace(x)
    except AttributeError:
        # The block may call an array's method on what starts as a Python number.
        x = numbers_as_arrays(x)
        jaxpr, y = trace(x)
    first, first_jaxpr = x, jaxpr
    while True:
        if _structure(y) != _structure(x):
            raise _changed((), "the structure", "Give it every entry")
        new = jax.tree.map_with_path(_like_output, x, y, is_leaf=_is_static)
        if all(a is b for a, b in zip(_leaves(x), _leaves(new), strict=True)):
            break
        x, (jaxpr, y) = new, trace(new)
    for (path, old), now in zip(_leaves_with_path(first), _leaves(x), strict=True):
        widened = not _is_static(old) and not old.weak_type and old.dtype != now.dtype
        if widened and _roundings(first_jaxpr, old.dtype) != _roundings(jaxpr, old.dtype):
            raise _changed(path, f"the dtype, from {old.dtype} to {now.dtype},", "Cast it")
    return x


def _leaves(tree: Tree) -> list[Tree]:
    return jax.tree.leaves(tree, is_leaf=_is_static)


def _leaves_with_path(tree: Tree) -> list[tuple[jax.tree_util.KeyPath, Tree]]:
    return jax.tree.leaves_with_path(tree, is_leaf=_is_static)


def _roundings(closed: ClosedJaxpr, dtype: np.dtype) -> int:
    """How many results a jaxpr rounds to this dtype."""
    return sum(
        getattr(var.aval, "dtype", None) == dtype
        for equation in equations(closed.jaxpr)
        if not traits_of(equation).only_moves and traits_of(equation).kind is not Kind.CALL
        for var in equation.outvars
    )
