"""Attention that never holds a seq × seq matrix, and picks the kernel for the job.

All arrays here are `[batch, positions, heads, head_dim]`. In every kernel the output and softmax
statistics are both named `context`, so that saving the name skips the forward pass.
"""

import jax
import jax.numpy as jnp

from rematlab.ir.scopes import BLOCKWISE_SCOPE, STAND_IN_SCOPE
from rematlab.kernels.blockwise import blockwise_attention
from rematlab.kernels.cudnn import cudnn_attention, cudnn_compiles, cudnn_takes
from rematlab.kernels.hardware import traced_hardware
from rematlab.kernels.splash import splash_attention, splash_takes
from rematlab.kernels.tiles import Pattern


def attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    pattern: Pattern,
    mask_bqk: jax.Array | None = None,
    bits: jax.Array | None = None,
    sinks_h: jax.Array | None = None,
) -> jax.Array:
    """Softmax attention under a given mask, or else the pattern's. Queries may share key heads.

    Args:
        bits: They seed the pattern's dropout.
        sinks_h: For each head, the score of one more key, whose value is zero.
    """
    hardware, is_plain = traced_hardware(), mask_bqk is None and sinks_h is None
    if is_plain and hardware.platform == "tpu" and splash_takes(q, k, v, pattern):
        return splash_attention(q, k, v, pattern, hardware.kind)
    missing = q.shape[3] - v.shape[3]
    fits_cudnn = is_plain and missing >= 0 and cudnn_takes(q, k, k, pattern, hardware)
    fits_cudnn = fits_cudnn and (hardware.is_absent or cudnn_compiles(q, k, pattern, hardware))
    if fits_cudnn and missing:
        # Latent attention has narrower values than keys, and cuDNN takes only equal widths.
        padded = jnp.pad(v, ((0, 0), (0, 0), (0, 0), (0, missing)))
        return attention(q, k, padded, pattern)[..., :-missing]
    if fits_cudnn and not hardware.is_absent:
        return cudnn_attention(q, k, v, pattern)
    with jax.named_scope(STAND_IN_SCOPE if fits_cudnn else BLOCKWISE_SCOPE):
        return blockwise_attention(q, k, v, pattern, mask_bqk, bits, sinks_h)
