"""The frozen weights under a run's adapters. A checkpoint holds only where they come from."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from rematlab.loop import checkpoints
from rematlab.models.frozen import is_whole_weight
from rematlab.models.hf_weights import Reader
from rematlab.models.loading import Read, loaded, unmarked, unused_line
from rematlab.remat.trees import floats, with_floats
from rematlab.spec.cell import Cell
from rematlab.spec.errors import InputError, located
from rematlab.spec.hub import is_hub_model, local_source
from rematlab.spec.model import ModelSpec
from rematlab.spec.paths import path_from
from rematlab.spec.training import TrainConfig
from rematlab.train.state import TrainState
from rematlab.train.step import TrainStep
from rematlab.workload import Tree

RANDOM = "random"


class Base(NamedTuple):
    """Where frozen weights come from.

    Attributes:
        source: `hf:NAME`, the absolute path of a whole model's checkpoint, or `random`.
        seed: Draws the random ones.
        init: The config's own words for the source.
        checksum: Of the weights that were read from it, once they have been.
    """

    source: str
    seed: int
    init: str | None
    checksum: int | None = None

    @property
    def has_moved(self) -> bool:
        """Whether the weights were in a folder that is no longer there."""
        path = Path(self.source.removeprefix("hf:"))
        return path.is_absolute() and not path.exists()

    @classmethod
    def of_checkpoint(cls, notes: dict[str, Any]) -> Self | None:
        """None if the checkpoint holds all of its weights."""
        return cls(**notes["base"]) if "base" in notes else None


def has_adapters(cell: Cell) -> bool:
    """Whether the cell's checkpoints leave out its frozen weights."""
    return isinstance(cell.model, ModelSpec) and bool(cell.model.lora_rank)


def trained_part(state: TrainState) -> TrainState:
    """A state, or its shapes, without the frozen weights."""
    return state.replace(params=floats(state.params))


def checkpoint_of(config: TrainConfig) -> Path | None:
    """The checkpoint that `init` names, if it names one."""
    init = config.training.init
    if not init or is_hub_model(init) or init.lower() == RANDOM:
        return None
    return checkpoints.find(path_from(init, config.folder))


def base_of(config: TrainConfig) -> Base:
    """By the config's `init`. Another run's adapters bring their own base."""
    init, source = config.training.init, RANDOM
    if init and is_hub_model(init):
        local = local_source(init, config.folder)
        source = f"hf:{local.resolve()}" if local else init.strip()
    elif path := checkpoint_of(config):
        if theirs := Base.of_checkpoint(checkpoints.read_notes(path)):
            return theirs._replace(init=init)
        source = str(path.resolve())
    return Base(source, config.training.seed, init)


def name_unused(path: Path, shapes: Tree, say: Callable[[str], None]) -> None:
    """Say which of a checkpoint's weights a model with these parameters does not take."""
    whole = jax.tree.leaves_with_path(shapes, is_leaf=is_whole_weight)
    keys = [*checkpoints.flat(shapes), *(checkpoints.key_of(place) for place, _ in whole)]
    taken = {f"params:{key}{mark}" for key in keys for mark in ("", ":value")}
    if unused := sorted(k for k in checkpoints.keys_of(path) - taken if k.startswith("params:")):
        say(unused_line(path, unused))


def _checkpoint_reader(path: Path, shapes: Tree) -> Read:
    arrays = checkpoints.read_all(checkpoints.find(path), "params:")
    weights = dict(jax.tree.leaves_with_path(shapes, is_leaf=is_whole_weight))

    def read(place: jax.tree_util.KeyPath, layer: int | None) -> np.ndarray:
        key, shape = f"params:{checkpoints.key_of(place)}", unmarked(weights[place]).shape
        # A weight that is frozen in the whole model too is stored under its mark.
        array = arrays.get(key, arrays.get(f"{key}:value"))
        if array is None or array.shape != shape:
            raise InputError(f"{path}: has no {key} of shape {shape}. Use the same model")
        return array if layer is None else array[layer]

    return read


def with_base(
    base: Base, step: TrainStep, adapters: Tree, say: Callable[[str], None] = print
) -> tuple[Tree, Base]:
    """All of a step's parameters, given its adapters; and the base with its checksum.

    The first time that a base is read, `say` is told of its weights that are left over.

    Raises:
        InputError: If the weights are no longer those that the checksum was taken of.
    """
    if base.source == RANDOM:
        return with_floats(step.init(base.seed).params, adapters), base
    shapes, checksum = step.state_shapes.params, 0

    def read(path: jax.tree_util.KeyPath, layer: int | None) -> np.ndarray:
        nonlocal checksum
        array = reader(path, layer)
        checksum = zlib.crc32(array.tobytes(), checksum)
        return array

    with located("the frozen weights"):
        if base.has_moved:
            raise InputError(
                f"{base.source} is gone. Put it back, or train one more step with its new place "
                "in `init`"
            )
        is_hub = is_hub_model(base.source)
        reader = (
            Reader(base.source, shapes) if is_hub else _checkpoint_reader(Path(base.source), shapes)
        )
        params = loaded(shapes, read)
        if base.checksum is None and isinstance(reader, Reader):
            reader.account_for_the_rest(say)
        elif base.checksum is None:
            name_unused(Path(base.source), shapes, say)
        elif base.checksum != checksum:
            raise InputError(
                f"{base.source} has other weights than these adapters were trained on. Name the "
                "earlier ones in `init`, as with hf:NAME@REVISION"
            )
    return with_floats(params, adapters), base._replace(checksum=checksum)


def first_adapters(step: TrainStep, seed: int) -> Tree:
    """Newly drawn. The compiler leaves out the draws of all other weights."""
    placement = jax.tree.map(lambda like: like.sharding, floats(step.state_shapes.params))
    on_device = jax.tree.map(lambda sharding: sharding.with_memory_kind("device"), placement)
    draw = jax.jit(
        lambda: floats(step.workload.init(jax.random.key(seed))), out_shardings=on_device
    )
    return jax.device_put(draw(), placement)
