"""Stacked parameters and their logical axes, from Flax modules."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from rematlab.workload import Tree


def flax_parameters(
    outer: nn.Module, block: nn.Module, layers: int, shape: tuple[int, ...]
) -> dict[str, Any]:
    """A Workload's `init` and `param_axes`, for two modules that both take inputs of `shape`."""

    def boxed(module: nn.Module) -> Callable[[jax.Array], Tree]:
        return lambda key: module.init(key, jnp.zeros(shape))["params"]

    @jax.jit  # Traced once, however often its shapes are asked for.
    def init(key: jax.Array) -> dict[str, Tree]:
        keys = jax.random.split(key, layers + 1)
        stack = jax.vmap(lambda key: nn.unbox(boxed(block)(key)))(keys[1:])
        return {"outer": nn.unbox(boxed(outer)(keys[0])), "stacks": (stack,)}

    def axes(module: nn.Module) -> Tree:
        return nn.get_partition_spec(jax.eval_shape(lambda: boxed(module)(jax.random.key(0))))

    stack_axes = jax.tree.map(lambda spec: jax.P("layers", *spec), axes(block))
    return {"init": init, "param_axes": {"outer": axes(outer), "stacks": (stack_axes,)}}
