"""Lets a user's own call of cuDNN's attention be traced for a GPU that is not here.

JAX asks the local card and driver about that call while it traces, and XLA needs them to compile
it. So within `tracing_for` the blockwise kernel takes its place. Elsewhere the call is JAX's own.
"""

import math
from contextlib import AbstractContextManager
from typing import NoReturn

import jax
import jax.numpy as jnp

from rematlab.absent_platform import absent_platform
from rematlab.ir.scopes import STAND_IN_SCOPE
from rematlab.kernels.blockwise import opaque_attention
from rematlab.kernels.cudnn import max_head_dim
from rematlab.kernels.hardware import traced_hardware
from rematlab.kernels.tiles import Pattern
from rematlab.spec.errors import Unsupported
from rematlab.upstream.cudnn import MaskType, Replacement

_OR_XLA = 'or use implementation="xla"'


def _beyond_stand_in(what: str) -> Unsupported:
    return Unsupported(
        f"cuDNN attention: what stands in for it on an absent GPU does not take {what}. "
        f"Measure on the card itself, with `target: local`, {_OR_XLA}"
    )


def _check_the_card_would_run(q: jax.Array) -> None:
    """JAX's own conditions, which it can check only on the card."""
    hardware = traced_hardware()
    card, widest = hardware.kind or f"a {hardware.platform}", max_head_dim(hardware, backward=False)
    if not widest:
        fault = f"{card} has no such kernel. Choose an NVIDIA card from Ampere on"
    elif q.dtype not in (jnp.bfloat16, jnp.float16):
        fault = f"does not take {q.dtype}. Compute in bfloat16 or float16"
    elif q.shape[3] > widest or q.shape[3] % 8:
        fault = f"does not take heads of {q.shape[3]} on {card}. Use a multiple of 8 up to {widest}"
    else:
        return
    raise Unsupported(f"cuDNN attention: {fault}, {_OR_XLA}")


def _forward_only(out: jax.Array, fault: str) -> jax.Array:
    """Refuses a gradient. A forward pass alone, such as a model's `init`, has fewer conditions."""

    def refuse(out: jax.Array) -> NoReturn:
        raise Unsupported(f"cuDNN attention: {fault}, {_OR_XLA}")

    identity = jax.custom_vjp(lambda out: out)
    identity.defvjp(refuse, lambda _, d_out: (d_out,))
    return identity(out)


def _stand_in(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    *,
    mask: jax.Array | None = None,
    q_seqlen: jax.Array | None = None,
    kv_seqlen: jax.Array | None = None,
    scale: float = 1.0,
    mask_type: MaskType = MaskType.NO_MASK,
    sliding_window_length: int | None = None,
    qkv_layout: str = "BTNH",
    seed: int = 0,
    **others: object,
) -> jax.Array:
    """Takes the arguments of JAX's wrapper of cuDNN that are not at their defaults."""
    del seed  # Only dropout uses it.
    heads_first = qkv_layout.upper() in ("BNTH", "BNSH")
    q, k, v = (x.swapaxes(1, 2) if heads_first else x for x in (query, key, value))
    _check_the_card_would_run(q)
    pattern = Pattern("CAUSAL" in mask_type.name, sliding_window_length)
    refused = dict.fromkeys((f"`{name}`" for name in others), True) | {
        "ALiBi": mask_type.name == "ALIBI",
        "a window without `is_causal`": pattern.window and not pattern.causal,
        "`is_causal` with more or fewer keys than queries": pattern.causal
        and q.shape[1] != k.shape[1],
        "a `mask` that is not boolean": mask is not None and mask.dtype != bool,
        "a `mask` for each head": mask is not None and math.prod(mask.shape[-3:-2]) > 1,
    }
    if what := next((what for what, applies in refused.items() if applies), None):
        raise _beyond_stand_in(what)
    if "PADDING" not in mask_type.name:
        q_seqlen = kv_seqlen = None
    with jax.named_scope(STAND_IN_SCOPE):
        # The kernel scales by the root of the head's width.
        if not math.isclose(factor := float(scale) * q.shape[3] ** 0.5, 1):
            q *= factor
        mask_bqk = None if mask is None else _whole_mask(mask, q, k, pattern)
        out = opaque_attention(q, k, v, pattern, mask_bqk, kv_seqlen)
        if q_seqlen is not None:
            out = jnp.where((jnp.arange(q.shape[1]) < q_seqlen[:, None])[..., None, None], out, 0)
        if q.shape[1] % 2 or k.shape[1] % 2:
            out = _forward_only(out, "JAX cannot differentiate it at an odd length. Pad by one")
        hardware = traced_hardware()
        if q.shape[3] > (widest := max_head_dim(hardware)):
            fault = f"has no backward pass for heads of {q.shape[3]} on {hardware.kind}"
            out = _forward_only(out, f"{fault}. Use up to {widest}")
        return out.swapaxes(1, 2) if heads_first else out


def _whole_mask(mask: jax.Array, q: jax.Array, k: jax.Array, pattern: Pattern) -> jax.Array:
    """A given mask and the pattern's together, as `[batch or 1, queries, keys]`."""
    lengths = q.shape[1], k.shape[1]
    if mask.shape[-2:] != lengths:
        raise Unsupported(
            f"cuDNN attention: does not broadcast a mask of shape {list(mask.shape)}. Give it "
            f"{lengths[0]} rows and {lengths[1]} columns, {_OR_XLA}"
        )
    mask_bqk = mask.reshape(-1, *lengths)
    if pattern.causal:
        mask_bqk &= jnp.tri(*lengths, dtype=bool)
    if pattern.window:
        mask_bqk &= ~jnp.tri(*lengths, k=-pattern.window, dtype=bool)
    return mask_bqk


def _refuse_other_call() -> NoReturn:
    raise _beyond_stand_in("this call, but only `jax.nn.dot_product_attention`")


def replacing_cudnn() -> AbstractContextManager[None]:
    """Within this, a trace for absent hardware gets the stand-in in place of cuDNN's attention."""
    return _REPLACEMENT.in_place()


_REPLACEMENT = Replacement(_stand_in, _refuse_other_call, lambda: bool(absent_platform()))
