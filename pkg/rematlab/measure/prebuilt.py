"""A cell's compiled programs in one file, so that a timed round need not trace its model."""

import hashlib
import pickle
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import serialize_executable

from rematlab.measure import host
from rematlab.results import files


def path_of(cache: Path, folder: Path) -> Path:
    """Machine code is for one kind of processor, and a cluster may have several."""
    hardware = f"{host.processor()} {jax.devices()[0].device_kind}"
    return cache / f"{folder.name}-{hashlib.sha256(hardware.encode()).hexdigest()[:8]}-cache"


def save(path: Path, init: Any, sample: Any, step: Any) -> None:
    """Three executables: from a seed to a state, to a batch, and the step."""
    try:
        code = [serialize_executable.serialize(one)[0] for one in (init, sample, step)]
    except (ValueError, NotImplementedError, pickle.PicklingError, AttributeError, TypeError):
        return  # It calls back into Python, or holds large constants.
    with files.replacing(path) as scratch:
        counts = init.out_tree.num_leaves, sample.out_tree.num_leaves
        scratch.write_bytes(zlib.compress(pickle.dumps((code, counts)), 1))


def load(path: Path, devices: int) -> tuple[Any, list[Any], list[Any]] | None:
    """The step, a state and a batch, as flat lists; None if the file is missing or damaged."""
    try:
        code, (state_leaves, batch_leaves) = pickle.loads(zlib.decompress(path.read_bytes()))
    except (OSError, zlib.error):
        return None
    state, batch = [0] * state_leaves, [0] * batch_leaves
    forms = [((0,), state), ((), batch), ((state, batch), (state, {"loss": 0, "weight": 0}))]
    init, sample, step = (
        serialize_executable.deserialize_and_load(
            one,
            jax.tree.structure((inputs, {})),
            jax.tree.structure(outputs),
            execution_devices=jax.devices()[:devices],
        )
        for one, (inputs, outputs) in zip(code, forms, strict=True)
    )
    return step, *jax.block_until_ready((init(np.uint32(0)), sample()))
