"""A graph network, which computes a message on each of many edges."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

import rematlab

LAYERS, WIDTH, EDGES_PER_NODE, BATCH = 3, 128, 32, 524_288
optimizer = optax.adam(1e-3)


def received(weights: dict, x: jax.Array, senders: jax.Array, receivers: jax.Array) -> jax.Array:
    ends = jnp.concatenate([x[senders], x[receivers]], -1)
    messages = jax.nn.silu(jax.nn.silu(ends @ weights["first"]) @ weights["second"])
    return jax.ops.segment_sum(messages, receivers, len(x))


def loss_fn(params: list, graph: dict, received: Callable = received) -> jax.Array:
    x = graph["nodes"]
    for weights in params:
        total = received(weights, x, *graph["edges"]) / EDGES_PER_NODE
        x += jnp.tanh(total @ weights["update"])
    return jnp.mean((x[:, 0] - graph["targets"]) ** 2)


def train_step(state: tuple, graph: dict, loss_fn: Callable = loss_fn) -> tuple[tuple, jax.Array]:
    params, moments = state
    loss, grads = jax.value_and_grad(loss_fn)(params, graph)
    updates, moments = optimizer.update(grads, moments)
    return (optax.apply_updates(params, updates), moments), loss


def make_args(key: jax.Array, edge_count: int) -> tuple[tuple, dict]:
    keys, node_count = iter(jax.random.split(key, 3 * LAYERS + 3)), edge_count // EDGES_PER_NODE
    rows = {"first": 2 * WIDTH, "second": WIDTH, "update": WIDTH}
    params = [
        {name: jax.random.normal(next(keys), (n, WIDTH)) / n**0.5 for name, n in rows.items()}
        for _ in range(LAYERS)
    ]
    graph = {
        "nodes": jax.random.normal(next(keys), (node_count, WIDTH)),
        "edges": jax.random.randint(next(keys), (2, edge_count), 0, node_count),
        "targets": jax.random.normal(next(keys), (node_count,)),
    }
    return (params, optimizer.init(params)), graph


if __name__ == "__main__":
    step = rematlab.jit(train_step, budget="500MiB", donate_argnums=0)
    state, graph = make_args(jax.random.key(0), BATCH)
    for _ in range(3):
        state, loss = step(state, graph)
        print(f"loss {loss:.4f}")
