"""The transformer block from stock Flax layers. It defines the parameters, and is the baseline."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from rematlab.models.dropout import dropout
from rematlab.workload import Context


def dense(features: int, axes: tuple[str, str], **options: Any) -> nn.Dense:
    """A stock dense layer with logical axes."""
    return nn.Dense(
        features,
        kernel_init=nn.with_logical_partitioning(nn.initializers.lecun_normal(), axes),
        bias_init=nn.with_logical_partitioning(nn.initializers.zeros, axes[1:]),
        **options,
    )


def layer_norm(**options: Any) -> nn.LayerNorm:
    """A stock LayerNorm with logical axes."""
    return nn.LayerNorm(
        scale_init=nn.with_logical_partitioning(nn.initializers.ones, ("embed",)),
        bias_init=nn.with_logical_partitioning(nn.initializers.zeros, ("embed",)),
        **options,
    )


def _named_attention(
    query: jax.Array, key: jax.Array, value: jax.Array, mask: jax.Array | None = None
) -> jax.Array:
    axes = ("batch", "length", "heads", "head_dim")
    q, k, v = (
        checkpoint_name(nn.with_logical_constraint(part, axes), "qkv")
        for part in (query, key, value)
    )
    return checkpoint_name(nn.dot_product_attention(q, k, v, mask=mask), "context")


class ReferenceBlock(nn.Module):
    """The two residual branches of a pre-norm transformer block."""

    width: int
    mlp: int
    heads: int
    rate: float
    causal: bool
    dtype: Any
    param_dtype: Any

    def setup(self) -> None:
        types = {"dtype": self.dtype, "param_dtype": self.param_dtype}
        init = nn.initializers

        def logical(initializer: Any, axes: tuple[str, ...]) -> Any:
            # To check shapes, DenseGeneral reruns its initializers on flattened kernels, which the
            # axes do not fit once a mesh is set.
            if not self.is_initializing():
                return initializer
            return nn.with_logical_partitioning(initializer, axes)

        self.attention_norm = layer_norm(**types)
        self.attention = nn.MultiHeadDotProductAttention(
            self.heads,
            kernel_init=logical(init.lecun_normal(), ("embed", "heads", "head_dim")),
            bias_init=logical(init.zeros, ("heads", "head_dim")),
            out_kernel_init=logical(init.lecun_normal(), ("heads", "head_dim", "embed")),
            out_bias_init=logical(init.zeros, ("embed",)),
            attention_fn=_named_attention,
            **types,
        )
        self.mlp_norm = layer_norm(**types)
        self.mlp_in = dense(self.mlp, ("embed", "mlp"), **types)
        self.mlp_out = dense(self.width, ("mlp", "embed"), **types)

    def attend(self, x_bsd: jax.Array, mask_bqk: jax.Array | None, ctx: Context) -> jax.Array:
        """LayerNorm, attention, dropout."""
        if self.causal:
            mask_bqk = jnp.tri(x_bsd.shape[1], dtype=bool)[None]
        mask_bhqk = None if mask_bqk is None else mask_bqk[:, None]
        out_bsd = self.attention(self.attention_norm(x_bsd), mask=mask_bhqk)
        return dropout(checkpoint_name(out_bsd, "attn_out"), self.rate, ctx, site=0)

    def feed_forward(self, x_bsd: jax.Array, ctx: Context) -> jax.Array:
        """LayerNorm, dense, GELU, dropout, dense, dropout."""
        hidden_bsf = self.mlp_in(self.mlp_norm(x_bsd))
        hidden_bsf = nn.with_logical_constraint(hidden_bsf, ("batch", "length", "mlp"))
        hidden_bsf = dropout(nn.gelu(checkpoint_name(hidden_bsf, "mlp_in")), self.rate, ctx, site=1)
        return dropout(checkpoint_name(self.mlp_out(hidden_bsf), "mlp_out"), self.rate, ctx, site=2)

    def __call__(self, x_bsd: jax.Array) -> jax.Array:
        """Both branches, which is what creates every parameter."""
        return self.feed_forward(self.attend(x_bsd, None, Context()), Context())
