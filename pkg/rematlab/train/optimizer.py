"""Optimizers, and how they see a workload's stacked parameters: one layer at a time.

On stacked parameters, Adafactor would share statistics between layers, and a fused update, which
has only one layer's gradient, could not give the same result as the plain step.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.interpreters.partial_eval import dce_jaxpr

from rematlab.remat.trees import take, unstack
from rematlab.spec.cell import Cell
from rematlab.workload import Tree

LEARNING_RATE = 1e-3


def optimizer_of(cell: Cell) -> optax.GradientTransformation:
    """The optimizer that a cell names."""
    # One real update would make the powers of matmul_chain's matrix overflow.
    rate = 0.0 if cell.model.family == "matmul_chain" else LEARNING_RATE
    makers = {"sgd": optax.sgd, "adamw": optax.adamw, "adafactor": optax.adafactor}
    return makers[cell.optimizer](rate)


def couples_layers(optimizer: optax.GradientTransformation, params: Tree) -> bool:
    """Whether one part's update depends on another part's gradient, as under global clipping."""

    def parts(params: Tree) -> Tree:
        layers = tuple([take(stack, 0)] * 2 for stack in params["stacks"])
        return {"outer": params["outer"], "stacks": layers}

    shapes = jax.eval_shape(parts, params)
    state = jax.eval_shape(optimizer.init, shapes)
    jaxpr = jax.make_jaxpr(lambda *args: optimizer.update(*args)[0])(shapes, state, shapes).jaxpr
    in_first_layer = [
        path[0].key == "stacks" and path[2].idx == 0
        for path, _ in jax.tree.leaves_with_path(shapes)
    ]
    _, needed = dce_jaxpr(jaxpr, in_first_layer)
    return any(used and not own for used, own in zip(needed, in_first_layer, strict=False))


def per_layer(
    optimizer: optax.GradientTransformation, depths: Sequence[int]
) -> optax.GradientTransformation:
    """The optimizer on `outer`, and mapped over each stack. Its state is shaped like the params."""

    def each_part(function: Any, *trees: Tree) -> tuple[Any, list[Any]]:
        stacks = [
            jax.vmap(function, axis_size=depth)(*(tree["stacks"][i] for tree in trees))
            for i, depth in enumerate(depths)
        ]
        return function(*(tree["outer"] for tree in trees)), stacks

    def init(params: Tree) -> Tree:
        outer, stacks = each_part(optimizer.init, params)
        return {"outer": outer, "stacks": tuple(stacks)}

    def update(grads: Tree, state: Tree, params: Tree = None) -> Any:
        outer, stacks = each_part(optimizer.update, grads, state, params)
        return tuple({"outer": outer[i], "stacks": tuple(s[i] for s in stacks)} for i in (0, 1))

    return optax.GradientTransformation(init, update)


def all_layers(
    optimizer: optax.GradientTransformation, depths: Sequence[int]
) -> optax.GradientTransformation:
    """The optimizer on one tree in which each layer has its own leaves, so a norm is global."""

    def apart(tree: Tree) -> Tree:
        return {"outer": tree["outer"], "stacks": tuple(map(unstack, tree["stacks"], depths))}

    def update(grads: Tree, state: Tree, params: Tree = None) -> Any:
        updates, state = optimizer.update(apart(grads), state, apart(params))
        stacks = (jax.tree.map(lambda *x: jnp.stack(x), *layers) for layers in updates["stacks"])
        return {"outer": updates["outer"], "stacks": tuple(stacks)}, state

    return optax.GradientTransformation(lambda params: optimizer.init(apart(params)), update)
