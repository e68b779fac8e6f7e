"""Runs a decoder a few positions at a time, through a cache of keys and values."""

import copy
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from rematlab.kernels.plain_attention import plain_attention
from rematlab.kernels.tiles import Pattern
from rematlab.models.block import TransformerBlock
from rematlab.models.ends import Ends
from rematlab.models.frozen import thawed
from rematlab.models.parts.base import Heads, Survey
from rematlab.models.seq2seq import encoded, seq2seq
from rematlab.models.stacks import stacks_of
from rematlab.models.transformer import call, from_streams, to_streams
from rematlab.spec.model import ModelSpec
from rematlab.workload import Context, Tree


class Held(NamedTuple):
    """One layer's past: keys and values as `[batch, room, heads, width]`, and its part's state."""

    keys: jax.Array
    values: jax.Array
    state: Tree


class Cache(NamedTuple):
    """All that a decoder has seen.

    Attributes:
        held: For each stack, with a leading axis of layers.
        real_bk: False for the padding of a source that is joined to the target.
        length: How many positions are filled.
        tokens: How many of those are the target's.
        source: For cross-attention, each layer's keys and values, and the source's mask.
    """

    held: tuple[Held, ...]
    real_bk: jax.Array
    length: jax.Array
    tokens: jax.Array
    source: Tree = None


class _CachedBlock(TransformerBlock):
    """Reads one layer's past from `held`, and leaves the longer past there."""

    held: Held
    real_bk: jax.Array

    def core(self, heads: Heads, mask_bqk: jax.Array | None, ctx: Context) -> jax.Array:
        keys = lax.dynamic_update_slice_in_dim(self.held.keys, heads.k, ctx.offset, 1)
        values = lax.dynamic_update_slice_in_dim(self.held.values, heads.v, ctx.offset, 1)
        self.held = self.held._replace(keys=keys, values=values)
        causal = self.causal_mask(heads._replace(k=keys), ctx)
        mask_bqk, pattern = self.real_bk[:, None] & causal, Pattern(cap=self.spec.attention_cap)
        return plain_attention(heads.q, keys, values, pattern, mask_bqk, None, heads.sinks_h)

    def survey(self, own: Tree, x_bsd: jax.Array, counted_bs: jax.Array | None) -> Survey:
        survey = self.feed_forward.survey(own, x_bsd, None, self.held.state)
        self.held = self.held._replace(state=survey.state)
        return survey


class Decoder:
    """For a causal language model or an encoder-decoder, without dropout."""

    def __init__(self, spec: ModelSpec, dtype: DTypeLike, param_dtype: DTypeLike) -> None:
        self.spec, self._types = spec.for_evaluation(), (jnp.dtype(dtype), jnp.dtype(param_dtype))
        stacks = stacks_of(self.spec, self._types[0], "tuned", _CachedBlock)
        self._stacks = stacks[1:] if spec.has_encoder else stacks

    def start(self, params: Tree, batch_size: int, room: int, source: Tree = None) -> Cache:
        """A cache for `room` tokens. An encoder reads `source` and `source_mask` in `source`."""
        spec = self.spec
        room += source["source"].shape[1] if spec.task == "joined" else 0
        shape = (batch_size, room, spec.head_counts[1])
        empty = [jnp.zeros((*shape, n), self._types[0]) for n in (spec.key_width, spec.value_width)]
        held = tuple(
            jax.tree.map(
                lambda x, count=one.depth: lax.broadcast(x, [count]),
                Held(empty[0], empty[1], one.block.feed_forward.first_state(batch_size)),
            )
            for one in self._stacks
        )
        cache = Cache(held, jnp.ones((batch_size, room), bool), jnp.int32(0), jnp.int32(0))
        return self._after_source(params, cache, source) if spec.has_encoder else cache

    def _after_source(self, params: Tree, cache: Cache, source: Tree) -> Cache:
        real_bs = source["source_mask"]
        workload = seq2seq(self.spec, real_bs.shape[1], *self._types, "tuned")
        x, mask = workload.embed(params["outer"], source, Context())
        block = workload.stacks[0].block
        x, _ = lax.scan(
            lambda x, layer: (block(layer, x, mask, Context()), None), x, params["stacks"][0]
        )
        memory = encoded(self.spec, *self._types, params["outer"], x)
        if cross := self._stacks[0].block.cross:
            own = thawed(params["stacks"][1]["cross"])
            remembered = lax.map(lambda layer: cross.remember(layer, memory), own)
            return cache._replace(source=(remembered, real_bs))
        cache = cache._replace(real_bk=cache.real_bk.at[:, : real_bs.shape[1]].set(real_bs))
        return self._layers(params, cache, memory)[1]

    def extend(self, params: Tree, cache: Cache, tokens_bn: jax.Array) -> tuple[jax.Array, Cache]:
        """The logits after each of the next tokens."""
        outer = params["outer"]["target"] if self.spec.has_encoder else params["outer"]
        ends = Ends(self.spec, *self._types)
        x_bnd = call(ends, outer, {"tokens": tokens_bn}, cache.tokens, method="embed")
        x_bnd, cache = self._layers(params, cache, x_bnd)
        logits = call(ends, outer, x_bnd, method="logits")
        return logits, cache._replace(tokens=cache.tokens + tokens_bn.shape[1])

    def _layers(self, params: Tree, cache: Cache, x_bnd: jax.Array) -> tuple[jax.Array, Cache]:
        remembered, source_real_bs = cache.source or (None, None)
        x, first = to_streams(self.spec, x_bnd, Context()), 0
        held: list[Held] = []
        own_stacks = params["stacks"][-len(self._stacks) :]
        for stack, stacked, past in zip(self._stacks, own_stacks, cache.held, strict=True):

            def layer(x: Tree, inputs: Tree, block: Tree = stack.block) -> tuple[Tree, Held]:
                block = copy.copy(block)
                index, weights, block.held, remembered = inputs
                block.real_bk = cache.real_bk
                ctx = Context(layer=block.first_layer + index, offset=cache.length)
                return block.whole()(weights, x, (remembered, source_real_bs), ctx), block.held

            indices = first + jnp.arange(stack.depth)
            x, longer = lax.scan(layer, x, (indices, stacked, past, remembered))
            first, held = first + stack.depth, [*held, longer]
        length = cache.length + x_bnd.shape[1]
        return from_streams(x), cache._replace(held=tuple(held), length=length)
