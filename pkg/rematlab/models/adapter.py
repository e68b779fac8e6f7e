"""Turns a model in any pytree form into a Workload."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rematlab.spec.errors import InputError
from rematlab.workload import Block, Context, Frozen, Stack, Tree, Workload, map_parts


@dataclasses.dataclass(frozen=True, eq=False)
class Slot:
    """Stands for one array of the model. It is an error to compute with it."""

    index: int
    path: str
    shape: tuple[int, ...]
    dtype: Any


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _skeleton(init: Callable[[jax.Array], Tree]) -> Tree:
    """The model with a Slot for each array. Other leaves, such as functions, stay."""
    found = []

    def trace() -> None:
        leaves, structure = jax.tree.flatten_with_path(init(jax.random.key(0)))
        slots = [
            Slot(i, _name(path), x.shape, x.dtype) if isinstance(x, jax.Array | np.ndarray) else x
            for i, (path, x) in enumerate(leaves)
        ]
        found.append(jax.tree.unflatten(structure, slots))

    jax.eval_shape(trace)
    return found[0]


def _is_key(slot: Slot) -> bool:
    return jnp.issubdtype(slot.dtype, jax.dtypes.prng_key)


def _slots(tree: Tree) -> dict[str, Slot]:
    leaves = jax.tree.leaves_with_path(tree)
    return {_name(path): x for path, x in leaves if isinstance(x, Slot) and not _is_key(x)}


def _filled(skeleton: Tree, params: dict[str, Any], ctx: Context, stacked: bool) -> Tree:
    """A new model or layer, with these arrays, and keys that change with the step and layer."""

    def fill(path: Any, leaf: Any) -> Any:
        if isinstance(leaf, Slot) and _is_key(leaf):
            shape = leaf.shape[stacked:]
            return jax.random.split(jax.random.fold_in(ctx.key(), leaf.index), shape)
        array = params.get(_name(path), leaf)
        return array.value if isinstance(array, Frozen) else array

    return jax.tree.map_with_path(fill, skeleton)


def _check_alike(layers: list[Tree]) -> None:
    def outline(layer: Tree) -> Any:
        leaves, structure = jax.tree.flatten(layer)
        return structure, [
            (x.shape, x.dtype) if isinstance(x, Slot) else getattr(x, "__code__", x) for x in leaves
        ]

    for index, layer in enumerate(layers):
        if outline(layer) != outline(layers[0]):
            raise InputError(
                f"layers: layer {index} differs from layer 0 in its shapes or settings. "
                "List only like layers, and run the others in embed or head"
            )


def _depth(chosen: Tree) -> int:
    if isinstance(chosen, list | tuple):
        _check_alike(list(chosen))
        depths: set[tuple[int, ...]] = {(len(chosen),)}
    else:
        depths = {slot.shape[:1] for slot in _slots(chosen).values()}
    if len(depths) != 1 or depths & {(), (0,)}:
        raise InputError("layers: give a list of layers, or one tree stacked on axis 0")
    return depths.pop()[0]


def from_model(
    *,
    init: Callable[[jax.Array], Tree],
    layers: Callable[[Tree], Tree],
    embed: Callable[[Tree, Tree, Context], tuple[Tree, Tree]],
    block: Block,
    head: Callable[[Tree, Tree, Tree, Context], tuple[jax.Array, jax.Array]],
    trainable: Callable[[str], bool] = lambda path: True,
    **options: Any,
) -> Workload:
    """A Workload for a model as it is: a dict of parameters, an NNX module, an Equinox module.

    Args:
        init: `init(key) -> model`, any pytree.
        layers: Picks the like layers from the model: a list, or one tree stacked on axis 0.
        embed: `embed(model, batch, ctx) -> (x, shared)`. It may not use those layers.
        block: `block(layer, x, shared, ctx) -> x`.
        head: `head(model, x, batch, ctx) -> (loss_sum, weight)`. It may not use those layers.
        trainable: Gets each array's path, such as `blocks/0/lora_a`. The others are frozen.
        options: Further fields of the Workload, such as `sample_batch` and `optimizer`.
    """
    skeleton = _skeleton(init)
    chosen = layers(skeleton)
    listed, depth = isinstance(chosen, list | tuple), _depth(chosen)
    rows = [_slots(layer) for layer in (chosen if listed else [chosen])]
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    in_layers = [slot for column in columns.values() for slot in column]
    if len(set(in_layers)) < len(in_layers):
        raise InputError("layers: the same layer is listed twice. Put shared weights in `shared`")
    outer = {name: slot for name, slot in _slots(skeleton).items() if slot not in set(in_layers)}

    def marked(array: jax.Array, slots: list[Slot]) -> Any:
        trains = {bool(trainable(slot.path)) for slot in slots}
        if len(trains) > 1:
            raise InputError(
                f"trainable: differs between layers for {slots[0].path}. Make it agree"
            )
        return array if trains.pop() and jnp.issubdtype(array.dtype, jnp.inexact) else Frozen(array)

    @jax.jit
    def init_params(key: jax.Array) -> dict[str, Tree]:
        leaves = jax.tree.leaves(init(key))
        join = jnp.stack if listed else lambda arrays: jnp.asarray(arrays[0])
        stack = {n: marked(join([leaves[s.index] for s in c]), c) for n, c in columns.items()}
        rest = {n: marked(jnp.asarray(leaves[s.index]), [s]) for n, s in outer.items()}
        return {"outer": rest, "stacks": (stack,)}

    def on_layer(part: Block) -> Block:
        fill = functools.partial(_filled, chosen[0] if listed else chosen, stacked=not listed)
        return lambda params, x, shared, ctx: part(fill(params, ctx), x, shared, ctx)

    def on_model(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda params, *args: function(_filled(skeleton, params, args[-1], False), *args)

    if options.get("logits"):
        options["logits"] = on_model(options["logits"])
    stacks = (Stack(map_parts(block, on_layer), depth),)
    return Workload(
        init=init_params, embed=on_model(embed), stacks=stacks, head=on_model(head), **options
    )
