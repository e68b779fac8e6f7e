"""Turns a model in any pytree form into a Workload."""

import itertools
from collections.abc import Callable
from typing import Any

import jax

from rematlab.models.original import AsItIs
from rematlab.models.skeleton import skeleton_of
from rematlab.models.storage import Storage, every_weight
from rematlab.workload import Block, Context, Original, Stack, Tree, Workload, map_parts


def from_model(
    *,
    init: Callable[[jax.Array], Tree],
    layers: Callable[[Tree], Tree],
    embed: Callable[[Tree, Tree, Context], tuple[Tree, Tree]],
    block: Block,
    head: Callable[[Tree, Tree, Tree, Context], tuple[jax.Array, jax.Array]],
    trainable: Callable[[str], bool] = every_weight,
    **options: Any,
) -> Workload:
    """A Workload for a model as it is: a dict of parameters, an NNX module, an Equinox module.

    Args:
        init: `init(key) -> model`, any pytree.
        layers: Picks the like layers from the model: a list, or one tree stacked on axis 0.
        embed: `embed(model, batch, ctx) -> (x, shared)`. It may not use those layers.
        block: `block(layer, x, shared, ctx) -> x`.
        head: `head(model, x, batch, ctx) -> (loss_sum, weight)`. It may not use those layers.
        trainable: Gets each array's path, such as `blocks/0/lora_a`. The others are frozen, as
            are NNX variables that are no Param, and Linen collections other than `params`.
        options: Further fields of the Workload, such as `sample_batch` and `optimizer`.

    Raises:
        InputError: If the Workload would not compute what the model does. What shows only when the
            model runs is raised by the step's first call.
    """
    skeleton = skeleton_of(init)
    storage = Storage(skeleton, layers(skeleton), trainable)

    def on_model(function: Callable[..., Tree]) -> Callable[..., Tree]:
        return lambda outer, *args: function(storage.model(outer, args[-1]), *args)

    def embed_and_lend(outer: Tree, batch: Tree, ctx: Context) -> tuple[Tree, Tree]:
        x, shared = on_model(embed)(outer, batch, ctx)
        return x, (shared, storage.lent(outer))

    numbers = itertools.count()

    def on_layer(part: Block) -> Block:
        number = next(numbers)

        def run(params: Tree, x: Tree, shared: Tree, ctx: Context) -> Tree:
            shared, lent = shared if storage.borrowed else (shared, {})
            return part(storage.layer(params, lent, ctx, number), x, shared, ctx)

        return run

    if options.get("logits"):
        options["logits"] = on_model(options["logits"])
    parts: dict[str, Any] = {
        "embed": embed_and_lend if storage.borrowed else on_model(embed),
        "stacks": (Stack(map_parts(block, on_layer), storage.depth),),
        "head": on_model(head),
    }
    model = AsItIs(init, layers, embed, block, head, storage)
    original = Original(
        model.examine, model.loss, tuple(parts.values()), storage.optimizer_tree, storage.is_stacked
    )
    init_params = jax.jit(lambda key: storage.params_of(init(key)))
    return Workload(init=init_params, original=original, **parts, **options)
