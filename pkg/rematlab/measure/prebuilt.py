"""A cell's compiled programs in one file, so that a timed round need not trace its model."""

import hashlib
import pickle
import zlib
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import serialize_executable
from jax.stages import Compiled, Lowered

from rematlab.runtime import host
from rematlab.runtime.files import replacing
from rematlab.turns import CompiledTrainStep
from rematlab.workload import Tree


def _name(cache: Path, stem: str, *parts: str) -> Path:
    # Machine code is for one kind of processor, and a cluster may have several.
    text = " ".join((host.processor(), jax.devices()[0].device_kind, *parts))
    return cache / f"{stem}-{hashlib.sha256(text.encode()).hexdigest()[:16]}-cache"


def path_of(cache: Path, folder: Path) -> Path:
    """The file for a cell's folder."""
    return _name(cache, folder.name)


def discard(cache: Path, folder: Path) -> None:
    """Remove a cell's files, for any hardware."""
    for path in cache.glob(f"{folder.name}-*-cache"):
        path.unlink(missing_ok=True)


class _Saved(NamedTuple):
    """The code of three programs, and the form of what they take and give."""

    init: bytes
    sample: bytes
    step: bytes
    state_leaves: int
    batch_leaves: int
    metrics: list[str]


def _write(path: Path, content: bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(zlib.compress(content, 1))


def _read(path: Path) -> bytes | None:
    try:
        return zlib.decompress(path.read_bytes())
    except (OSError, zlib.error):
        return None


def _shared_code(cache: Path, lowered: Lowered) -> bytes:
    """Drawing weights is slow to compile, and the same under every plan."""
    path = _name(
        cache, "maker", lowered.as_text(), host.versions(), host.flags(), str(jax.device_count())
    )
    if (code := _read(path)) is None:
        _write(path, code := serialize_executable.serialize(lowered.compile())[0])
    return code


def save(path: Path, init: Lowered, sample: Lowered, step: Compiled) -> None:
    """Store the programs that make a state and a batch, and the step."""
    try:
        makers = [_shared_code(path.parent, lowered) for lowered in (init, sample)]
        code = serialize_executable.serialize(step)[0]
    except (ValueError, NotImplementedError, pickle.PicklingError, AttributeError, TypeError):
        return  # It calls back into Python, or holds large constants.
    leaves = [len(jax.tree.leaves(maker.out_info)) for maker in (init, sample)]
    _write(path, pickle.dumps((*makers, code, *leaves, list(step.out_info[1]))))


def load(path: Path, devices: int) -> CompiledTrainStep | None:
    """The step, which takes state and batch as flat lists; None for a missing or damaged file."""
    if (content := _read(path)) is None:
        return None
    saved = _Saved(*pickle.loads(content))
    state, batch = [0] * saved.state_leaves, [0] * saved.batch_leaves

    def loaded(code: bytes, inputs: Tree, outputs: Tree) -> Compiled:
        trees = jax.tree.structure((inputs, {})), jax.tree.structure(outputs)
        own = jax.devices()[:devices]
        return serialize_executable.deserialize_and_load(code, *trees, execution_devices=own)

    def inputs() -> tuple[Tree, Tree]:
        init, sample = loaded(saved.init, (0,), state), loaded(saved.sample, (), batch)
        return jax.block_until_ready((init(np.uint32(0)), sample()))

    metrics = dict.fromkeys(saved.metrics, 0)
    return CompiledTrainStep(loaded(saved.step, (state, batch), (state, metrics)), inputs)
