"""Flax NNX, fine-tuned with LoRA: only the adapters get gradients and optimizer state."""

import jax
from flax import nnx
from next_token import LAYERS, VOCAB, WIDTH, loss, sampler

import rematlab


class Block(nnx.Module):
    def __init__(self, rank: int, rngs: nnx.Rngs) -> None:
        self.up = nnx.LoRALinear(WIDTH, 4 * WIDTH, lora_rank=rank, rngs=rngs)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return x + self.dropout(self.down(nnx.gelu(self.up(x))))


class Model(nnx.Module):
    def __init__(self, rank: int, rngs: nnx.Rngs) -> None:
        self.table = nnx.Embed(VOCAB, WIDTH, rngs=rngs)
        self.blocks = nnx.List([Block(rank, rngs) for _ in range(LAYERS)])


def workload(seq_len: int, rank: int = 4) -> rematlab.Workload:
    return rematlab.from_model(
        init=lambda key: Model(rank, nnx.Rngs(key)),
        layers=lambda model: list(model.blocks),
        embed=lambda model, batch, ctx: (model.table(batch["tokens"]), None),
        block=lambda layer, x, shared, ctx: layer(x),
        head=lambda model, x, batch, ctx: loss(model.table.attend(x), batch),
        trainable=lambda path: "lora" in path,
        sample_batch=sampler(seq_len),
    )
