"""A decoder's attention over an encoder's output."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from rematlab.kernels.attention import attention
from rematlab.kernels.dropout import attention_bits
from rematlab.kernels.plain_attention import plain_attention
from rematlab.kernels.tiles import Pattern
from rematlab.models.ops import Ops
from rematlab.models.parts.base import Heads
from rematlab.models.weights import Declared, Matrix, norm_weights
from rematlab.workload import Context, Tree

OUT_SITE, WEIGHTS_SITE = 4, 5


class CrossAttention:
    """Norm, attention, dropout. Its norm and matrices are stock layers under any kernels."""

    def __init__(self, ops: Ops) -> None:
        self.spec = ops.spec
        self.ops = dataclasses.replace(ops, kernels="fused_attention") if ops.is_tuned else ops

    def weights(self) -> Declared:
        """One layer's parameters."""
        spec, (heads, kv_heads) = self.spec, self.spec.head_counts
        stream = {"embed": spec.width}
        return {
            "norm": norm_weights(spec),
            "query": Matrix(stream, {"heads": heads * spec.key_width}, spec.qkv_bias),
            "key": Matrix(stream, {"heads": kv_heads * spec.key_width}, spec.qkv_bias),
            "value": Matrix(stream, {"heads": kv_heads * spec.value_width}, spec.qkv_bias),
            "out": Matrix({"heads": heads * spec.value_width}, stream, spec.out_bias),
        }

    def _project(self, matrix: Tree, x_bsd: jax.Array, heads: int) -> jax.Array:
        out = self.ops.dense(matrix, x_bsd)
        return checkpoint_name(out.reshape(*x_bsd.shape[:2], heads, -1), "qkv")

    def remember(self, params: Tree, memory_bsd: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The keys and values of the encoder's output."""
        heads = self.spec.head_counts[1]
        keys, values = (self._project(params[one], memory_bsd, heads) for one in ("key", "value"))
        return keys, values

    def core(self, heads: Heads, mask_bts: jax.Array, ctx: Context) -> jax.Array:
        """The weighted values."""
        rate, (q, k, v, _) = self.spec.attention_dropout, heads
        bits = attention_bits(q.shape, ctx, WEIGHTS_SITE) if rate else None
        kernel = attention if self.ops.is_fused else plain_attention
        return kernel(q, k, v, Pattern(rate=rate), mask_bts, bits)

    def attend(self, params: Tree, x_btd: jax.Array, source: Tree, ctx: Context) -> jax.Array:
        """What is added to the stream.

        Args:
            source: The encoder's output, or what `remember` made of it; and a mask that is False
                for its padding.
        """
        ops, (memory, real_bs) = self.ops, source
        k, v = memory if isinstance(memory, tuple) else self.remember(params, memory)
        x_btd = ops.norm(params["norm"], x_btd)
        q = self._project(params["query"], x_btd, self.spec.head_counts[0])
        mask_bts = jnp.broadcast_to(real_bs[:, None], (*q.shape[:2], k.shape[1]))
        context = self.core(Heads(q, k, v), mask_bts, ctx).reshape(*q.shape[:2], -1)
        out_btd = checkpoint_name(ops.dense(params["out"], context), "attn_out")
        return ops.dropout(out_btd, ctx, OUT_SITE)
