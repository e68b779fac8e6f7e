"""What comes before and after a transformer's blocks, for tokens and for images."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from rematlab.axes import from_table
from rematlab.kernels.lean import look_up, spread
from rematlab.kernels.tiles import soft_cap
from rematlab.models.ops import ACTIVATIONS
from rematlab.models.stock import dense, norm
from rematlab.spec.model import ModelSpec
from rematlab.workload import Tree

TABLE_STD = 0.02


class Ends(nn.Module):
    """The embedding and the logits."""

    spec: ModelSpec
    dtype: Any
    param_dtype: Any

    def _table(
        self, name: str, rows: Any, axis: str | None = None, width: int | None = None
    ) -> Any:
        init = nn.with_logical_partitioning(nn.initializers.normal(TABLE_STD), (axis, "embed"))
        return self.param(name, init, (rows, width or self.spec.width), self.param_dtype)

    def setup(self) -> None:
        spec, types = self.spec, {"dtype": self.dtype, "param_dtype": self.param_dtype}
        # A post-norm stack ends in a norm, so its one extra norm comes before it.
        self.norm = norm(spec, **types)
        if spec.positions == "learned":
            self.positions = self._table("positions", spec.max_positions)
        if spec.positions == "axial" and spec.axial_shape:
            half = spec.width // 2
            self.rows = self._table("rows", spec.axial_shape[0], width=spec.width - half)
            self.columns = self._table("columns", spec.axial_shape[1], width=half)
        if spec.token_types:
            self.token_types = self._table("token_types", spec.token_types)
        if spec.task == "classification":
            assert spec.classes
            self.patches = dense(spec.width, ("pixels", "embed"), **types)
            self.class_token = self._table("class_token", 1)
            self.classifier = dense(spec.classes, ("embed", "classes"), **types)
            return
        self.tokens = self._table("tokens", spec.vocab, "vocab")
        self.unembedding = (
            self.tokens if spec.tied else self._table("unembedding", spec.vocab, "vocab")
        )
        if spec.task == "masked_lm":
            self.transform = dense(spec.width, ("embed", "transform"), **types)
            self.transform_norm = norm(spec, **types)
            zeros = nn.with_logical_partitioning(nn.initializers.zeros, ("vocab",))
            self.logit_bias: Any = self.param("logit_bias", zeros, (spec.vocab,), self.param_dtype)

    def _patches(self, images_bhwc: jax.Array) -> jax.Array:
        size, (batch, side, _, channels) = self.spec.patch_size or 1, images_bhwc.shape
        count = side // size
        grid = images_bhwc.reshape(batch, count, size, count, size, channels).swapaxes(2, 3)
        x_bsd = self.patches(grid.reshape(batch, count * count, -1))
        first = jnp.broadcast_to(self.class_token[None], (batch, 1, self.spec.width))
        return jnp.concatenate([first.astype(x_bsd.dtype), x_bsd], 1)

    def embed(self, batch: Tree, first: int | jax.Array = 0) -> jax.Array:
        """The first block's input, for positions from `first` on."""
        spec = self.spec
        if spec.task == "classification":
            x_bsd = self._patches(batch["images"]).astype(jnp.float32)
        else:
            x_bsd = from_table(look_up(self.tokens, batch["tokens"]))
        if spec.scaled_embedding:
            x_bsd *= spec.width**0.5
        if spec.positions == "learned":
            x_bsd += spread(
                jax.lax.dynamic_slice_in_dim(self.positions, first, x_bsd.shape[1]), x_bsd
            )
        if spec.positions == "axial":
            row, column = jnp.divmod(first + jnp.arange(x_bsd.shape[1]), len(self.columns))
            x_bsd += jnp.concatenate([look_up(self.rows, row), look_up(self.columns, column)], -1)[
                None
            ]
        if spec.token_types:
            types_bs = batch.get("token_types", jnp.zeros(x_bsd.shape[:2], jnp.int32))
            x_bsd += from_table(look_up(self.token_types, types_bs))
        return (self.norm(x_bsd) if spec.post_norm else x_bsd).astype(self.dtype)

    def finish(self, x_bsd: jax.Array) -> jax.Array:
        """The last norm, unless the blocks end in one."""
        return x_bsd if self.spec.post_norm else self.norm(x_bsd)

    def logit_factors(self, x_bsd: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A language model's last hidden states, and the table that makes logits of them."""
        return self.finish(x_bsd), self.unembedding

    def logits(self, x_bsd: jax.Array) -> jax.Array:
        """`[batch, positions, vocab]`, or `[batch, classes]`."""
        spec = self.spec
        x = self.finish(x_bsd[:, 0] if spec.task == "classification" else x_bsd)
        if spec.task == "classification":
            return self.classifier(x)
        if spec.task == "masked_lm":
            x = self.transform_norm(ACTIVATIONS[spec.activation](self.transform(x)))
        logits_bsv = jnp.einsum("bsd,vd->bsv", x, self.unembedding.astype(self.dtype))
        if spec.task == "masked_lm":
            logits_bsv += spread(self.logit_bias, logits_bsv)
        if spec.logit_cap:
            logits_bsv = soft_cap(logits_bsv.astype(jnp.float32), spec.logit_cap)
        return nn.with_logical_constraint(logits_bsv, ("batch", "length", "vocab"))

    def __call__(self, _: jax.Array) -> jax.Array:
        """Touches every parameter, which creates it."""
        side = self.spec.patch_size or 1
        images = jnp.zeros((1, side, side, self.spec.channels))
        return self.logits(self.embed({"images": images, "tokens": jnp.zeros((1, 1), jnp.int32)}))
