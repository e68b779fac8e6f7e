"""One layer's choice of what to keep, as a `jax.checkpoint` around its block."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import ad_checkpoint

from rematlab.remat.chunks import with_chunks
from rematlab.remat.effects import checkpoint_printing_once
from rematlab.remat.rewrite import DOT_NAME, with_numbered_dots
from rematlab.spec.plan import BLOCK_INPUT, TENSOR_CLASSES, Choice
from rematlab.workload import Block, Context, Tree

KEEP_ALL = Choice(save=("everything",), offload=())
Policy = Callable[..., Any]


def is_complex(aval: object) -> bool:
    """Whether it is the type of an array of complex numbers."""
    return jnp.issubdtype(getattr(aval, "dtype", bool), jnp.complexfloating)


def _all_but_scores(x: Tree) -> Policy:
    """Everything but the attention core, which is known by its `[..., seq, seq]` tensors."""
    squares = {(leaf.shape[1],) * 2 for leaf in jax.tree.leaves(x) if leaf.ndim > 2}

    def policy(primitive: Any, *inputs: Any, **params: Any) -> bool:
        if primitive.name == "dot_general" and params["dimension_numbers"][1][0]:
            return False
        shapes = [getattr(value, "shape", ()) for value in inputs] + [params.get("shape") or ()]
        return not any(len(shape) > 3 and tuple(shape[-2:]) in squares for shape in shapes)

    return policy


def _policy(choice: Choice, x: Tree) -> Policy:
    stock = jax.checkpoint_policies
    classes = {
        "everything": stock.everything_saveable,
        "dots": stock.dots_saveable,
        "dots_with_no_batch_dims": stock.dots_with_no_batch_dims_saveable,
        "all_but_scores": _all_but_scores(x),
    }
    names = [name for name in choice.save if name not in TENSOR_CLASSES]
    policies = [classes[name] for name in choice.save if name in TENSOR_CLASSES]
    if names:
        policies.append(stock.save_only_these_names(*names))
    if not (choice.offload or policies):
        return stock.nothing_saveable

    # JAX's own combinator refuses policies that offload.
    def combined(primitive: Any, *inputs: Any, **params: Any) -> Any:
        # JAX rounds what a checkpoint saves, which fails for complex numbers.
        if any(map(is_complex, inputs)):
            return False
        if primitive.name == "name" and params["name"] in choice.offload:
            return ad_checkpoint.Offloadable(src="device", dst="pinned_host")
        return any(policy(primitive, *inputs, **params) for policy in policies)

    return combined


def checkpointed(
    block: Block, choice: Choice, chunks: int | str, *, prevent_cse: bool = True
) -> Block:
    """The block, keeping only what the choice says for its backward pass.

    `prevent_cse` may be False only inside a loop that the compiler will not unroll.
    """
    if any(map(DOT_NAME.fullmatch, choice.save + choice.offload)):
        block = with_numbered_dots(block)
    block = with_chunks(block, chunks, recompute=choice != KEEP_ALL)
    if choice == KEEP_ALL:
        return block

    def named(params: Tree, x: Tree, shared: Tree, ctx: Context) -> Tree:
        if BLOCK_INPUT in choice.offload:
            x = jax.tree.map(lambda leaf: ad_checkpoint.checkpoint_name(leaf, BLOCK_INPUT), x)
        return block(params, x, shared, ctx)

    def run(params: Tree, x: Tree, shared: Tree, ctx: Context) -> Tree:
        options: dict[str, Any] = {"policy": _policy(choice, x), "prevent_cse": prevent_cse}
        return checkpoint_printing_once(named, **options)(params, x, shared, ctx)

    return run
