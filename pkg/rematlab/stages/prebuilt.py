"""A cell's compiled programs in one file, so that a timed round need not trace its model."""

import hashlib
import pickle
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import serialize_executable

from rematlab.results import files
from rematlab.runtime import host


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


def _write(path: Path, value: Any) -> None:
    with files.replacing(path) as scratch:
        scratch.write_bytes(zlib.compress(pickle.dumps(value), 1))


def _read(path: Path) -> Any:
    try:
        return pickle.loads(zlib.decompress(path.read_bytes()))
    except (OSError, zlib.error):
        return None


def _shared_code(cache: Path, lowered: Any) -> bytes:
    """Drawing weights is slow to compile, and the same under every plan."""
    path = _name(
        cache, "maker", lowered.as_text(), host.versions(), host.flags(), str(jax.device_count())
    )
    if (code := _read(path)) is None:
        _write(path, code := serialize_executable.serialize(lowered.compile())[0])
    return code


def save(path: Path, init: Any, sample: Any, step: Any) -> None:
    """The lowered programs that make a state and a batch, and the compiled step."""
    try:
        code = [_shared_code(path.parent, lowered) for lowered in (init, sample)]
        code.append(serialize_executable.serialize(step)[0])
    except (ValueError, NotImplementedError, pickle.PicklingError, AttributeError, TypeError):
        return  # It calls back into Python, or holds large constants.
    _write(path, (code, [one.out_tree.num_leaves for one in (init, sample)]))


def load(path: Path, devices: int) -> tuple[Any, list[Any], list[Any]] | None:
    """The step, a state and a batch, as flat lists; None if the file is missing or damaged."""
    if (saved := _read(path)) is None:
        return None
    code, (state, batch) = saved[0], ([0] * leaves for leaves in saved[1])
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
