"""Users' models, as they were written against the first release."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import rematlab

VOCAB, WIDTH = 257, 4


def sample_batch(key, size):
    ids = jax.random.randint(key, (size, 9), 0, VOCAB)
    return {"tokens": ids[:, :-1], "targets": ids[:, 1:]}


def loss(logits, batch):
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])
    return losses.sum(), losses.size


def init(key):
    table, *keys = jax.random.split(key, 3)
    layers = [{"mix": {"kernel": 0.3 * jax.random.normal(k, (WIDTH, WIDTH))}} for k in keys]
    return {"table": 0.3 * jax.random.normal(table, (VOCAB, WIDTH)), "layers": layers}


def plain():
    """Its optimizer needs all gradients at once."""
    return rematlab.from_model(
        init=init,
        layers=lambda model: model["layers"],
        embed=lambda model, batch, ctx: (model["table"][batch["tokens"]], None),
        block=lambda layer, x, shared, ctx: x + jnp.tanh(x @ layer["mix"]["kernel"]),
        head=lambda model, x, batch, ctx: loss(x @ model["table"].T, batch),
        sample_batch=sample_batch,
        optimizer=optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(0.05)),
    )


class Block(nnx.Module):
    def __init__(self, rngs):
        self.mix = nnx.LoRALinear(WIDTH, WIDTH, lora_rank=2, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)


class Net(nnx.Module):
    def __init__(self, rngs):
        self.table = nnx.Embed(VOCAB, WIDTH, rngs=rngs)
        self.blocks = nnx.List([Block(rngs) for _ in range(2)])
        self.readout = nnx.Embed(VOCAB, WIDTH, rngs=rngs)


def _of_net(init, **options):
    return rematlab.from_model(
        init=init,
        layers=lambda net: list(net.blocks),
        embed=lambda net, batch, ctx: (net.table(batch["tokens"]), None),
        block=lambda layer, x, shared, ctx: x + layer.dropout(jnp.tanh(layer.mix(x))),
        head=lambda net, x, batch, ctx: loss(net.readout.attend(x), batch),
        sample_batch=sample_batch,
        **options,
    )


def lora():
    """Most of it is frozen, and it has dropout of its own."""
    return _of_net(lambda key: Net(nnx.Rngs(key)), trainable=lambda path: "lora" in path)


def tied():
    """The first release untied its table, and gave every layer the same noise."""

    def init(key):
        net = Net(nnx.Rngs(key))
        net.readout = net.table
        return net

    return _of_net(init, optimizer=optax.chain(optax.add_noise(1e-6, 0.5, 0), optax.adam(0.05)))
