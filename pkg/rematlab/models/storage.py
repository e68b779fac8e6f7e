"""Where each array of a user's model is kept in a Workload's parameters, and the way back."""

import collections
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from flax.typing import PathParts

from rematlab.models.skeleton import Role, Slot, filled, is_variable, name_of, slots_in
from rematlab.spec.errors import InputError, Unsupported, quote
from rematlab.workload import Context, Frozen, Tree, is_nnx, is_of_nnx

Column = tuple[Slot, ...]
"""The arrays that all layers have at one path."""


def listed_layers(chosen: Tree) -> list[Tree] | None:
    """The layers, if `layers` gave a list of them and not one stacked tree."""
    is_list = isinstance(chosen, list | tuple) or is_of_nnx(chosen, "List")
    return list(chosen) if is_list and not hasattr(chosen, "_fields") else None


def _outline(layer: Tree) -> dict[str, object]:
    def summary(leaf: object) -> object:
        if isinstance(leaf, Slot):
            return f"{leaf.dtype}{list(leaf.shape)}"
        # Whether two functions do the same shows only when the layers are traced.
        return "a function" if callable(leaf) else leaf

    return {name_of(path): summary(leaf) for path, leaf in jax.tree.leaves_with_path(layer)}


def _check_alike(layers: Sequence[Tree]) -> None:
    first = _outline(layers[0])
    for index, own in enumerate(map(_outline, layers)):
        names = [name for name in first | own if first.get(name) != own.get(name)]
        if names:
            raise unlike(index, f"in {names[0] or 'its shape'}: {quote(own.get(names[0]))}")


def unlike(index: int, how: str) -> InputError:
    """The error for a layer that cannot run as layer 0 does."""
    return InputError(
        f"layers: layer {index} differs from layer 0 {how}. Make what differs an array that is "
        "not `trainable`; or list only like layers, and run the others in embed or head"
    )


def _depth(chosen: Tree) -> int:
    if (layers := listed_layers(chosen)) is not None:
        depths: set[tuple[int, ...]] = {(len(layers),)}
    else:
        depths = {slot.shape[:1] for slot in slots_in(chosen).values()}
    if len(depths) != 1 or depths & {(), (0,)}:
        raise InputError("layers: give a list of layers, or one tree stacked on axis 0")
    return depths.pop()[0]


def every_weight(path: str) -> bool:
    """The default of `trainable`."""
    return True


def _trained(slots: Sequence[Slot], trainable: Callable[[str], bool]) -> set[Slot]:
    chosen = set()
    for slot in slots:
        if len(answers := {bool(trainable(path)) for path in slot.paths}) > 1:
            raise InputError(
                f"trainable: differs between {' and '.join(slot.paths)}, which are one array. "
                "Make it agree"
            )
        if answers.pop() and jnp.issubdtype(slot.dtype, jnp.inexact):
            chosen.add(slot)
    weights = {slot for slot in chosen if slot.role is Role.WEIGHT}
    if not weights:  # Then the other variables are what the user means to train.
        return chosen
    if trainable is not every_weight and (buffers := chosen - weights):
        raise Unsupported(
            f"trainable: picks {min(slot.paths[0] for slot in buffers)}, which is no nnx.Param "
            "and not in Linen's `params`, beside arrays that are. To train it, make it one of "
            "those; to freeze it, have `trainable` leave it out"
        )
    return weights


def _stored(slot: Slot, array: jax.Array) -> jax.Array:
    return jax.random.key_data(array) if slot.key_kind else jnp.asarray(array)


def loaded(slot: Slot, stored: Tree) -> jax.Array:
    """An array of the parameters as the model holds it."""
    array = stored.value if isinstance(stored, Frozen) else stored
    return jax.random.wrap_key_data(array, impl=slot.key_kind) if slot.key_kind else array  # type: ignore[arg-type]


def _fresh_key(slot: Slot, ctx: Context, shape: tuple[int, ...], part: int = 0) -> jax.Array:
    key = jax.random.fold_in(ctx.key(), slot.index)
    return jax.random.split(jax.random.fold_in(key, part) if part else key, shape)


class Storage:
    """A layer's own arrays are stacked. All others are in `outer`, each once.

    Attributes:
        layers: Each layer's skeleton; where the model stacks them, the one stacked tree.
        stacked: The columns that make up the stack, by their path within a layer.
        borrowed: The columns whose arrays are shared with another layer, or with the rest of the
            model. They are kept in `outer`, and reach the layers beside `shared`.
        outer: The other arrays, by their path.
        trained: The arrays that get gradients.
        trains_by_default: Whether the user left that choice to us.
    """

    def __init__(self, skeleton: Tree, chosen: Tree, trainable: Callable[[str], bool]) -> None:
        self.skeleton, self.depth, listed = skeleton, _depth(chosen), listed_layers(chosen)
        self.is_stacked, self.layers = listed is None, listed or [chosen]
        _check_alike(self.layers)
        rows = list(map(slots_in, self.layers))
        names: dict[Column, list[str]] = collections.defaultdict(list)
        for name in rows[0]:
            names[tuple(row[name] for row in rows)].append(name)
        uses = collections.Counter(slot for column in names for slot in column)
        self.stacked: dict[str, Column] = {}
        self.borrowed: dict[str, Column] = {}
        for column, paths in names.items():
            is_own = all(uses[slot] == 1 and len(slot.paths) == len(paths) for slot in column)
            (self.stacked if is_own else self.borrowed)[paths[0]] = column
        self.in_stack = {slot for column in self.stacked.values() for slot in column}
        self._names = {name: paths[0] for paths in names.values() for name in paths}
        every = dict.fromkeys(slots_in(skeleton).values())
        self.outer = {slot.paths[0]: slot for slot in every if slot not in self.in_stack}
        self.trains_by_default = trainable is every_weight
        self.trained = _trained(list(every), trainable)
        for column in self.stacked.values():
            if len({slot in self.trained for slot in column}) > 1:
                raise InputError(
                    f"trainable: differs between layers for {column[0].paths[0]}. Make it agree"
                )

    def params_of(self, model: Tree) -> dict[str, Tree]:
        """A real model's arrays as a Workload's parameters."""
        leaves = jax.tree.leaves(model)

        def marked(slots: Sequence[Slot], is_listed: bool) -> Tree:
            arrays = [_stored(slot, leaves[slot.index]) for slot in slots]
            array = jnp.stack(arrays) if is_listed else arrays[0]
            return array if slots[0] in self.trained else Frozen(array)

        stack = {name: marked(one, not self.is_stacked) for name, one in self.stacked.items()}
        outer = {name: marked([slot], False) for name, slot in self.outer.items()}
        return {"outer": outer, "stacks": (stack,)}

    def model(self, outer: Tree, ctx: Context) -> Tree:
        """The model for embed and head. Its layers hold zeros, which they must not read."""

        def array_for(slot: Slot) -> jax.Array:
            if slot.role is Role.STREAM_KEY:
                return _fresh_key(slot, ctx, slot.shape)
            if slot in self.in_stack:
                return jnp.zeros(slot.shape, slot.dtype)
            return loaded(slot, outer[slot.paths[0]])

        return filled(self.skeleton, array_for)

    def lent(self, outer: Tree) -> dict[str, Tree]:
        """The borrowed arrays: one for all layers, or one for each on a leading axis."""
        lent = {}
        for name, column in self.borrowed.items():
            arrays = [outer[slot.paths[0]] for slot in column]
            if len(set(column)) == 1:
                lent[name] = arrays[0]
            else:
                lent[name] = jnp.stack([jax.tree.leaves(array)[0] for array in arrays])
        return lent

    def layer(self, params: Tree, lent: dict[str, Tree], ctx: Context, part: int) -> Tree:
        """The layer that `ctx` names, from its slice of the stack and the borrowed arrays.

        Each part of a block gets the layer anew, and so needs random keys of its own.
        """

        def fill(path: jax.tree_util.KeyPath, slot: Tree) -> Tree:
            if not isinstance(slot, Slot):
                return slot
            if slot.role is Role.STREAM_KEY:
                return _fresh_key(
                    slot, ctx, slot.shape[1:] if self.is_stacked else slot.shape, part
                )
            if (name := self._names[name_of(path)]) in self.stacked:
                return loaded(slot, params[name])
            array = loaded(slot, lent[name])
            is_for_all = len(set(self.borrowed[name])) == 1 and not self.is_stacked
            return array if is_for_all else array[ctx.layer]

        return jax.tree.map_with_path(fill, self.layers[0])

    def by_slot(self, outer: Tree, layers: Sequence[Tree]) -> dict[Slot, Tree]:
        """The arrays in `outer` and in one tree for each of `self.layers`. Any may be None."""
        found = {slot: outer[name] for name, slot in self.outer.items()} if outer else {}
        for name, column in self.stacked.items():
            found |= {
                slot: layer[name] for slot, layer in zip(column, layers, strict=True) if layer
            }
        return found

    def optimizer_tree(self, outer: Tree, layers: Sequence[Tree]) -> Tree:
        """See `Original.tree`. It is the model's own, or for NNX the state that NNX would pass."""
        arrays = {s: x for s, x in self.by_slot(outer, layers).items() if s in self.trained}
        if not any(map(is_nnx, jax.tree.leaves(self.skeleton, is_leaf=is_nnx))):
            return jax.tree.map(
                lambda leaf: arrays.get(leaf) if isinstance(leaf, Slot) else None, self.skeleton
            )
        from flax import nnx

        flat: dict[Slot, PathParts] = {}
        for path, node in jax.tree.leaves_with_path(self.skeleton, is_leaf=is_variable):
            for slot in jax.tree.leaves(node):
                if isinstance(slot, Slot) and slot in self.trained and slot not in flat:
                    flat[slot] = state_path(path)
        return nnx.from_flat_state({path: arrays.get(slot) for slot, path in flat.items()})


def state_path(path: jax.tree_util.KeyPath) -> PathParts:
    """A pytree's path as NNX writes it."""
    kinds = ("key", "idx", "name")
    return tuple(next(getattr(key, k) for k in kinds if hasattr(key, k)) for key in path)
