"""The three Pallas kernels inside JAX's splash attention, which JAX offers only as one whole.

Checked on JAX 0.10.2, 0.11.2, 0.12.1 and 0.12.2.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


class Kernels:
    """The kernels for one example, whose arrays are `[heads, positions, head_dim]`.

    The backward kernels take q, k and v, the log of each softmax's sum, the output's gradient, and
    the sum of that times the output.

    Args:
        fetch: For each step of the grid, the block to fetch.
        is_live: For each step, whether the mask leaves any of that block.
        blocks: The queries and the keys of a step, and the keys that it multiplies at once.
        allowed: The mask, as a function of the positions of queries and of keys.
        cap: The soft cap on the scores.
    """

    def __init__(
        self,
        fetch: np.ndarray,
        is_live: np.ndarray,
        *,
        queries: int,
        blocks: tuple[int, int, int],
        allowed: Callable[[jax.Array, jax.Array], jax.Array] | None,
        cap: float | None,
        interpret: bool,
    ) -> None:
        # Importing Pallas is slow, and only a TPU needs it.
        from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel

        self._library: Any = splash_attention_kernel
        self._blocks = blocks
        # Small integers, since scalar memory is scarce.
        self._mask = self._library.mask_info_lib.MaskInfo(
            data_next=jnp.asarray(fetch[None].astype(np.int16)),
            mask_next=None,
            block_mask=jnp.asarray(is_live[None].astype(np.int8)),
            partial_mask_blocks=None,
            q_sequence=jnp.arange(queries, dtype=jnp.int32) if allowed else None,
        )
        self._options = {
            "is_mqa": False,
            "mask_value": self._library.DEFAULT_MASK_VALUE,
            "mask_function": allowed,
            "attn_logits_soft_cap": cap,
            "interpret": interpret,
        }

    def forward(self, *qkv: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The output, and the log of each softmax's sum."""
        out, (lse,) = self._library._splash_attention_forward(
            self._mask,
            *qkv,
            segment_ids=None,
            sinks=None,
            block_sizes=self._library.BlockSizes(*self._blocks),
            residual_checkpoint_name=None,
            save_residuals=True,
            **self._options,
        )
        return out, lse

    def dq(self, *inputs: jax.Array) -> jax.Array:
        """The gradient of the queries."""
        return self._backward(self._library._splash_attention_bwd_dq, inputs)

    def dk_and_dv(self, *inputs: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The gradients of the keys and of the values."""
        own = {"bkv_compute": self._blocks[2], "use_fused_bwd_kernel": False}
        return self._backward(self._library._splash_attention_bwd_dkv, inputs, **own)[1:]

    def _backward(self, kernel: Callable[..., Any], inputs: tuple[Any, ...], **own: Any) -> Any:
        layout = self._library.QKVLayout.HEAD_DIM_MINOR
        own |= dict.fromkeys(("q_layout", "k_layout", "v_layout"), layout) | self._options
        own |= {"bq": self._blocks[0], "bkv": self._blocks[1], "mask_info": self._mask}
        # It has no segment ids and no sinks.
        return kernel(*inputs[:3], None, None, *inputs[3:], **own)
