"""Encoder-decoders: Reformer, with cross-attention, and Reformer2, which joins the sequences."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from rematlab.models.cross import CrossAttention, DecoderLayer
from rematlab.models.ends import Ends
from rematlab.models.parameters import flax_parameters
from rematlab.models.reference import ReferenceBlock
from rematlab.models.samples import sample_batch
from rematlab.models.transformer import (
    Branches,
    branches,
    check_length,
    from_streams,
    residual_block,
    to_streams,
    token_losses,
)
from rematlab.spec.model import ModelSpec
from rematlab.workload import Block, Context, Stack, Tree, Workload


def with_cross(parts: Branches, cross: Block) -> Branches:
    """Both attentions as one branch, so that a reversible block still has two."""

    def attend(params: Tree, x: jax.Array, shared: Any, ctx: Context) -> jax.Array:
        own = parts.attend(params["own"], x, None, ctx)
        return own + cross(params["cross"], x + own, shared, ctx)

    return parts._replace(
        attend=attend, feed_forward=lambda p, *rest: parts.feed_forward(p["own"], *rest)
    )


def _source_side(spec: ModelSpec) -> ModelSpec:
    """An embedding, whose last norm is the encoder's."""
    encoder = {"task": "causal_lm", "mask": "given", "window": None, "tied": True}
    return spec.replace(vocab=spec.source_vocab or spec.vocab, **encoder)


def encoded(spec: ModelSpec, dtype: Any, param_dtype: Any, outer: Tree, x: Tree) -> jax.Array:
    """From the last encoder block's output to what the decoder reads."""
    ends = Ends(_source_side(spec), dtype, param_dtype)
    return ends.apply({"params": outer["source"]}, from_streams(x), method="finish")  # type: ignore[return-value]


def _parameters(source: dict[str, Any], target: dict[str, Any]) -> dict[str, Any]:
    def join(a: Tree, b: Tree) -> Tree:
        return {
            "outer": {"source": a["outer"], "target": b["outer"]},
            "stacks": a["stacks"] + b["stacks"],
        }

    def init(key: jax.Array) -> Tree:
        first, second = jax.random.split(key)
        return join(source["init"](first), target["init"](second))

    return {"init": init, "param_axes": join(source["param_axes"], target["param_axes"])}


def seq2seq(spec: ModelSpec, seq_len: int, dtype: Any, param_dtype: Any, kernels: str) -> Workload:
    """Source and target are each padded to `seq_len`."""
    check_length(spec, seq_len)
    types, joined, source_spec = (dtype, param_dtype), spec.task == "joined", _source_side(spec)
    source_ends, ends = Ends(source_spec, *types), Ends(spec, *types)
    given, layers = ReferenceBlock(source_spec, *types), spec.encoder_layers or spec.layers
    encoder = residual_block(spec, branches(given, kernels))
    cross = CrossAttention(spec, *types, kernels)
    crossing = with_cross(
        branches(ReferenceBlock(spec, *types), kernels),
        lambda params, x, shared, ctx: cross.apply({"params": params}, x, *shared, ctx),
    )

    def embed(outer: Tree, batch: Tree, ctx: Context) -> tuple[Tree, Tree]:
        x: Any = source_ends.apply(
            {"params": outer["source"]}, {"tokens": batch["source"]}, method="embed"
        )
        real_bs = batch["source_mask"]
        return to_streams(spec, x, ctx), jnp.broadcast_to(
            real_bs[:, None], (*real_bs.shape, seq_len)
        )

    def enter(outer: Tree, both: Any, batch: Tree, ctx: Context) -> tuple[Tree, Tree]:
        memory, real_bs = encoded(spec, *types, outer, both[0]), batch["source_mask"]
        x: Any = ends.apply({"params": outer["target"]}, batch, method="embed")
        # The first decoder layer has this context too, and must not get the same dropout.
        ctx = ctx._replace(layer=-2)
        if not joined:
            return to_streams(spec, x, ctx), (memory, real_bs)
        real_bk = jnp.concatenate([real_bs, jnp.ones_like(real_bs)], 1)
        mask_bqk = real_bk[:, None] & jnp.tri(2 * seq_len, dtype=bool)[None]
        return to_streams(spec, jnp.concatenate([memory, x], 1), ctx), mask_bqk

    def logits(outer: Tree, x: Tree, batch: Tree, _: Context) -> Any:
        x_btd = from_streams(x)[:, -batch["targets"].shape[1] :]
        return ends.apply({"params": outer["target"]}, x_btd, method="logits")

    def head(outer: Tree, x: Tree, batch: Tree, ctx: Context) -> tuple[jax.Array, jax.Array]:
        losses = token_losses(logits(outer, x, batch, ctx), batch["targets"], kernels)
        return (losses * batch["weights"]).sum(), batch["weights"].sum()

    shape = (1, 1, spec.width)
    return Workload(
        embed=embed,
        stacks=(
            Stack(encoder, layers),
            Stack(encoder if joined else residual_block(spec, crossing), spec.layers, enter=enter),
        ),
        head=head,
        logits=logits,
        sample_batch=functools.partial(sample_batch, spec, seq_len, dtype),
        positionwise_head=not joined,
        matrix_dtype=dtype,
        **_parameters(
            flax_parameters(source_ends, given, layers, shape),
            flax_parameters(
                ends, given if joined else DecoderLayer(spec, *types), spec.layers, shape
            ),
        ),
    )
