"""A user's model with a Slot for each array: which are one and the same, and which are trained."""

import dataclasses
import enum
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.linen.module import InterceptorContext
from jax.tree_util import KeyPath
from jax.typing import DTypeLike

from rematlab.spec.errors import InputError
from rematlab.workload import Tree, is_nnx, is_of_nnx


class Role(enum.Enum):
    """What an array is to its model."""

    WEIGHT = enum.auto()
    # Its framework does not train it: an NNX variable that is no Param, a Linen collection.
    BUFFER = enum.auto()
    # The key of an NNX random stream, which is renewed for each step and layer, and its count.
    STREAM_KEY = enum.auto()
    STREAM_COUNT = enum.auto()


@dataclasses.dataclass(frozen=True, eq=False)
class Slot:
    """Stands for one array of the model. A shared array has one Slot, at several paths.

    Attributes:
        index: Its first place among the model's leaves.
        key_kind: For a PRNG key, what `jax.random.wrap_key_data` calls its `impl`.
    """

    index: int
    paths: list[str]
    shape: tuple[int, ...]
    dtype: DTypeLike
    role: Role
    key_kind: object = None

    @property
    def is_stream(self) -> bool:
        return self.role in (Role.STREAM_KEY, Role.STREAM_COUNT)


def name_of(path: KeyPath) -> str:
    """A leaf's path as text, such as `blocks/0/kernel`."""
    return jax.tree_util.keystr(path, simple=True, separator="/")


def is_array(leaf: object) -> bool:
    """Whether a leaf of a model is one of its arrays, and not a setting."""
    return isinstance(leaf, jax.Array | np.ndarray)


def is_variable(node: object) -> bool:
    """Whether this is an NNX variable."""
    return is_of_nnx(node, "Variable")


@contextmanager
def linen_calls(note: Callable[[nn.Module], None], *, after: bool) -> Iterator[None]:
    """Within this, `note` gets each outermost Linen module, before or after a method of it runs."""

    def intercept(
        method: Callable[..., object], args: tuple, kwargs: dict, context: InterceptorContext
    ) -> object:
        scope = context.module.scope
        counts = scope is not None and scope.parent is None and context.method_name != "setup"
        if counts and not after:
            note(context.module)
        result = method(*args, **kwargs)
        if counts and after:
            note(context.module)
        return result

    with nn.intercept_methods(intercept):
        yield


def _nnx_role(owner: object, leaf: object) -> Role:
    if is_of_nnx(owner, "RngState"):
        return Role.STREAM_KEY if _is_key(leaf) else Role.STREAM_COUNT
    return Role.WEIGHT if is_of_nnx(owner, "Param") else Role.BUFFER


def _is_key(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _owners(model: Tree) -> Iterator[tuple[object, int] | None]:
    """For each leaf inside NNX, the variable that holds it and its place there; otherwise None."""
    for node in jax.tree.leaves(model, is_leaf=is_nnx):
        if not is_nnx(node):
            yield None
            continue
        for owner in jax.tree.leaves(node, is_leaf=is_variable):
            yield from ((owner, place) for place, _ in enumerate(jax.tree.leaves(owner)))


def _with_slots(model: Tree, collections: set[str]) -> Tree:
    leaves, structure = jax.tree.flatten_with_path(model)
    # Only NNX shares by identity. Elsewhere one array at two paths is two weights to jax.grad.
    shared: dict[object, Slot] = {}
    filled = []
    for index, ((path, leaf), owner) in enumerate(zip(leaves, _owners(model), strict=True)):
        if not is_array(leaf):
            filled.append(leaf)
            continue
        if owner:
            role = _nnx_role(owner[0], leaf)
        else:
            in_collection = any(getattr(key, "key", None) in collections for key in path)
            role = Role.BUFFER if in_collection else Role.WEIGHT
        kind = jax.random.key_impl(leaf) if _is_key(leaf) else None
        dtype = leaf.dtype if kind else jnp.result_type(leaf)
        slot = Slot(index, [], leaf.shape, dtype, role, kind)
        if owner and is_variable(owner[0]) and not slot.is_stream:
            slot = shared.setdefault((id(owner[0]), owner[1]), slot)
        slot.paths.append(name_of(path))
        filled.append(slot)
    return jax.tree.unflatten(structure, filled)


def skeleton_of(init: Callable[[jax.Array], Tree]) -> Tree:
    """The model with a Slot for each array. Other leaves, such as functions, stay."""
    found = []
    # An `init` may run no module, as when it loads weights, so the usual name is known anyway.
    collections = {"batch_stats"}

    def trace() -> None:
        with linen_calls(lambda module: collections.update(module.variables), after=True):
            model = init(jax.random.key(0))
        try:
            found.append(_with_slots(model, collections - {"params"}))
        except (RecursionError, SystemError):
            raise InputError(
                "init: the model refers to itself, so it is no pytree. Remove that reference"
            ) from None

    jax.eval_shape(trace)
    slots_in(found[0])
    return found[0]


def slots_in(tree: Tree) -> dict[str, Slot]:
    """The arrays that are stored, by their paths within a part of a skeleton."""
    slots: dict[str, Slot] = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        is_stored = isinstance(leaf, Slot) and leaf.role is not Role.STREAM_KEY
        if is_stored and slots.setdefault(name_of(path), leaf) is not leaf:
            raise InputError(f"init: two arrays have the path {name_of(path)}. Rename one")
    return slots


def filled(skeleton: Tree, array_for: Callable[[Slot], Tree]) -> Tree:
    """A new model, or part of one, with a value for each Slot."""
    return jax.tree.map(lambda x: array_for(x) if isinstance(x, Slot) else x, skeleton)
