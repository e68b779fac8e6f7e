"""Attention on an NVIDIA GPU, by cuDNN's fused kernel.

Arrays are `[batch, positions, heads, head_dim]`.
"""

import functools
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from rematlab.kernels.hardware import HOPPER, Hardware
from rematlab.kernels.per_device import Shares
from rematlab.kernels.tiles import Pattern
from rematlab.runtime.exhaustion import is_out_of_memory

AMPERE = (8, 0)


def max_head_dim(hardware: Hardware, *, backward: bool = True) -> int:
    """The widest head that cuDNN takes on this hardware; 0 if it has no such kernel.

    JAX allows 256 from Hopper on, but cuDNN has a backward pass that wide only on Hopper itself.
    """
    if hardware.capability < AMPERE:
        return 0
    is_wide = hardware.capability[0] == HOPPER[0] if backward else hardware.capability >= HOPPER
    return 256 if is_wide else 128


def cudnn_takes(
    q: jax.Array, k: jax.Array, v: jax.Array, pattern: Pattern, hardware: Hardware
) -> bool:
    """Whether cuDNN is known to have a kernel for this problem. Its dropout is not ours."""
    return (
        q.dtype in (jnp.bfloat16, jnp.float16)
        and not (pattern.rate or pattern.cap)
        and q.shape[3] == v.shape[3] <= max_head_dim(hardware)
        and q.shape[3] % 8 == 0
        # Its backward pass refuses a single position.
        and min(q.shape[1], k.shape[1]) > 1
    )


@functools.cache
def _compiles(
    q: jax.ShapeDtypeStruct, k: jax.ShapeDtypeStruct, pattern: Pattern, hardware: Hardware
) -> bool:
    def both_passes(q: jax.Array, k: jax.Array, v: jax.Array) -> Any:
        out, pullback = jax.vjp(functools.partial(cudnn_attention, pattern=pattern), q, k, v)
        return out, pullback(out)

    # Another thread is outside the caller's trace and mesh.
    with ThreadPoolExecutor(1) as pool:
        error = pool.submit(lambda: jax.jit(both_passes).lower(q, k, k).compile()).exception()
    if error is None or is_out_of_memory(error):
        return True
    reason = str(error).strip().partition("\n")[0]
    warnings.warn(
        f"cuDNN refuses heads of {q.shape[3]} at {q.shape[1]} positions on {hardware.kind}, so "
        f"attention takes the slower blockwise kernel: {reason}",
        stacklevel=1,
    )
    return False


def cudnn_compiles(q: jax.Array, k: jax.Array, pattern: Pattern, hardware: Hardware) -> bool:
    """Whether the cuDNN that is installed builds both passes for the card that is here.

    That depends on its version, and it would refuse only when the whole step is compiled.
    """
    one_example = (jax.ShapeDtypeStruct((1, *x.shape[1:]), x.dtype) for x in (q, k))
    return _compiles(*one_example, pattern, hardware)


def cudnn_attention(q: jax.Array, k: jax.Array, v: jax.Array, pattern: Pattern) -> jax.Array:
    """Attention on a problem that `cudnn_takes`."""
    queries, keys = q.shape[1], k.shape[1]
    sees_padding = keys % 2 and not (pattern.causal and queries <= keys)

    def kernel(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        return jax.nn.dot_product_attention(
            q,
            k,
            v,
            implementation="cudnn",
            is_causal=pattern.causal,
            local_window_size=(pattern.window - 1, 0) if pattern.window else None,
            key_value_seq_lengths=jnp.full(len(k), keys, jnp.int32) if sees_padding else None,
        )

    shares = Shares.of(q)
    mapped = shares.mapped(kernel, shares.spec(), shares.spec())
    inputs = q, shares.with_enough_heads(k), shares.with_enough_heads(v)
    return with_named_residuals(mapped)(*map(_padded_to_even, inputs))[:, :queries]


def _padded_to_even(x: jax.Array) -> jax.Array:
    """JAX refuses to differentiate cuDNN's attention at an odd length, even without a bias."""
    return jnp.pad(x, ((0, 0), (0, 1), (0, 0), (0, 0))) if x.shape[1] % 2 else x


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

    wrapped = jax.custom_vjp(lambda q, k, v: checkpoint_name(kernel(q, k, v), "context"))
    wrapped.defvjp(forward, lambda pullback, d_out: pullback(d_out))
    return wrapped
