"""Flax Linen, with its own attention and dropout. The grid's dtype reaches the layers."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from next_token import LAYERS, VOCAB, WIDTH, loss, sampler

import rematlab


class Block(nn.Module):
    dtype: str
    training: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        attention = nn.MultiHeadAttention(4, dtype=self.dtype)
        x += attention(nn.LayerNorm(dtype=self.dtype)(x), mask=nn.make_causal_mask(x[..., 0]))
        hidden = nn.gelu(nn.Dense(4 * WIDTH, dtype=self.dtype)(x))
        return x + nn.Dropout(0.1, deterministic=not self.training)(
            nn.Dense(WIDTH, dtype=self.dtype)(hidden)
        )


class Model(nn.Module):
    dtype: str

    def setup(self) -> None:
        self.table = nn.Embed(VOCAB, WIDTH, dtype=self.dtype)
        self.blocks = [Block(self.dtype) for _ in range(LAYERS)]

    def embed(self, tokens: jax.Array) -> jax.Array:
        return self.table(tokens)

    def logits(self, x: jax.Array) -> jax.Array:
        return self.table.attend(x).astype(jnp.float32)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.logits(x)


def workload(seq_len: int, dtype: str, training: bool) -> rematlab.Workload:
    model, block = Model(dtype), Block(dtype, training)
    return rematlab.from_model(
        init=lambda key: model.init(key, jnp.zeros((1, 1), int)),
        layers=lambda weights: [weights["params"][f"blocks_{i}"] for i in range(LAYERS)],
        embed=lambda weights, batch, _: (
            model.apply(weights, batch["tokens"], method="embed"),
            None,
        ),
        block=lambda layer, x, _, ctx: block.apply({"params": layer}, x, rngs=ctx.key()),
        head=lambda weights, x, batch, _: loss(model.apply(weights, x, method="logits"), batch),
        sample_batch=sampler(seq_len),
    )
