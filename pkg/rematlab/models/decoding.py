"""Runs a decoder a few positions at a time, through a cache of keys and values."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from rematlab.models.cross import CrossAttention
from rematlab.models.ends import Ends
from rematlab.models.reference import full_attention
from rematlab.models.seq2seq import encoded, seq2seq, with_cross
from rematlab.models.transformer import Branches, from_streams, residual_block, to_streams
from rematlab.models.tuned import TunedBlock
from rematlab.spec.model import ModelSpec
from rematlab.workload import Context, Tree


class Cache(NamedTuple):
    """`keys` and `values` are `[layers, batch, positions, heads, width]`, filled up to `length`."""

    keys: jax.Array
    values: jax.Array
    real_bk: jax.Array
    length: Any = 0
    tokens: Any = 0
    remembered: Any = None
    source_real_bs: Any = None


class Decoder:
    """For a causal language model or an encoder-decoder, without dropout."""

    def __init__(self, spec: ModelSpec, dtype: Any, param_dtype: Any) -> None:
        self.spec, self._types = spec.without_dropout(), (jnp.dtype(dtype), jnp.dtype(param_dtype))
        self._cross = CrossAttention(self.spec, *self._types, "reference")

    def start(self, params: Tree, batch_size: int, room: int, source: Tree = None) -> Cache:
        """A cache for `room` tokens. An encoder reads `source` and `source_mask` in `source`."""
        spec = self.spec
        room += source["source"].shape[1] if spec.task == "joined" else 0
        shape = (spec.layers, batch_size, room, spec.head_counts[1])
        keys, values = (
            jnp.zeros((*shape, n), self._types[0]) for n in (spec.key_width, spec.value_width)
        )
        cache = Cache(keys, values, jnp.ones((batch_size, room), bool), jnp.int32(0), jnp.int32(0))
        if not spec.has_encoder:
            return cache
        real_bs = source["source_mask"]
        workload = seq2seq(spec, real_bs.shape[1], *self._types, "tuned")
        x, mask = workload.embed(params["outer"], source, Context())
        block = workload.stacks[0].block
        x, _ = lax.scan(
            lambda x, layer: (block(layer, x, mask, Context()), None), x, params["stacks"][0]
        )
        memory = encoded(spec, *self._types, params["outer"], x)
        if spec.task == "joined":
            cache = cache._replace(real_bk=cache.real_bk.at[:, : real_bs.shape[1]].set(real_bs))
            return self._layers(params, cache, memory)[1]
        remember = functools.partial(self._cross.apply, method="remember")
        remembered = jax.vmap(lambda own: remember({"params": own}, memory))(
            params["stacks"][1]["cross"]
        )
        return cache._replace(remembered=remembered, source_real_bs=real_bs)

    def extend(self, params: Tree, cache: Cache, tokens_bn: jax.Array) -> tuple[jax.Array, Cache]:
        """The logits after each of the next tokens."""
        outer = params["outer"]["target"] if self.spec.has_encoder else params["outer"]
        ends: Any = Ends(self.spec, *self._types).bind({"params": outer})
        x_bnd, cache = self._layers(params, cache, ends.embed({"tokens": tokens_bn}, cache.tokens))
        return ends.logits(x_bnd), cache._replace(tokens=cache.tokens + tokens_bn.shape[1])

    def _layers(self, params: Tree, cache: Cache, x_bnd: jax.Array) -> tuple[jax.Array, Cache]:
        spec, tuned, first = self.spec, TunedBlock(self.spec), cache.length
        ages = (first + jnp.arange(x_bnd.shape[1]))[:, None] - jnp.arange(cache.real_bk.shape[1])[
            None
        ]
        mask_bqk = cache.real_bk[:, None] & ((ages >= 0) & (ages < (spec.window or 2**30)))[None]

        def cross(own: Tree, x: jax.Array, remembered: Any, ctx: Context) -> Any:
            args = x, remembered, cache.source_real_bs, ctx
            return self._cross.apply({"params": own}, *args, method="attend")

        def layer(x: Tree, inputs: Any) -> Any:
            weights, held, remembered = inputs

            def attend(own: Tree, x: jax.Array, _: Any, ctx: Context) -> jax.Array:
                nonlocal held
                q, *new = tuned.project(own, x, first)
                held = [
                    lax.dynamic_update_slice_in_dim(*pair, first, 1)
                    for pair in zip(held, new, strict=True)
                ]
                return tuned.merge(own, full_attention(q, held[0], held[1], mask_bqk), ctx)

            parts = Branches(attend, tuned.feed_forward, tuned.normalize)
            block = residual_block(
                spec, with_cross(parts, cross) if spec.task == "seq2seq" else parts
            )
            return block(weights, x, remembered, Context()), held

        inputs = params["stacks"][-1], [cache.keys, cache.values], cache.remembered
        x, (keys, values) = lax.scan(layer, to_streams(spec, x_bnd, Context()), inputs)
        return from_streams(x), cache._replace(
            keys=keys, values=values, length=first + x_bnd.shape[1]
        )
