"""Lets one trace of a block serve layers whose attention differs.

The layer's index picks its values from a table, and its kernel through a `switch`. So the layers
stay one stack in one loop: compile time does not grow with depth, and a plan counts real layers.
"""

from collections import Counter
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from rematlab.ir.scopes import branches_run
from rematlab.spec.model import LayerKind, ModelSpec


def of_layer(
    spec: ModelSpec, layer: ArrayLike, value: Callable[[LayerKind], np.ndarray | np.generic]
) -> jax.Array:
    """A value that follows from a layer's kind. It is a constant if all layers agree."""
    table = np.stack([value(kind) for kind in spec.layer_kinds])
    if (table == table[0]).all():
        return jnp.asarray(table[0])
    return jnp.asarray(table)[jnp.asarray(layer) % len(table)]


def by_window(
    spec: ModelSpec, layer: ArrayLike, length: int, kernel: Callable[[int | None], jax.Array]
) -> jax.Array:
    """`kernel(window)` for the layer's own window, or None if that covers the whole `length`."""

    def window_of(kind: LayerKind) -> int | None:
        return kind.window if kind.window and kind.window < length else None

    kinds = spec.layer_kinds
    counts = Counter(window_of(kinds[index % len(kinds)]) for index in range(spec.layers))
    windows = list(counts)
    if len(windows) == 1:
        return kernel(windows[0])
    branch = of_layer(spec, layer, lambda kind: np.int32(windows.index(window_of(kind))))
    with branches_run(list(counts.values())):
        return jax.lax.switch(branch, [lambda one=one: kernel(one) for one in windows])


def causal_mask(spec: ModelSpec, layer: ArrayLike, queries: jax.Array, keys: int) -> jax.Array:
    """`[1, queries, keys]`: which keys a layer's queries at these positions see."""
    ages = queries[:, None] - jnp.arange(keys)[None]
    if not spec.window:
        return (ages >= 0)[None]
    window = of_layer(spec, layer, lambda kind: np.int32(kind.window or keys))
    return ((ages >= 0) & (ages < window))[None]
