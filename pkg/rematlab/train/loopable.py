"""A user's workload, with blocks that can run in a loop whatever they hand to each other."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from rematlab.remat.carry import on_packed, packed, settled, unpacked
from rematlab.remat.trees import layer_shapes
from rematlab.spec.errors import InputError
from rematlab.workload import Block, Context, Tree, Workload


def _pair(name: str, meaning: str, result: Tree) -> tuple[Tree, Tree]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise InputError(f"{name}: gives a {type(result).__name__}. Give the pair {meaning}")
    return result[0], result[1]


def loopable(workload: Workload, unroll: bool | None = None) -> Workload:
    """The same maths, with `x` and `shared` packed and settled as remat/carry.py describes.

    Args:
        unroll: In place of each stack's own setting. Unrolled layers may change the type of `x`.
    """
    if workload.checks.built_in:
        return workload
    shapes = jax.eval_shape(lambda: workload.init(jax.random.key(0)))
    blocks = [on_packed(stack.block) for stack in workload.stacks]

    def ready_for(index: int, both: tuple[Tree, Tree], ctx: Context) -> tuple[Tree, Tree]:
        x, shared = packed(both)
        if stacks[index].unroll:
            return x, shared
        layer = layer_shapes(shapes["stacks"][index])
        return settled(blocks[index], layer, x, shared, ctx), shared

    def embed(outer: Tree, batch: Tree, ctx: Context) -> tuple[Tree, Tree]:
        both = _pair("embed", "(x, shared)", workload.embed(outer, batch, ctx))
        if workload.stacks and workload.stacks[0].enter is None:
            return ready_for(0, both, ctx)
        return packed(both)

    def enter(index: int, outer: Tree, both: Tree, batch: Tree, ctx: Context) -> Tree:
        both, own = unpacked(both), workload.stacks[index].enter
        if own:
            both = _pair("enter", "(x, shared)", own(outer, both, batch, ctx))
        return ready_for(index, both, ctx)

    def entrance(index: int) -> Block | None:
        is_after_embed = index == 0 and workload.stacks[0].enter is None
        return None if is_after_embed else functools.partial(enter, index)

    def head(outer: Tree, x: Tree, batch: Tree, ctx: Context) -> tuple[jax.Array, jax.Array]:
        both = _pair("head", "(loss_sum, weight)", workload.head(outer, unpacked(x), batch, ctx))
        if any(map(jnp.shape, both)):
            raise InputError("head: gives arrays as (loss_sum, weight). Sum each to one number")
        return jnp.asarray(both[0], jnp.float32), jnp.asarray(both[1], jnp.float32)

    def logits(outer: Tree, x: Tree, batch: Tree, ctx: Context) -> jax.Array:
        assert workload.logits
        return workload.logits(outer, unpacked(x), batch, ctx)

    stacks = tuple(
        dataclasses.replace(
            stack,
            block=blocks[index],
            enter=entrance(index),
            unroll=stack.unroll if unroll is None else unroll,
        )
        for index, stack in enumerate(workload.stacks)
    )
    return dataclasses.replace(
        workload, embed=embed, stacks=stacks, head=head, logits=logits if workload.logits else None
    )
