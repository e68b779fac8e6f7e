"""Attention in plain JAX that never holds a seq × seq matrix. It takes any problem, anywhere.

Arrays are `[batch, positions, heads, head_dim]`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from rematlab.kernels import masked, strips
from rematlab.kernels.tiles import Pattern, Rows


class _Given(NamedTuple):
    """The arrays that say which pairs count, beside the pattern. Only sinks have a gradient."""

    mask_bqk: jax.Array | None = None
    bits: jax.Array | None = None
    key_counts: jax.Array | None = None
    sinks_h: jax.Array | None = None


def blockwise_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    pattern: Pattern,
    mask_bqk: jax.Array | None = None,
    bits: jax.Array | None = None,
    sinks_h: jax.Array | None = None,
) -> jax.Array:
    """Softmax attention under a given mask, or else the pattern's. `bits` seeds the dropout."""
    given = _Given(mask_bqk, bits, sinks_h=None if sinks_h is None else sinks_h.astype(jnp.float32))
    return _named(pattern, _level_if_blind(q, mask_bqk), k, v, given)


def opaque_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    pattern: Pattern,
    mask_bqk: jax.Array | None = None,
    key_counts: jax.Array | None = None,
) -> jax.Array:
    """The same attention as a library's kernel looks to a policy: with no names and no matmuls.

    Args:
        key_counts: For each example, how many of its keys are not padding.
    """
    return _opaque(pattern, _level_if_blind(q, mask_bqk), k, v, _Given(mask_bqk, None, key_counts))


def _level_if_blind(q: jax.Array, mask_bqk: jax.Array | None) -> jax.Array:
    """Flax gives a query that may see nothing the mean of the values: equal scores do the same."""
    return q if mask_bqk is None else jnp.where(mask_bqk.any(-1)[:, :, None, None], q, 0)


def _swap(x: jax.Array) -> jax.Array:
    return x.swapaxes(1, 2)


def _for_each_query_head(q: jax.Array, k: jax.Array, v: jax.Array) -> list[jax.Array]:
    group = q.shape[2] // k.shape[2]
    return [_swap(x if group == 1 else jnp.repeat(x, group, axis=2)) for x in (k, v)]


def _rows(q: jax.Array, given: _Given) -> Rows:
    counts = given.key_counts
    if counts is not None:
        counts = jnp.broadcast_to(counts[:, None, None, None], (len(q), 1, q.shape[1], 1))
    return Rows(_swap(q * q.shape[-1] ** -0.5), given.bits, key_counts=counts)


def _forward(
    pattern: Pattern, q: jax.Array, k: jax.Array, v: jax.Array, given: _Given
) -> tuple[jax.Array, jax.Array]:
    """The output, and the log of each softmax's sum."""
    rows, (keys, values) = _rows(q, given), _for_each_query_head(q, k, v)
    if given.mask_bqk is None:
        out, lse = strips.forward(rows, keys, values, pattern)
    else:
        out, lse = masked.forward(rows, keys, values, given.mask_bqk, pattern)
    if given.sinks_h is not None:
        # A sink is a key whose value is zero, so it only adds to the softmax's sum.
        with_sinks = jnp.logaddexp(lse, given.sinks_h[None, :, None, None])
        out, lse = (out * jnp.exp(lse - with_sinks)).astype(out.dtype), with_sinks
    return _swap(out), lse[..., 0]


def _backward(pattern: Pattern, kept: Any, d_out: jax.Array) -> Any:
    q, k, v, given, out, lse = kept
    delta = (out.astype(jnp.float32) * d_out.astype(jnp.float32)).sum(-1, keepdims=True)
    rows = _rows(q, given)._replace(d_out=_swap(d_out), lse=lse[..., None], delta=_swap(delta))
    keys, values = _for_each_query_head(q, k, v)
    if given.mask_bqk is None:
        dq, dk, dv = strips.backward(rows, keys, values, pattern)
    else:
        dq, dk, dv = masked.backward(rows, keys, values, given.mask_bqk, pattern)
    if q.shape[2] > k.shape[2]:
        dk, dv = (x.reshape(len(x), k.shape[2], -1, *x.shape[2:]).sum(2) for x in (dk, dv))
    d_given = None
    if given.sinks_h is not None:
        weights_bhq = jnp.exp(given.sinks_h[None, :, None] - lse)
        d_given = _Given(sinks_h=-(weights_bhq * rows.delta[..., 0]).sum((0, 2)))
    return *(_swap(x).astype(q.dtype) for x in (dq * q.shape[-1] ** -0.5, dk, dv)), d_given


def _named_forward(pattern: Pattern, *inputs: Any) -> Any:
    out, lse = (checkpoint_name(x, "context") for x in _forward(pattern, *inputs))
    return out, (*inputs, out, lse)


def _opaque_forward(pattern: Pattern, *inputs: Any) -> Any:
    # A policy does not look inside a function with a derivative of its own.
    sealed = jax.custom_jvp(functools.partial(_forward, pattern))
    sealed.defjvp(functools.partial(jax.jvp, functools.partial(_forward, pattern)))
    out, lse = sealed(*inputs)
    return out, (*inputs, out, lse)


def _with_backward(forward: Callable[..., Any]) -> Callable[..., jax.Array]:
    def kernel(
        pattern: Pattern, q: jax.Array, k: jax.Array, v: jax.Array, given: _Given
    ) -> jax.Array:
        return forward(pattern, q, k, v, given)[0]

    differentiable = jax.custom_vjp(kernel, nondiff_argnums=(0,))
    differentiable.defvjp(forward, _backward)
    return differentiable


_named, _opaque = _with_backward(_named_forward), _with_backward(_opaque_forward)
