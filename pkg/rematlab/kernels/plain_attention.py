"""Attention through the whole score matrix, as stock layers compute it.

Arrays are `[batch, positions, heads, head_dim]`.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from rematlab.kernels.dropout import keep_scale
from rematlab.kernels.tiles import Pattern, soft_cap


def _for_each_query_head(q: jax.Array, x: jax.Array) -> jax.Array:
    return x if x.shape[2] == q.shape[2] else jnp.repeat(x, q.shape[2] // x.shape[2], axis=2)


def attention_weights(
    q: jax.Array,
    k: jax.Array,
    mask_bqk: jax.Array | None,
    cap: float | None = None,
    sinks_h: jax.Array | None = None,
) -> jax.Array:
    """`[batch, heads, queries, keys]`. A sink is one more score, whose weight is left out."""
    k, mask_bhqk = _for_each_query_head(q, k), None if mask_bqk is None else mask_bqk[:, None]
    if cap is None and sinks_h is None:
        return nn.dot_product_attention_weights(q, k, mask=mask_bhqk)
    scores = jnp.einsum("bqhd,bkhd->bhqk", q * q.shape[3] ** -0.5, k).astype(jnp.float32)
    scores = soft_cap(scores, cap)
    if mask_bhqk is not None:
        scores = jnp.where(mask_bhqk, scores, jnp.finfo(jnp.float32).min)
    if sinks_h is not None:
        sinks = jnp.broadcast_to(sinks_h[None, :, None, None], (*scores.shape[:3], 1))
        scores = jnp.concatenate([scores, sinks.astype(jnp.float32)], -1)
    return nn.softmax(scores)[..., : k.shape[1]].astype(q.dtype)


def plain_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    pattern: Pattern,
    mask_bqk: jax.Array | None = None,
    bits: jax.Array | None = None,
    sinks_h: jax.Array | None = None,
) -> jax.Array:
    """Under the given mask alone: of the pattern, only the cap and the dropout count."""
    weights_bhqk = attention_weights(q, k, mask_bqk, pattern.cap, sinks_h)
    if pattern.rate:
        assert bits is not None
        weights_bhqk *= keep_scale(bits, jnp.arange(k.shape[1]), pattern.rate).astype(v.dtype)
    context = jnp.einsum("bhqk,bkhd->bqhd", weights_bhqk, _for_each_query_head(q, v))
    return checkpoint_name(context, "context")
