"""Norms, activations, dropout and cross-entropy that keep little for their backward pass."""

import functools
import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from rematlab.workload import Context, Tree

GELU_LINEAR = math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR


def keeps_inputs_only(function: Callable[..., Any]) -> Callable[..., Any]:
    """Redoes a function's elementwise work in the backward pass. A last matmul is not redone."""
    # A nested jax.checkpoint would do the same, but hide the matmul from the plan's own policy.
    wrapped = jax.custom_vjp(function)
    wrapped.defvjp(
        lambda *inputs: (function(*inputs), inputs),
        lambda inputs, d_out: jax.vjp(function, *inputs)[1](d_out),
    )
    return wrapped


def spread(params: jax.Array, like: jax.Array) -> jax.Array:
    """Parameters in the shape and dtype of an activation. Their gradient is summed in float32."""
    return jnp.broadcast_to(params.astype(jnp.float32), like.shape).astype(like.dtype)


@jax.custom_jvp
def look_up(table: jax.Array, ids: jax.Array) -> jax.Array:
    """A table's rows, in float32. The gradients of a row's many uses are summed in float32 too."""
    return jnp.take(table, ids, axis=0, mode="clip").astype(jnp.float32)


look_up.defjvps(
    lambda d_table, _, __, ids: jnp.take(d_table.astype(jnp.float32), ids, axis=0, mode="clip"),
    None,
)


def _standardize(x: jax.Array, centered: bool, epsilon: float) -> Any:
    mean = x.mean(-1, keepdims=True) if centered else 0
    inverse = jax.lax.rsqrt(jnp.maximum((x * x).mean(-1, keepdims=True) - mean**2, 0) + epsilon)
    y = (x - mean) * inverse
    return y, (y, inverse)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _normalized(x: jax.Array, centered: bool, epsilon: float) -> jax.Array:
    return _standardize(x, centered, epsilon)[0]


def _normalized_backward(centered: bool, _: float, kept: Any, dy: jax.Array) -> tuple[jax.Array]:
    y, inverse = kept
    mean = dy.mean(-1, keepdims=True) if centered else 0
    return (inverse * (dy - mean - y * (dy * y).mean(-1, keepdims=True)),)


_normalized.defvjp(_standardize, _normalized_backward)


def norm(params: Tree, x: jax.Array, centered: bool, epsilon: float) -> jax.Array:
    """LayerNorm if `centered`, or else RMSNorm, over the last axis."""
    wide = {k: jax.lax.broadcast_to_rank(p.astype(jnp.float32), x.ndim) for k, p in params.items()}
    y = _normalized(x.astype(jnp.float32), centered, epsilon) * wide["scale"]
    return (y + wide["bias"] if "bias" in wide else y).astype(x.dtype)


@jax.custom_jvp
def gelu_tanh(x: jax.Array) -> jax.Array:
    """GELU in its tanh form."""
    return nn.gelu(x)


@gelu_tanh.defjvp
def _gelu_jvp(primals: Any, tangents: Any) -> Any:
    # The slope takes a tanh of its own: one shared with the value would be written to memory.
    x = primals[0].astype(jnp.float32)
    t = jnp.tanh(x * (GELU_LINEAR + GELU_CUBIC * x * x))
    slope = 0.5 * (1 + t) * (1 + x * (1 - t) * (GELU_LINEAR + 3 * GELU_CUBIC * x * x))
    return nn.gelu(primals[0]), tangents[0] * slope.astype(tangents[0].dtype)


def maskless(
    dropout: Callable[[jax.Array, Context], jax.Array], x: jax.Array, ctx: Context
) -> jax.Array:
    """Dropout is linear, so its backward pass is itself and needs neither x nor the mask."""
    drop = jax.custom_vjp(dropout)
    drop.defvjp(lambda x, ctx: (dropout(x, ctx), ctx), lambda ctx, dy: (dropout(dy, ctx), None))
    return drop(x, ctx)


def _is_label(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return (
        jax.lax.broadcasted_iota(labels.dtype, logits.shape, logits.ndim - 1) == labels[..., None]
    )


def _cross_entropy_forward(logits: jax.Array, labels: jax.Array) -> Any:
    top = logits.max(-1).astype(jnp.float32)
    lse = top + jnp.log(jnp.exp(logits.astype(jnp.float32) - top[..., None]).sum(-1))
    picked = jnp.where(_is_label(logits, labels), logits, 0).sum(-1, dtype=jnp.float32)
    return lse - picked, (logits, labels, lse)


def _cross_entropy_backward(kept: Any, d_loss: jax.Array) -> Any:
    # Past the barrier, the compiler cannot share a float32 copy of the logits between the passes.
    logits, labels, lse = jax.lax.optimization_barrier(kept)
    chances = jnp.exp(logits.astype(jnp.float32) - lse[..., None])
    slopes = jnp.where(_is_label(logits, labels), chances - 1, chances)
    return (slopes * d_loss[..., None]).astype(logits.dtype), None


@jax.custom_vjp
def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """In float32, while only the logits in their own dtype are ever held."""
    return _cross_entropy_forward(logits, labels)[0]


cross_entropy.defvjp(_cross_entropy_forward, _cross_entropy_backward)
