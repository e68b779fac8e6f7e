"""A user's model run as it is, and the proof that its Workload computes the same.

A Workload traces one layer for all, gives embed and head no layers, and keeps no changes that a
call makes to the model. A model for which any of that matters is refused.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp

from rematlab.ir.digests import digests
from rematlab.ir.pruning import needed_inputs
from rematlab.models.skeleton import Slot, filled, is_array, is_variable, linen_calls, name_of
from rematlab.models.storage import Storage, listed_layers, loaded, state_path, unlike
from rematlab.spec.errors import InputError
from rematlab.workload import Block, Context, Tree, is_nnx


def _arrays(tree: Tree) -> list[jax.Array]:
    return list(filter(is_array, jax.tree.leaves(tree)))


def _with_arrays(tree: Tree, arrays: Sequence[jax.Array]) -> Tree:
    """A tree whose arrays are these, in order, and whose other leaves are as before."""
    rest = iter(arrays)
    return jax.tree.map(lambda leaf: next(rest) if is_array(leaf) else leaf, tree)


def _slots(skeleton: Tree) -> list[Slot]:
    return list(dict.fromkeys(x for x in jax.tree.leaves(skeleton) if isinstance(x, Slot)))


def _shapes(slots: Sequence[Slot]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(slot.shape, slot.dtype) for slot in slots]


def _changes_itself(what: str) -> InputError:
    return InputError(
        f"the model changes its own {what} as it runs, as BatchNorm does with its statistics, and "
        "a Workload keeps no such state. Fix the statistics (use_running_average=True), use a "
        "norm without them, or hand the value on in x"
    )


def _context(batch: Tree) -> Context:
    examples = jnp.arange(len(jax.tree.leaves(batch)[0]), dtype=jnp.int32)
    return Context(jnp.uint32(0), jnp.int32(0), jnp.int32(0), examples, jnp.int32(0))


@dataclass(frozen=True)
class AsItIs:
    """The functions that `from_model` was given, and where it stores the model's arrays."""

    init: Callable[[jax.Array], Tree]
    layers: Callable[[Tree], Tree]
    embed: Callable[[Tree, Tree, Context], tuple[Tree, Tree]]
    block: Block
    head: Callable[[Tree, Tree, Tree, Context], tuple[jax.Array, jax.Array]]
    storage: Storage

    def _layer(self, model: Tree, index: int) -> Tree:
        chosen = self.layers(model)
        if (listed := listed_layers(chosen)) is not None:
            return listed[index]
        return _with_arrays(chosen, [array[index] for array in _arrays(chosen)])

    def _model(self, params: Tree) -> Tree:
        """A model from the user's own `init`, with these arrays put into it."""
        (stack,) = params["stacks"]
        layers = [stack]
        if not self.storage.is_stacked:
            layers = [jax.tree.map(lambda x, i=i: x[i], stack) for i in range(self.storage.depth)]
        arrays = self.storage.by_slot(params["outer"], layers)
        by_path = {slot.paths[0]: loaded(slot, array) for slot, array in arrays.items()}

        def put(path: jax.tree_util.KeyPath, node: Tree) -> Tree:
            if not is_nnx(node):
                return by_path.get(name_of(path), node)
            from flax import nnx

            # In place, so that what NNX shares stays shared.
            for inner, owner in jax.tree.leaves_with_path(node, is_leaf=is_variable):
                name = name_of((*path, *inner))
                if is_variable(owner) and f"{name}/value" in by_path:
                    owner.set_value(by_path[f"{name}/value"])
                elif name in by_path:
                    nnx.update(node, nnx.from_flat_state({state_path(inner): by_path[name]}))
            return node

        model = self.init(jax.random.key(0))
        if any(map(is_nnx, jax.tree.leaves(model, is_leaf=is_nnx))):
            from flax import nnx

            # `init` may give an object that the user holds.
            model = nnx.clone(model)
        return jax.tree.map_with_path(put, model, is_leaf=is_nnx)

    def loss(self, params: Tree, batch: Tree, ctx: Context) -> tuple[jax.Array, jax.Array]:
        """See `Original.loss`."""
        model = self._model(params)
        x, shared = self.embed(model, batch, ctx)
        for index in range(self.storage.depth):
            x = self.block(self._layer(model, index), x, shared, ctx._replace(layer=index))
        return self.head(model, x, batch, ctx._replace(layer=self.storage.depth))

    def examine(self, batch: Tree) -> None:
        """See `Original.examine`."""
        ctx = jax.eval_shape(_context, batch)
        self._examine_ends(batch, ctx)
        if not self.storage.is_stacked:
            self._examine_layers(batch, ctx)

    def _examine_collections(self, module: nn.Module) -> None:
        """Of a Linen module that the model is about to apply."""
        for name in set(module.variables) - {"params"}:
            if not jax.tree.leaves(module.variables[name]) or module.is_initializing():
                continue
            held = [s for s in _slots(self.storage.skeleton) if name in s.paths[0].split("/")]
            if held and module.is_mutable_collection(name):
                raise _changes_itself(f"collection {name}")
            if self.storage.trains_by_default and not self.storage.trained.isdisjoint(held):
                raise InputError(
                    f"init: gives the Linen collection {name}, which Linen does not train. Say "
                    f"what is trained, as with trainable=lambda path: {name!r} not in path"
                )

    def _examine_ends(self, batch: Tree, ctx: Context) -> None:
        """Runs embed, one layer and head on one model, and sees what they read and leave."""
        skeleton, slots = self.storage.skeleton, _slots(self.storage.skeleton)
        watched: list[tuple[str, Slot]] = []

        def run(arrays: list[jax.Array], batch: Tree, ctx: Context) -> Tree:
            model = filled(skeleton, dict(zip(slots, arrays, strict=True)).get)
            x, shared = self.embed(model, batch, ctx)
            layer, embedded = self._layer(model, 0), _arrays((x, shared))
            before = dict(jax.tree.leaves_with_path(layer))
            y = self.block(layer, x, shared, ctx)
            # With these cut off, the head can reach the layer only through the model.
            y = _with_arrays(y, [jnp.zeros_like(leaf) for leaf in _arrays(y)])
            ends = embedded, _arrays(self.head(model, y, batch, ctx))
            pairs = []
            for tree, start, like in (
                (layer, before, self.storage.layers[0]),
                (model, None, skeleton),
            ):
                after = dict(jax.tree.leaves_with_path(tree))
                for path, slot in jax.tree.leaves_with_path(like):
                    if isinstance(slot, Slot) and not slot.is_stream:
                        old = start[path] if start else arrays[slots.index(slot)]
                        if after.get(path, old) is not old:
                            watched.append((name_of(path), slot))
                            pairs += [old, after[path]]
            return ends, pairs

        with linen_calls(self._examine_collections, after=False):
            closed, (ends, _) = jax.make_jaxpr(run, return_shape=True)(_shapes(slots), batch, ctx)
        jaxpr, count = closed.jaxpr, len(jax.tree.leaves(ends))
        # NNX's transforms write back what they were given, so only a new formula is a change.
        formulas = digests(closed, range(len(jaxpr.invars)))[count:]
        for (_, slot), old, new in zip(watched, formulas[::2], formulas[1::2], strict=True):
            if old != new:
                raise _changes_itself(slot.paths[0])
        parts = {
            "embed": jaxpr.outvars[: len(ends[0])],
            "head": jaxpr.outvars[len(ends[0]) : count],
        }
        for name, outvars in parts.items():
            needed = needed_inputs(closed, *outvars)
            for slot, var in zip(slots, jaxpr.invars, strict=False):
                if var in needed and slot in self.storage.in_stack:
                    raise InputError(
                        f"{name}: depends on {slot.paths[0]}, which belongs to a layer, by another "
                        "way than x. Let the block add to x what the head needs, such as a "
                        "penalty or an auxiliary loss"
                    )

    def _examine_layers(self, batch: Tree, ctx: Context) -> None:
        """Traces both passes of the layers that could differ by more than their arrays."""
        layers, slots = self.storage.layers, _slots(self.storage.skeleton)

        def formulas(layer: Tree) -> list[object]:
            own = _slots(layer)

            def run(
                mine: list[jax.Array], arrays: list[jax.Array], batch: Tree, ctx: Context
            ) -> Tree:
                model = filled(self.storage.skeleton, dict(zip(slots, arrays, strict=True)).get)
                x, shared = self.embed(model, batch, ctx)

                def block(mine: list[jax.Array], inputs: list[jax.Array]) -> list[jax.Array]:
                    made = filled(layer, dict(zip(own, mine, strict=True)).get)
                    y = self.block(made, _with_arrays(x, inputs), shared, ctx)
                    return [leaf for leaf in _arrays(y) if jnp.issubdtype(leaf.dtype, jnp.inexact)]

                y, pullback = jax.vjp(block, mine, _arrays(x))
                return y, [d for d in jax.tree.leaves(pullback(y)) if d.dtype != jax.dtypes.float0]

            closed = jax.make_jaxpr(run)(_shapes(own), _shapes(slots), batch, ctx)
            return digests(closed, range(len(closed.jaxpr.invars)))

        def settings(layer: Tree) -> Tree:
            leaves, structure = jax.tree.flatten(layer)
            return structure, [id(leaf) for leaf in leaves if not isinstance(leaf, Slot)]

        first = None
        for index, layer in enumerate(layers[1:], 1):
            # The second is always traced, which shows a block that counts its calls in Python.
            if index == 1 or settings(layer) != settings(layers[0]):
                first = first or formulas(layers[0])
                if formulas(layer) != first:
                    raise unlike(
                        index, "in a setting or a function, and so computes something else"
                    )
