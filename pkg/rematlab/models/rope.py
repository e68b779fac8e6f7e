"""Rotary position encoding (Su et al. 2021), pairing feature i with feature i + head_dim / 2."""

import jax
import jax.numpy as jnp
import numpy as np

from rematlab.spec.model import ModelSpec


def frequencies(spec: ModelSpec) -> np.ndarray:
    """Radians per position, for each pair of features."""
    plain = spec.rope_theta ** -(np.arange(0, spec.key_width, 2) / spec.key_width)
    scaling = spec.rope_scaling
    if scaling is None:
        return plain
    unscaled_share = np.zeros_like(plain)
    if scaling.original_positions:
        turns = scaling.original_positions * plain / (2 * np.pi)
        unscaled_share = np.interp(
            turns, [scaling.low_freq_factor, scaling.high_freq_factor], [0, 1]
        )
    return plain * (unscaled_share + (1 - unscaled_share) / scaling.factor)


def rotate(x_bshd: jax.Array, spec: ModelSpec, first: int | jax.Array = 0) -> jax.Array:
    """Queries or keys from position `first` on, rotated if the model uses rope."""
    if spec.positions != "rope":
        return x_bshd
    positions = (first + jnp.arange(x_bshd.shape[1])).astype(jnp.float32)
    angles = (positions[:, None] * frequencies(spec).astype(np.float32)[None])[None, :, None]
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    a, b = jnp.split(x_bshd.astype(jnp.float32), 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x_bshd.dtype)
