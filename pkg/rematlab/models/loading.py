"""Puts weights on the devices as they are read, in the dtype and the shards that they keep."""

from collections.abc import Callable, Iterable, Sequence

import jax
import numpy as np

from rematlab.models.frozen import ADAPTERS, Quantized, is_whole_weight, names_along, quantized
from rematlab.spec.units import count_of
from rematlab.workload import Frozen, Tree

Read = Callable[[jax.tree_util.KeyPath, int | None], np.ndarray]
"""`read(path, layer)` gives one weight of `outer`, or one layer's in a stack, in its shape."""
Index = tuple[slice, ...]


def _key(index: Index) -> tuple[tuple[int | None, int | None], ...]:
    return tuple((part.start, part.stop) for part in index)


class _Shards:
    """This process's shards of one array, on the host until they are filled."""

    def __init__(self, like: jax.ShapeDtypeStruct) -> None:
        self._like, shape = like, like.shape
        indices: Iterable[Index | None] = [(slice(None),) * len(shape)]
        if like.sharding:
            indices = like.sharding.addressable_devices_indices_map(shape).values()
            shape = like.sharding.shard_shape(shape)
        self._indices = {_key(index): index for index in indices if index}
        self._arrays = {key: np.empty(shape, like.dtype) for key in self._indices}

    def fill(self, layer: int | None, values: np.ndarray) -> None:
        for key, index in self._indices.items():
            if layer is None:
                self._arrays[key][...] = values[index]
            else:
                self._arrays[key][layer] = values[index[1:]]

    def placed(self) -> jax.Array | np.ndarray:
        like = self._like
        if not like.sharding:
            return next(iter(self._arrays.values()))
        return jax.make_array_from_callback(
            like.shape, like.sharding, lambda index: self._arrays[_key(index or ())]
        )


def unmarked(weight: Tree) -> jax.ShapeDtypeStruct | Quantized:
    """One weight without any `Frozen` mark. Its `shape` is that of the plain array."""
    return weight.value if isinstance(weight, Frozen) else weight


def unused_line(source: object, names: Sequence[str]) -> str:
    """What a run says of stored weights that its model has no part for."""
    count, some = count_of(len(names), "tensor"), ", ".join(dict.fromkeys([names[0], names[-1]]))
    return f"init: left out {count} of {source} that the model has no part for, such as {some}."


def loaded(shapes: Tree, read: Read) -> Tree:
    """Parameters like `shapes`, whose adapters are left as shapes.

    The host holds one layer's tensor, and its own shards of one stacked weight. Shapes without a
    sharding give NumPy arrays.
    """

    def one(path: jax.tree_util.KeyPath, weight: Tree) -> Tree:
        if names_along(path)[-1] in ADAPTERS:
            return weight
        like, (leaves, structure) = unmarked(weight), jax.tree.flatten(weight)
        shards = list(map(_Shards, leaves))
        for layer in range(like.shape[0]) if names_along(path)[0] == "stacks" else [None]:
            values: Tree = read(path, layer)
            if isinstance(like, Quantized):
                values = quantized(values, "int4" if like.values.dtype == np.uint8 else "int8")
            for own, array in zip(shards, jax.tree.leaves(values), strict=True):
                own.fill(layer, array)
        return jax.block_until_ready(
            jax.tree.unflatten(structure, [one.placed() for one in shards])
        )

    return jax.tree.map_with_path(one, shapes, is_leaf=is_whole_weight)
