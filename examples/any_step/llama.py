"""Llama 3 8B in Linen, with plain attention and whole logits, planned for 8 absent H100s."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import NamedSharding, P

import rematlab

LAYERS, WIDTH, MLP, HEADS, KV_HEADS, VOCAB = 32, 4096, 14_336, 32, 8, 128_256
DEVICES, TOKENS = 8, 32_768
mesh = jax.sharding.Mesh(np.array(rematlab.target_devices("h100", DEVICES)), "devices")
optimizer = optax.adamw(3e-4)


def by_sequence(x: jax.Array) -> jax.Array:
    return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, P("devices")))


def dense(features: int, x: jax.Array) -> jax.Array:
    return by_sequence(nn.Dense(features, use_bias=False, dtype=jnp.bfloat16)(x))


def rotated(x: jax.Array) -> jax.Array:
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] / 500_000.0 ** (jnp.arange(half) / half)
    first, second, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(
        x.dtype
    )


def attention(x: jax.Array) -> jax.Array:
    size = WIDTH // HEADS
    q, k, v = (
        dense(n * size, x).reshape(*x.shape[:2], n, size) for n in (HEADS, KV_HEADS, KV_HEADS)
    )
    q, k, v = rotated(q), *(jnp.repeat(one, HEADS // KV_HEADS, 2) for one in (rotated(k), v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k).astype(jnp.float32) / size**0.5
    weights = jax.nn.softmax(jnp.where(jnp.tri(x.shape[1], dtype=bool), scores, -jnp.inf))
    return dense(WIDTH, jnp.einsum("bhqk,bkhd->bqhd", weights.astype(v.dtype), v).reshape(x.shape))


class Block(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, _: None) -> tuple[jax.Array, None]:
        x += attention(nn.RMSNorm(dtype=jnp.bfloat16)(x))
        y = nn.RMSNorm(dtype=jnp.bfloat16)(x)
        return x + dense(WIDTH, nn.silu(dense(MLP, y)) * dense(MLP, y)), None


class Llama(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = by_sequence(nn.Embed(VOCAB, WIDTH, dtype=jnp.bfloat16)(tokens))
        stack = nn.scan(Block, {"params": 0}, split_rngs={"params": True}, length=LAYERS)
        x, _ = stack()(x, None)
        logits = dense(VOCAB, nn.RMSNorm(dtype=jnp.bfloat16)(x))
        return logits.astype(jnp.float32)


def loss_fn(params: dict, tokens: jax.Array) -> jax.Array:
    logits = Llama().apply(params, tokens)
    return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.roll(tokens, -1, 1)).mean()


def train_step(state: tuple, tokens: jax.Array) -> tuple[tuple, jax.Array]:
    params, moments = state
    loss, grads = jax.value_and_grad(rematlab.checkpoint(loss_fn))(params, tokens)
    updates, moments = optimizer.update(grads, moments, params)
    return (optax.apply_updates(params, updates), moments), loss


def sharded(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    """FSDP: each matrix is split along its rows."""
    spec = P(*[None] * (x.ndim - 2), "devices") if x.size >= WIDTH * WIDTH else P()
    return x.update(sharding=NamedSharding(mesh, spec))


if __name__ == "__main__":
    tokens = jax.ShapeDtypeStruct(
        (DEVICES, TOKENS), jnp.int32, sharding=NamedSharding(mesh, P("devices"))
    )
    params = jax.eval_shape(Llama().init, jax.random.key(0), tokens)
    state = jax.tree.map(sharded, (params, jax.eval_shape(optimizer.init, params)))
    print(rematlab.jit(train_step, donate_argnums=0).plan(state, tokens, target="h100"))
