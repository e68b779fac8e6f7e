"""Equinox. Its blocks treat each position alone, and saying so allows `mlp_chunks`."""

import equinox as eqx
import jax
from next_token import LAYERS, VOCAB, WIDTH, loss, sampler

import rematlab


class Model(eqx.Module):
    table: jax.Array
    blocks: list[eqx.nn.MLP]

    def __init__(self, key: jax.Array) -> None:
        table, *keys = jax.random.split(key, LAYERS + 1)
        self.table = 0.1 * jax.random.normal(table, (VOCAB, WIDTH))
        self.blocks = [eqx.nn.MLP(WIDTH, WIDTH, 4 * WIDTH, 1, jax.nn.gelu, key=k) for k in keys]


def workload(seq_len: int) -> rematlab.Workload:
    return rematlab.from_model(
        init=Model,
        layers=lambda net: net.blocks,
        block=rematlab.Positionwise(lambda mlp, x, *_: x + jax.vmap(jax.vmap(mlp))(x)),
        embed=lambda net, batch, ctx: (net.table[batch["tokens"]], None),
        head=lambda net, x, batch, ctx: loss(x @ net.table.T, batch),
        positionwise_head=True,
        sample_batch=sampler(seq_len),
    )
