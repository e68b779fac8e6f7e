"""Runs position-wise work over a few positions at a time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from rematlab.remat.trees import floats, sum_dtype, with_floats
from rematlab.spec.errors import Unsupported
from rematlab.workload import Block, Chain, Context, Positionwise, Reversible, Tree

AUTO_CHUNKS = 4


def sequence_length(x: Tree) -> int:
    """The size of axis 1 of the first `[batch, positions, ...]` leaf, or 0 without one."""
    return next((leaf.shape[1] for leaf in jax.tree.leaves(x) if leaf.ndim > 2), 0)


@jax.custom_jvp
def _with_gradient_to(value: jax.Array, wide: jax.Array) -> jax.Array:
    return value


_with_gradient_to.defjvp(lambda pair, tangents: (pair[0], tangents[1].astype(pair[0].dtype)))


def read_by_every_chunk(tree: Tree) -> Callable[[], Tree]:
    """Gives `tree` inside a loop, such that its gradient is summed over the loop in float32.

    The float32 copy only receives that gradient. Its value is never read, and so never made.
    """
    narrow = floats(tree)
    wide = jax.tree.map(lambda x: x.astype(sum_dtype(x.dtype)), narrow)

    def one(x: jax.Array, wide: jax.Array) -> jax.Array:
        return x if x.dtype == wide.dtype else _with_gradient_to(x, wide)

    return lambda: with_floats(tree, jax.tree.map(one, narrow, wide))


def map_chunks(
    function: Callable[[Tree, Context], Tree], tree: Tree, ctx: Context, chunks: int, key: str
) -> list[Tree]:
    """`function` on equal chunks of positions, stacked; then on the leftover positions, if any.

    Leaves whose axis 1 is not the sequence are passed whole. `key` names the setting in errors.
    """
    length = sequence_length(tree)
    size = length // chunks
    if not size:
        raise Unsupported(f"{key}: {chunks} is more than the {length} positions. Use fewer chunks")
    leaves, structure = jax.tree.flatten(tree)
    positional = {i: x for i, x in enumerate(leaves) if x.ndim > 1 and x.shape[1] == length}

    def run(inputs: Any) -> Tree:
        start, parts = inputs
        chunk = jax.tree.unflatten(structure, [parts.get(i, leaf) for i, leaf in enumerate(leaves)])
        return function(chunk, ctx._replace(offset=ctx.offset + start))

    def split(x: jax.Array) -> jax.Array:
        return x[:, : chunks * size].reshape(len(x), chunks, size, *x.shape[2:]).swapaxes(0, 1)

    outs = [lax.map(run, (jnp.arange(chunks) * size, jax.tree.map(split, positional)))]
    if length % chunks:
        rest = run((chunks * size, jax.tree.map(lambda x: x[:, chunks * size :], positional)))
        outs.append(jax.tree.map(lambda x: x[None], rest))
    return outs


def _join(*groups: jax.Array) -> jax.Array:
    rows = [x.swapaxes(0, 1).reshape(x.shape[1], -1, *x.shape[3:]) for x in groups]
    return jnp.concatenate(rows, 1)


def map_positionwise(block: Block, wrap: Callable[[Block], Block]) -> Block:
    """The block with `wrap(part)` in place of each `Positionwise(part)`."""
    if isinstance(block, Positionwise):
        return wrap(block.part)
    if isinstance(block, Chain):
        return Chain(map_positionwise(block.first, wrap), map_positionwise(block.second, wrap))
    if isinstance(block, Reversible):
        return Reversible(map_positionwise(block.f, wrap), map_positionwise(block.g, wrap))
    return block


def with_chunks(block: Block, chunks: int | str, *, recompute: bool = True) -> Block:
    """The same block, with each position-wise part in chunks; under `auto`, where it can be."""
    if chunks == 1:
        return block
    optional = chunks == "auto"
    count = AUTO_CHUNKS if optional else int(chunks)

    def wrap(part: Block) -> Block:
        # Without a checkpoint of its own, every chunk's insides would be held at once.
        inner = jax.checkpoint(part) if recompute else part

        def chunked(params: Tree, x: Tree, shared: Tree, ctx: Context) -> Tree:
            length = sequence_length(x)
            uneven = any(leaf.shape[1:2] != (length,) for leaf in jax.tree.leaves(x))
            if optional and (uneven or length < count):
                return part(params, x, shared, ctx)
            if uneven:
                raise Unsupported("mlp_chunks: every leaf of x must be [batch, positions, ...]")
            own, common = read_by_every_chunk(params), read_by_every_chunk(shared)
            outs = map_chunks(
                lambda x, ctx: inner(own(), x, common(), ctx), x, ctx, count, "mlp_chunks"
            )
            return jax.tree.map(_join, *outs)

        return chunked

    rewritten = map_positionwise(block, wrap)
    if rewritten == block and not optional:
        raise Unsupported("mlp_chunks: this model's block has no Positionwise part to chunk")
    return rewritten
