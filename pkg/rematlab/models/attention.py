"""Attention that never holds a seq × seq matrix, and picks the kernel for the job.

All arrays here are `[batch, positions, heads, head_dim]`. The output and the softmax statistics are
both named `context`, inside the forward rule, so that saving the name skips the forward pass.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from rematlab.models import masked, strips
from rematlab.models.tiles import Rows


def attention(
    q: jax.Array, k: jax.Array, v: jax.Array, mask_bqk: jax.Array | None, causal: bool
) -> jax.Array:
    """Softmax attention under a given mask, a causal one, or none."""
    if mask_bqk is None and cudnn_applies(jax.devices()[0], q.dtype, q.shape[1], q.shape[3]):
        kernel = functools.partial(
            jax.nn.dot_product_attention, is_causal=causal, implementation="cudnn"
        )
        return with_named_residuals(kernel)(q, k, v)
    if mask_bqk is not None:
        # Flax gives a query that may see nothing the mean of the values: equal scores do the same.
        q = jnp.where(mask_bqk.any(-1)[:, :, None, None], q, 0)
    return _blockwise(q, k, v, mask_bqk, causal)


def cudnn_applies(device: Any, dtype: Any, length: int, head_dim: int) -> bool:
    """Whether cuDNN's fused attention takes this problem on every GPU from Ampere on."""
    return (
        device.platform == "gpu"
        and "nvidia" in device.device_kind.lower()
        and float(device.compute_capability) >= 8
        and dtype in (jnp.bfloat16, jnp.float16)
        and head_dim <= 128
        and head_dim % 8 == 0
        and length % 2 == 0
    )


def with_named_residuals(kernel: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Names `context` whatever a library's kernel keeps for its backward pass, but its inputs."""

    def forward(*inputs: jax.Array) -> Any:
        out, pullback = jax.vjp(kernel, *inputs)
        named = checkpoint_name(out, "context")

        def name(leaf: jax.Array) -> jax.Array:
            if any(leaf is x for x in inputs):
                return leaf
            return named if leaf is out else checkpoint_name(leaf, "context")

        return named, jax.tree.map(name, pullback)

    wrapped = jax.custom_vjp(lambda q, k, v: kernel(q, k, v))
    wrapped.defvjp(forward, lambda pullback, d_out: pullback(d_out))
    return wrapped


def _swap(x: jax.Array) -> jax.Array:
    return x.swapaxes(1, 2)


def _forward(q: jax.Array, k: jax.Array, v: jax.Array, mask: Any, causal: bool) -> Any:
    inputs = _swap(q * q.shape[-1] ** -0.5), _swap(k), _swap(v)
    out, lse = strips.forward(*inputs, causal) if mask is None else masked.forward(*inputs, mask)
    out, lse = checkpoint_name(_swap(out), "context"), checkpoint_name(lse[..., 0], "context")
    return out, (q, k, v, mask, out, lse)


def _backward(causal: bool, kept: Any, d_out: jax.Array) -> Any:
    q, k, v, mask, out, lse = kept
    scale = q.shape[-1] ** -0.5
    delta = (out.astype(jnp.float32) * d_out.astype(jnp.float32)).sum(-1, keepdims=True)
    inputs = Rows(_swap(q * scale), _swap(d_out), lse[..., None], _swap(delta)), _swap(k), _swap(v)
    dq, dk, dv = (
        strips.backward(*inputs, causal) if mask is None else masked.backward(*inputs, mask)
    )
    return *(_swap(x).astype(q.dtype) for x in (dq * scale, dk, dv)), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def _blockwise(q: jax.Array, k: jax.Array, v: jax.Array, mask: Any, causal: bool) -> jax.Array:
    return _forward(q, k, v, mask, causal)[0]


_blockwise.defvjp(_forward, _backward)
