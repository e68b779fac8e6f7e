"""Runs position-wise work over a few positions at a time."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from rematlab.axes import parts_of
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
    Where devices share a sequence, a chunk has some of each one's positions, so that none moves.
    """
    length = sequence_length(tree)
    devices = parts_of("length", length)
    own = length // devices
    size = own // chunks
    if not size:
        raise Unsupported(f"{key}: {chunks} is more than the {own} positions. Use fewer chunks")
    leaves, structure = jax.tree.flatten(tree)
    positional = {i: x for i, x in enumerate(leaves) if x.ndim > 1 and x.shape[1] == length}

    def stacked(first: int, count: int, size: int) -> Tree:
        def split(x: jax.Array) -> jax.Array:
            x = x.reshape(len(x), devices, own, *x.shape[2:])[:, :, first : first + count * size]
            x = jnp.moveaxis(x.reshape(*x.shape[:2], count, size, *x.shape[3:]), 2, 0)
            return x.reshape(*x.shape[:2], devices * size, *x.shape[4:])

        def run(inputs: tuple[jax.Array, dict[int, jax.Array]]) -> Tree:
            start, parts = inputs
            if devices > 1:
                # An offset for each position, which skips the others of each device.
                start += (jnp.arange(devices * size) // size * (own - size))[None]
            chunk = jax.tree.unflatten(structure, [parts.get(*pair) for pair in enumerate(leaves)])
            return function(chunk, ctx._replace(offset=ctx.offset + start))

        inputs = first + jnp.arange(count) * size, jax.tree.map(split, positional)
        if count > 1 or not first:
            return lax.map(run, inputs)
        return jax.tree.map(lambda x: x[None], run(jax.tree.map(lambda x: x[0], inputs)))

    rest = [stacked(chunks * size, 1, own % chunks)] if own % chunks else []
    return [stacked(0, chunks, size), *rest]


def _joined(devices: int, *groups: jax.Array) -> jax.Array:
    """One leaf of what `map_chunks` gives, with its positions in order again."""

    def by_device(x: jax.Array) -> jax.Array:
        x = jnp.moveaxis(x.reshape(*x.shape[:2], devices, -1, *x.shape[3:]), 0, 2)
        return x.reshape(len(x), devices, -1, *x.shape[4:])

    x = jnp.concatenate(list(map(by_device, groups)), 2)
    return x.reshape(len(x), -1, *x.shape[3:])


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
            devices = parts_of("length", length)
            if optional and (uneven or length < count * devices):
                return part(params, x, shared, ctx)
            if uneven:
                raise Unsupported("mlp_chunks: every leaf of x must be [batch, positions, ...]")
            own, common = read_by_every_chunk(params), read_by_every_chunk(shared)
            outs = map_chunks(
                lambda x, ctx: inner(own(), x, common(), ctx), x, ctx, count, "mlp_chunks"
            )
            return jax.tree.map(functools.partial(_joined, devices), *outs)

        return chunked

    rewritten = map_positionwise(block, wrap)
    if rewritten == block and not optional:
        raise Unsupported("mlp_chunks: this model's block has no Positionwise part to chunk")
    return rewritten
