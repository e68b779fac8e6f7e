"""The reference block's function on the reference block's parameters, with less waste.

Differentiating it keeps ten times the block's input: that input, `qkv`, `context`, the stream after
attention, and `mlp_in`. LayerNorm, GELU and dropout are cheaper to redo than to keep.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from rematlab.models.attention import attention
from rematlab.models.dropout import dropout
from rematlab.workload import Context, Tree

EPSILON = 1e-6
GELU_LINEAR = math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR


def keeps_inputs_only(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Redoes a function's elementwise work in the backward pass. A last matmul is not redone."""
    # A nested jax.checkpoint would do the same, but hide the matmul from the plan's own policy.
    wrapped = jax.custom_vjp(function)
    wrapped.defvjp(
        lambda *inputs: (function(*inputs), inputs),
        lambda inputs, d_out: jax.vjp(function, *inputs)[1](d_out),
    )
    return wrapped


def _standardize(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    mean = x.mean(-1, keepdims=True)
    inverse = jax.lax.rsqrt(jnp.maximum((x * x).mean(-1, keepdims=True) - mean**2, 0) + EPSILON)
    return (x - mean) * inverse, inverse


@jax.custom_vjp
def _normalized(x: jax.Array) -> jax.Array:
    return _standardize(x)[0]


def _normalized_forward(x: jax.Array) -> Any:
    y, inverse = _standardize(x)
    return y, (y, inverse)


def _normalized_backward(kept: Any, dy: jax.Array) -> tuple[jax.Array]:
    y, inverse = kept
    return (inverse * (dy - dy.mean(-1, keepdims=True) - y * (dy * y).mean(-1, keepdims=True)),)


_normalized.defvjp(_normalized_forward, _normalized_backward)


@jax.custom_jvp
def _gelu(x: jax.Array) -> jax.Array:
    return nn.gelu(x)


@_gelu.defjvp
def _gelu_jvp(primals: Any, tangents: Any) -> Any:
    # The slope takes a tanh of its own: one shared with the value would be written to memory.
    x = primals[0].astype(jnp.float32)
    t = jnp.tanh(x * (GELU_LINEAR + GELU_CUBIC * x * x))
    slope = 0.5 * (1 + t) * (1 + x * (1 - t) * (GELU_LINEAR + 3 * GELU_CUBIC * x * x))
    return nn.gelu(primals[0]), tangents[0] * slope.astype(tangents[0].dtype)


def _dense(params: Tree, x_bsd: jax.Array) -> jax.Array:
    rows = x_bsd.reshape(-1, x_bsd.shape[-1])
    kernel = params["kernel"].reshape(rows.shape[-1], -1).astype(rows.dtype)
    out = rows @ kernel + params["bias"].reshape(1, -1).astype(rows.dtype)
    return out.reshape(*x_bsd.shape[:-1], -1)


def _layer_norm(params: Tree, x_bsd: jax.Array) -> jax.Array:
    scale, bias = (params[key].astype(jnp.float32)[None, None] for key in ("scale", "bias"))
    return (_normalized(x_bsd.astype(jnp.float32)) * scale + bias).astype(x_bsd.dtype)


@keeps_inputs_only
def _norm_dense(norm: Tree, dense: Tree, x_bsd: jax.Array) -> jax.Array:
    return _dense(dense, _layer_norm(norm, x_bsd))


@keeps_inputs_only
def _norm_qkv(norm: Tree, projections: list[Tree], x_bsd: jax.Array) -> jax.Array:
    fused = jax.tree.map(lambda *parts: jnp.stack(parts, -3), *projections)
    return _dense(fused, _layer_norm(norm, x_bsd))


@keeps_inputs_only
def _merge_heads(dense: Tree, context_bshd: jax.Array) -> jax.Array:
    return _dense(dense, context_bshd.reshape(*context_bshd.shape[:2], -1))


@dataclass(frozen=True)
class TunedBlock:
    """The two residual branches of a pre-norm transformer block."""

    heads: int
    rate: float
    causal: bool

    def attend(self, params: Tree, x_bsd: jax.Array, mask_bqk: Any, ctx: Context) -> jax.Array:
        """LayerNorm, attention, dropout."""
        weights = params["attention"]
        projections = [weights[name] for name in ("query", "key", "value")]
        qkv = _norm_qkv(params["attention_norm"], projections, x_bsd)
        axes = ("batch", "length", "heads", "head_dim")
        q, k, v = (
            checkpoint_name(nn.with_logical_constraint(part, axes), "qkv")
            for part in jnp.unstack(qkv.reshape(*x_bsd.shape[:2], 3, self.heads, -1), axis=2)
        )
        out_bsd = _merge_heads(weights["out"], attention(q, k, v, mask_bqk, self.causal))
        return self._dropout(checkpoint_name(out_bsd, "attn_out"), ctx, site=0)

    def feed_forward(self, params: Tree, x_bsd: jax.Array, _: Any, ctx: Context) -> jax.Array:
        """LayerNorm, dense, GELU, dropout, dense, dropout."""

        @keeps_inputs_only
        def project(dense: Tree, hidden_bsf: jax.Array, ctx: Context) -> jax.Array:
            return _dense(dense, dropout(_gelu(hidden_bsf), self.rate, ctx, site=1))

        hidden_bsf = _norm_dense(params["mlp_norm"], params["mlp_in"], x_bsd)
        hidden_bsf = nn.with_logical_constraint(hidden_bsf, ("batch", "length", "mlp"))
        out_bsd = project(params["mlp_out"], checkpoint_name(hidden_bsf, "mlp_in"), ctx)
        return self._dropout(checkpoint_name(out_bsd, "mlp_out"), ctx, site=2)

    def _dropout(self, x: jax.Array, ctx: Context, site: int) -> jax.Array:
        if not self.rate:
            return x
        # Dropout is linear, so its backward pass is itself and needs nothing of x.
        drop = jax.custom_vjp(lambda x, ctx: dropout(x, self.rate, ctx, site))
        drop.defvjp(
            lambda x, ctx: (dropout(x, self.rate, ctx, site), ctx),
            lambda ctx, dy: (dropout(dy, self.rate, ctx, site), None),
        )
        return drop(x, ctx)
