"""Traces a part of a model at two sizes of an axis, and hands the traces to the proof."""

from collections.abc import Callable

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import ClosedJaxpr

from rematlab.ir.jaxprs import equations
from rematlab.ir.proof.facts import Fact
from rematlab.ir.proof.independence import RANDOM_REMEDY, Unproven, facts_of
from rematlab.ir.pruning import without_dead_code
from rematlab.workload import PLAIN_KERNELS, Block, Context, Tree

_KEY_NAME = "rematlab_context_key"


class _MarkedKey(Context):
    """A context whose key can be found in a jaxpr, since each part would get another."""

    def key(self) -> jax.Array:
        return jax.random.key(checkpoint_name(self.seed, _KEY_NAME))


def resized(tree: Tree, axis: int, old: int, new: int) -> Tree:
    """Shapes, with a new size for that axis wherever it has the old one."""

    def one(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        shape = [new if (i, size) == (axis, old) else size for i, size in enumerate(x.shape)]
        return jax.ShapeDtypeStruct(tuple(shape), x.dtype)

    return jax.tree.map(one, tree)


def traced(function: Callable[..., Tree], *shapes: Tree) -> ClosedJaxpr:
    """The jaxpr of a function whose last argument is a Context."""

    def run(*args: Tree) -> Tree:
        return function(*args[:-1], _MarkedKey(*args[-1]))

    with PLAIN_KERNELS(True):
        return jax.make_jaxpr(run)(*shapes)


def facts_of_parts(
    trace: Callable[[int], ClosedJaxpr], whole: int, parts: int, *, has_offset: bool
) -> list[Fact]:
    """What holds of a function's outputs when an axis of this size is split into so many parts.

    Args:
        trace: Gives `traced` of the function, for a size of the axis.
        has_offset: Whether the context's `offset` counts along that axis.

    Raises:
        Unproven: If an entry along the axis may depend on another, or on the split.
    """
    # At size 1, broadcasting leaves out operations that the other trace has.
    part = max(whole // parts, 2)
    sizes = part, whole if whole > part else 2 * part
    try:
        smaller, larger = map(trace, sizes)
    except (TypeError, ValueError, IndexError, AssertionError) as error:
        raise Unproven(f"it fails at another size: {str(error)[:200]}") from error
    needed = equations(without_dead_code(larger).jaxpr)
    if any(one.params.get("name") == _KEY_NAME for one in needed):
        raise Unproven(f"dropout or noise from `ctx.key()` or an NNX stream {RANDOM_REMEDY}")
    return facts_of(smaller, larger, sizes, offset=-1 if has_offset else None)


def prove_positionwise(part: Block, inputs: Tree, length: int, chunks: int) -> None:
    """Raises Unproven unless a block's part treats each of so many positions alone.

    Args:
        inputs: The shapes of its four arguments.
    """
    params, x, *rest = inputs
    # Such a part is never run in chunks.
    if length < chunks or any(leaf.shape[1:2] != (length,) for leaf in jax.tree.leaves(x)):
        return

    def trace(size: int) -> ClosedJaxpr:
        return traced(part, params, resized(x, 1, length, size), *rest)

    if not all(fact.is_plain for fact in facts_of_parts(trace, length, chunks, has_offset=True)):
        raise Unproven("it sums over positions, or counts them")
