"""A workload's forward and backward passes, for the loss summed over some examples.

The sum is differentiated, and gradients are divided by the total weight afterwards, which is exact
under padding and microbatches. The backward pass starts from the `seed` that a mean would give it,
since float16 and a custom derivative both depend on the gradient's size.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun
from jax.typing import ArrayLike

from rematlab.ir.pruning import needed_inputs, pruned
from rematlab.ir.scopes import BACKWARD_SCOPE
from rematlab.remat.chunks import map_chunks, read_by_every_chunk
from rematlab.remat.layer import Layer
from rematlab.remat.policy import KEEP_ALL
from rematlab.remat.schedule import Backward, SideInputs
from rematlab.remat.stack import make_schedule, run_stack
from rematlab.remat.store import Store
from rematlab.remat.trees import add, zero_gradient
from rematlab.spec.errors import Unsupported
from rematlab.spec.plan import Plan
from rematlab.train.fsdp import Gathering, Shards
from rematlab.workload import Block, Context, Tree, Workload


def embed_block(workload: Workload) -> Block:
    """The embedding with a block's signature; the batch takes the place of `shared`."""
    return lambda outer, _, batch, ctx: workload.embed(outer, batch, ctx)


def head_block(workload: Workload, chunks: int) -> Block:
    """The head, in chunks of positions if asked, as a float32 pair: loss sum and weight."""
    if chunks > 1 and not workload.positionwise_head:
        raise Unsupported(
            "loss_chunks: needs a head that is a sum over positions. If this model's is, give its "
            "workload `positionwise_head=True`"
        )

    def head(outer: Tree, x: Tree, batch: Tree, ctx: Context) -> jax.Array:
        loss_sum, weight = workload.head(outer, x, batch, ctx)
        return jnp.stack([jnp.asarray(value, jnp.float32) for value in (loss_sum, weight)])

    def chunked(outer: Tree, x: Tree, batch: Tree, ctx: Context) -> jax.Array:
        weights = read_by_every_chunk(outer)

        def run(chunk: Any, ctx: Context) -> jax.Array:
            return jax.checkpoint(head)(weights(), *chunk, ctx)

        return jnp.concatenate(map_chunks(run, (x, batch), ctx, chunks, "loss_chunks")).sum(0)

    return head if chunks == 1 else chunked


def first_context(step: ArrayLike, seed: ArrayLike, examples: jax.Array) -> Context:
    """The embedding's context."""
    return Context(seed, step, jnp.int32(-1), examples, jnp.int32(0))


def in_microbatches(tree: Tree, count: int) -> Tree:
    """A leading axis of microbatches. Each takes every count-th example, so none changes device."""

    def split(x: jax.Array) -> jax.Array:
        if x.ndim == 0:
            return jnp.broadcast_to(x, (count,))
        return x.reshape(len(x) // count, count, *x.shape[1:]).swapaxes(0, 1)

    return jax.tree.map(split, tree)


def stack_contexts(workload: Workload, ctx: Context) -> list[Context]:
    """The context of each stack's first layer, then the head's. The embedding is layer -1."""
    firsts = itertools.accumulate((stack.layers for stack in workload.stacks), initial=1)
    return [ctx._replace(layer=ctx.layer + first) for first in firsts]


def outline(
    workload: Workload,
    params: Tree,
    batch: Tree,
    ctx: Context,
    run_layer: Callable[..., Tree] | None = None,
) -> Tree:
    """Something of the type of the head's input, from as few layers as give that.

    Args:
        run_layer: Gets a block and its arguments. With it, enough layers run to show all they do.
    """
    outer = params["outer"]
    x, shared = workload.embed(outer, batch, ctx)
    for stack, stacked in zip(workload.stacks, params["stacks"], strict=True):
        if stack.enter:
            x, shared = stack.enter(outer, (x, shared), batch, ctx)
        # What one layer puts into a leaf of x, a later one may take to any other.
        needed = min(len(jax.tree.leaves(x)), stack.layers) if run_layer else 0
        # Only unrolled layers can change the type of x.
        for _ in range(stack.layers if stack.unroll else needed):
            inputs = jax.tree.map(lambda leaf: leaf[0], stacked), x, shared, ctx
            x = run_layer(stack.block, *inputs) if run_layer else stack.block(*inputs)
    return x


def expected_weight(
    workload: Workload, params: Tree, batch: Tree, ctx: Context, plan: Plan | None = None
) -> jax.Array:
    """The head's weight, where it follows from the batch alone.

    Otherwise it takes a forward pass if there is a plan, and is the count of examples if not.
    """
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), params)
    x = jax.eval_shape(functools.partial(outline, workload), shapes, batch, ctx)
    outer, known = params["outer"], jax.tree.leaves((batch, ctx))
    closed = jax.make_jaxpr(lambda *args: workload.head(*args)[1])(outer, x, batch, ctx)
    inputs, weight = closed.jaxpr.invars[-len(known) :], closed.jaxpr.outvars
    if needed_inputs(closed, *weight) <= set(inputs):
        return jnp.asarray(jaxpr_as_fun(pruned(closed, inputs, weight))(*known)[0], jnp.float32)
    if plan is None:
        return jnp.float32(len(ctx.examples))
    if plan.streamed:
        params = jax.device_put(params, jax.memory.Space.Device)
    plain = Plan(save=KEEP_ALL.save, unroll=plan.unroll)
    return loss_and_weight(workload, plain, params, batch, ctx)[1]


def loss_and_weight(
    workload: Workload, plan: Plan, params: Tree, batch: Tree, ctx: Context
) -> jax.Array:
    """The forward pass, for JAX to differentiate."""
    outer, contexts = params["outer"], stack_contexts(workload, ctx)
    x, shared = workload.embed(outer, batch, ctx)
    for stack, stacked, first in zip(workload.stacks, params["stacks"], contexts, strict=False):
        if stack.enter:
            x, shared = stack.enter(outer, (x, shared), batch, first)
        x = run_stack(stack, plan, stacked, x, SideInputs(shared, first))
    return head_block(workload, plan.loss_chunks)(outer, x, batch, contexts[-1])


def backpropagate(
    workload: Workload,
    plan: Plan,
    outer: Tree,
    stores: Sequence[Store],
    batch: Tree,
    ctx: Context,
    seed: jax.Array,
    *,
    microbatched: bool = False,
    shards: Sequence[Shards] = (),
    prepare: Callable[[Any, jax.Array], Store] = lambda store, _: store,
) -> tuple[jax.Array, Tree, list[Any]]:
    """Both passes, handing each layer's gradient to its stack's store as soon as it exists.

    Args:
        seed: The gradient of the loss sum.
        microbatched: Whether `batch` and `ctx` have a leading axis to loop over inside each layer.
        shards: Under FSDP, how `outer` and each stack are stored.
        prepare: Readies a store for its backward pass, given the loss sum and weight.

    Returns:
        The loss sum and weight, the gradient of `outer`, and the stores.
    """
    options = {"microbatched": microbatched, "gathered": bool(shards)}

    def on_outer(block: Block, cast: bool = False) -> Layer:
        if shards:
            # An embedding's gradient is a long sum, which needs the table's own precision.
            own = shards[0] if cast else dataclasses.replace(shards[0], matrix_dtype=None)
            block = own.around(block)
        return Layer(block, (), **options)

    def whole(store: Store, index: int) -> Store:
        return Gathering(store, shards[index + 1]) if shards else store

    contexts = stack_contexts(workload, ctx)
    embed = on_outer(embed_block(workload))
    (x, shared), embed_kept = embed.record(outer, None, batch, ctx)
    passed = []
    for index, (stack, first) in enumerate(zip(workload.stacks, contexts, strict=False)):
        enter, enter_kept = stack.enter and on_outer(stack.enter), None
        if enter:
            (x, shared), enter_kept = enter.record(outer, (x, shared), batch, first)
        schedule, side = make_schedule(stack, plan, **options), SideInputs(shared, first)
        x, tape = schedule.forward(whole(stores[index], index), x, side)
        passed.append((index, schedule, tape, side, enter, enter_kept))

    head = on_outer(head_block(workload, plan.loss_chunks), cast=True)
    d_totals = jnp.broadcast_to(jnp.stack([seed, jnp.float32(0)]), (*ctx.step.shape, 2))
    d_outer, (totals, dx, _) = head.through(outer, x, batch, contexts[-1], d_totals)
    totals = totals.reshape(-1, 2).sum(0)

    d_shared = zero_gradient(shared)
    written: list[Store] = []
    with jax.named_scope(BACKWARD_SCOPE):
        for index, schedule, tape, side, enter, enter_kept in reversed(passed):
            start = Backward(whole(prepare(stores[index], totals), index), dx, d_shared)
            store, dx, d_shared = schedule.backward(start, tape, side)
            written.insert(0, store.inner if isinstance(store, Gathering) else store)
            if enter:
                more, ((dx, d_shared), _) = enter.pull(
                    outer, enter_kept, batch, side.ctx, (dx, d_shared)
                )
                d_outer = add(d_outer, more)
        more, _ = embed.pull(outer, embed_kept, batch, ctx, (dx, d_shared))
        return totals, add(d_outer, more), written
