"""The reference block's function on the reference block's parameters, with less waste.

Differentiating it keeps the block's input, `qkv`, `context`, the stream after attention, and
`mlp_in`. Norms, activations and dropout are cheaper to redo than to keep.
"""

from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from rematlab.models import lean
from rematlab.models.attention import attention
from rematlab.models.dropout import attention_bits, dropout
from rematlab.models.lean import keeps_inputs_only, maskless_dropout
from rematlab.models.reference import ACTIVATIONS, HEAD_AXES, HIDDEN_AXES
from rematlab.models.rope import rotate
from rematlab.models.tiles import Pattern
from rematlab.spec.model import ModelSpec
from rematlab.workload import Context, Tree

_ACTIVATIONS = ACTIVATIONS | {"gelu_tanh": lean.gelu_tanh}


def _dense(params: Tree, x_bsd: jax.Array) -> jax.Array:
    rows = x_bsd.reshape(-1, x_bsd.shape[-1])
    out = rows @ params["kernel"].reshape(rows.shape[-1], -1).astype(rows.dtype)
    if "bias" in params:
        out += lean.spread(params["bias"].reshape(-1), out)
    return out.reshape(*x_bsd.shape[:-1], -1)


@keeps_inputs_only
def _merge_heads(dense: Tree, context_bshd: jax.Array) -> jax.Array:
    return _dense(dense, context_bshd.reshape(*context_bshd.shape[:2], -1))


@dataclass(frozen=True)
class TunedBlock:
    """The two residual branches of a transformer block, and their norms."""

    spec: ModelSpec

    def normalize(self, params: Tree, name: str, x: jax.Array) -> jax.Array:
        """One of the norms."""
        return keeps_inputs_only(lambda p, x: lean.norm(self.spec, p, x))(params[name], x)

    def _pre_norm(self, params: Tree, x_bsd: jax.Array) -> jax.Array:
        return x_bsd if self.spec.post_norm else lean.norm(self.spec, params, x_bsd)

    def project(self, params: Tree, x_bsd: jax.Array, first: Any = 0) -> tuple[jax.Array, ...]:
        """Queries, keys and values from one matmul, for positions from `first` on."""
        spec, (heads, kv_heads) = self.spec, self.spec.head_counts

        # Side by side within each key's group, so that splitting heads among devices splits this.
        def fuse(*parts: jax.Array) -> jax.Array:
            return jnp.concatenate([p.reshape(*p.shape[:-2], kv_heads, -1) for p in parts], -1)

        @keeps_inputs_only
        def fused(norm: Tree, projections: list[Tree], x_bsd: jax.Array) -> jax.Array:
            return _dense(jax.tree.map(fuse, *projections), self._pre_norm(norm, x_bsd))

        def named(*parts: jax.Array) -> tuple[jax.Array, ...]:
            placed = (nn.with_logical_constraint(part, HEAD_AXES) for part in parts)
            return tuple(checkpoint_name(part, "qkv") for part in placed)

        weights, (batch, length, _) = params["attention"], x_bsd.shape
        projections = [weights[name] for name in ("query", "key", "value")]
        qkv = fused(params["attention_norm"], projections, x_bsd)
        query_width = heads // kv_heads * spec.key_width
        q, k, v = jnp.split(
            qkv.reshape(batch, length, kv_heads, -1),
            [query_width, query_width + spec.key_width],
            -1,
        )
        q = q.reshape(batch, length, heads, -1)
        if not spec.qk_norm:
            return named(rotate(q, spec, first), rotate(k, spec, first), v)
        # These norms need their inputs again, so it is those that are worth saving.
        q, k, v = named(q, k, v)
        q, k = self.normalize(weights, "query_norm", q), self.normalize(weights, "key_norm", k)
        return rotate(q, spec, first), rotate(k, spec, first), v

    def merge(self, params: Tree, context_bshd: jax.Array, ctx: Context) -> jax.Array:
        """The output projection, and dropout."""
        out_bsd = checkpoint_name(
            _merge_heads(params["attention"]["out"], context_bshd), "attn_out"
        )
        return maskless_dropout(out_bsd, self.spec.dropout or 0, ctx, 0, self.spec.dropout_shared)

    def attend(self, params: Tree, x_bsd: jax.Array, mask_bqk: Any, ctx: Context) -> jax.Array:
        """Norm, attention, dropout."""
        spec = self.spec
        q, k, v = self.project(params, x_bsd)
        pattern = Pattern(spec.mask == "causal", spec.window, spec.attention_dropout)
        bits = attention_bits(q.shape, ctx) if pattern.rate else None
        return self.merge(params, attention(q, k, v, pattern, mask_bqk, bits), ctx)

    def feed_forward(self, params: Tree, x_bsd: jax.Array, _: Any, ctx: Context) -> jax.Array:
        """Norm, dense, activation and gate, dropout, dense, dropout."""
        spec = self.spec

        @keeps_inputs_only
        def widen(norm: Tree, denses: list[Tree], x_bsd: jax.Array) -> list[jax.Array]:
            x_bsd = self._pre_norm(norm, x_bsd)
            return [_dense(dense, x_bsd) for dense in denses]

        @keeps_inputs_only
        def narrow(dense: Tree, hiddens: list[jax.Array], ctx: Context) -> jax.Array:
            hidden_bsf = _ACTIVATIONS[spec.activation](hiddens[0])
            hidden_bsf = hidden_bsf * hiddens[1] if spec.gated else hidden_bsf
            return _dense(
                dense, dropout(hidden_bsf, spec.hidden_dropout, ctx, 1, spec.dropout_shared)
            )

        denses = [params[name] for name in ("mlp_gate", "mlp_in") if name in params]
        hiddens = [
            checkpoint_name(nn.with_logical_constraint(hidden_bsf, HIDDEN_AXES), "mlp_in")
            for hidden_bsf in widen(params["mlp_norm"], denses, x_bsd)
        ]
        out_bsd = checkpoint_name(narrow(params["mlp_out"], hiddens, ctx), "mlp_out")
        return maskless_dropout(out_bsd, spec.dropout or 0, ctx, 2, spec.dropout_shared)
