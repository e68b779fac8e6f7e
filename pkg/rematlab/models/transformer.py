"""A transformer of any built-in or Hugging Face architecture, as a Workload."""

import functools
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from rematlab.kernels import lean
from rematlab.kernels.context import check_positions, split_by_position
from rematlab.kernels.large_loss import has_large_logits, sliced_cross_entropy
from rematlab.models.block import Stream, constrained, hidden_of
from rematlab.models.ends import Ends
from rematlab.models.frozen import thawed
from rematlab.models.ops import Ops
from rematlab.models.parameters import (
    Drawn,
    as_stored,
    check_adapters,
    of_block,
    of_module,
    stacked_parameters,
)
from rematlab.models.samples import sample_batch
from rematlab.models.stacks import Layers, stacks_of
from rematlab.models.stock import norm
from rematlab.spec.errors import Unsupported
from rematlab.spec.model import ModelSpec
from rematlab.workload import PLAIN_KERNELS, Context, Stack, Tree, Workload


def to_streams(spec: ModelSpec, x_bsd: jax.Array, ctx: Context) -> Tree:
    """An embedding as the first block's input."""
    x_bsd = Ops(spec, x_bsd.dtype, "tuned").dropout(x_bsd, ctx, 0, spec.embedding_dropout)
    x_bsd = constrained(x_bsd)
    return (x_bsd, x_bsd) if spec.residual == "reversible" else x_bsd


def from_streams(x: Tree) -> jax.Array:
    """The last block's output as one tensor."""
    return (x[0] + x[1]) / 2 if type(x) is tuple else hidden_of(x)


def call(module: nn.Module, params: Tree, *args: Tree, method: str | None = None) -> Tree:
    """One of a module's methods, on parameters that may be frozen."""
    return module.apply({"params": thawed(params)}, *args, method=method)


def parameters_of(
    spec: ModelSpec, ends: nn.Module, stacks: Sequence[Layers], param_dtype: DTypeLike
) -> Drawn:
    """For the module that is outside the blocks, and these stacks."""
    outer = as_stored(of_module(ends, (1, 1, spec.width)), spec, in_block=False)
    layers = [(of_block(one.block.weights(), spec, param_dtype), one.depth) for one in stacks]
    return stacked_parameters(outer, layers, one_by_one=bool(spec.frozen_dtype))


def token_losses(logits: jax.Array, targets: jax.Array, kernels: str) -> jax.Array:
    """Cross-entropy in float32."""
    if kernels != "reference":
        return lean.cross_entropy(logits, targets)
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), targets)


def check_length(spec: ModelSpec, seq_len: int) -> None:
    """Refuse more positions than the model has learned."""
    if seq_len > (spec.position_limit or seq_len):
        raise Unsupported(
            f"seq_len: {seq_len} is more than the model's {spec.position_limit} learned positions. "
            "Shorten it, or raise the model's max_positions or axial_shape"
        )


def transformer(
    spec: ModelSpec, seq_len: int, dtype: Any, param_dtype: Any, kernels: str
) -> Workload:
    """The workload for a transformer's spec."""
    seq_len = spec.fixed_length or seq_len
    check_length(spec, seq_len)
    stacks = stacks_of(spec, dtype, kernels)
    check_adapters(spec, [one.block.weights() for one in stacks])
    regression = spec.task == "regression"
    last_norm = norm(spec, dtype=jnp.float32, param_dtype=param_dtype)
    ends = last_norm if regression else Ends(spec, dtype, param_dtype)

    def embed(outer: Tree, batch: Tree, ctx: Context) -> tuple[Tree, Tree]:
        batch = split_by_position(batch)
        x = batch["inputs"] if regression else call(ends, outer, batch, method="embed")
        check_positions(x.shape[1])
        x = to_streams(spec, x.astype(dtype), ctx)
        if spec.balance_loss:
            counted_bs = batch["weights"].reshape(len(x), -1) > 0
            zeros_bs = jnp.zeros(x.shape[:2], jnp.float32)
            x = Stream(x, zeros_bs, jnp.broadcast_to(counted_bs, zeros_bs.shape))
        return x, batch.get("mask") if spec.mask != "causal" else None

    def output(outer: Tree, x: Tree, _: Tree, __: Context) -> jax.Array:
        return call(ends, outer, from_streams(x), method=None if regression else "logits")

    def task_losses(outer: Tree, x: Tree, batch: Tree, ctx: Context) -> jax.Array:
        targets = batch["targets"]
        if regression:
            return jnp.square(output(outer, x, batch, ctx) - targets.astype(jnp.float32)).mean(-1)
        can_slice = kernels == "tuned" and spec.task == "causal_lm" and not PLAIN_KERNELS.value
        if can_slice and has_large_logits(targets, spec.vocab or 0):
            x_bsd, table = call(ends, outer, from_streams(x), method="logit_factors")
            return sliced_cross_entropy(x_bsd, table, targets, spec.logit_cap)
        return token_losses(output(outer, x, batch, ctx), targets, kernels)

    def head(outer: Tree, x: Tree, batch: Tree, ctx: Context) -> tuple[jax.Array, jax.Array]:
        batch = split_by_position(batch)
        losses = task_losses(outer, x, batch, ctx)
        if isinstance(x, Stream):
            losses += x.loss_bs.mean(1) if spec.task == "classification" else x.loss_bs
        return (losses * batch["weights"]).sum(), batch["weights"].sum()

    def stack(index: int, one: Layers) -> Stack:
        before = sum(other.depth for other in stacks[:index])
        after = spec.layers - before - one.depth
        return Stack(one.block.whole(), one.depth, layers_before=before, layers_after=after)

    parameters = parameters_of(spec, ends, stacks, param_dtype)
    return Workload(
        init=parameters.draw,
        param_axes=parameters.axes,
        embed=embed,
        stacks=tuple(stack(*pair) for pair in enumerate(stacks)),
        head=head,
        logits=None if regression else output,
        sample_batch=functools.partial(sample_batch, spec, seq_len, dtype),
        positionwise_head=spec.task != "classification",
        matrix_dtype=dtype,
        splits_sequences=spec.feed_forward != "sru",
    )
