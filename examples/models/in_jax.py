"""Plain JAX: layers in a Python list, no names, and an Optax chain of its own."""

import jax
import optax
from next_token import LAYERS, VOCAB, WIDTH, loss, sampler

import rematlab


def init(key: jax.Array) -> dict:
    table, *keys = jax.random.split(key, LAYERS + 1)
    pairs = (0.05 * jax.random.normal(key, (2, WIDTH, 4 * WIDTH)) for key in keys)
    layers = [{"up": up, "down": down.T} for up, down in pairs]
    return {"table": 0.1 * jax.random.normal(table, (VOCAB, WIDTH)), "layers": layers}


def workload(seq_len: int) -> rematlab.Workload:
    return rematlab.from_model(
        init=init,
        layers=lambda model: model["layers"],
        embed=lambda model, batch, ctx: (model["table"][batch["tokens"]], None),
        block=lambda layer, x, shared, ctx: x + jax.nn.gelu(x @ layer["up"]) @ layer["down"],
        head=lambda model, x, batch, ctx: loss(x @ model["table"].T, batch),
        sample_batch=sampler(seq_len),
        optimizer=optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-4)),
    )
