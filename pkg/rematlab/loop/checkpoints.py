"""Checkpoints through Orbax. Each is a folder with checksums, and exists whole or not at all."""

import json
import logging
import os
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.experimental import multihost_utils
from orbax.checkpoint._src.metadata.array_metadata_store import Store
from orbax.checkpoint._src.serialization import types as orbax_types

from rematlab import ranks
from rematlab.loop import checksums
from rematlab.results.ownership import check_folder, in_the_way
from rematlab.runtime.exhaustion import is_out_of_memory
from rematlab.runtime.files import names_in
from rematlab.spec.errors import InputError, quote
from rematlab.workload import Tree

# A checkpoint has the lowest version that can describe it, so that earlier releases open all that
# they would read rightly. These are the notes that need more than version 2.
_VERSION_OF_NOTE = {"base": 3, "tokenizer_version": 4}
CHECKPOINT_VERSION = max(_VERSION_OF_NOTE.values())
FOLDER = "checkpoints"
# The host holds so much of a state on its way to or from the disk, or one array if that is larger.
IN_FLIGHT_GB = 4
_NOTES = "_CHECKPOINT_METADATA"
_NAME = re.compile(r"step-(\d{8}|[1-9]\d{8,})")
# A checkpoint has this suffix while it is written or deleted.
_PARTIAL = ".rematlab-tmp"
# The same, with the suffixes of Orbax and of release 0.1.
_LEFTOVER = re.compile(
    rf"{_NAME.pattern}(?P<ours>\{_PARTIAL})?(\.orbax-checkpoint-tmp(-\d+)?|\.deleted)?"
)
# How TensorStore, whose errors are all ValueErrors, quotes the system's.
_ERRNO = re.compile(r"os_error_code='(\d+)'")
_ORBAX_ENTRY = re.compile(
    rf"{_NOTES}|_METADATA|_sharding|array_metadatas|commit_success\.txt|d|manifest\.ocdbt"
    r"|ocdbt\.process_\d+"
)


def path_of(run: Path, step: int) -> Path:
    """Where a step's checkpoint is."""
    return (run / FOLDER / f"step-{step:08d}").absolute()


def _entries(run: Path) -> dict[int, Path]:
    """Whatever has the name of a step's checkpoint."""
    matches = map(_NAME.fullmatch, names_in(run / FOLDER))
    return {int(match[1]): path_of(run, int(match[1])) for match in matches if match}


def _is_checkpoint(path: Path) -> bool:
    return not {_NOTES, "manifest.ocdbt"}.isdisjoint(names_in(path))


def steps_of(run: Path) -> list[int]:
    """The steps that have one, in order."""
    return sorted(step for step, path in _entries(run).items() if _is_checkpoint(path))


def check_free(run: Path, steps: range) -> None:
    """Refuse if something of the user's is where the checkpoint of one of these steps would be."""
    check_folder(run / FOLDER)
    for step, path in _entries(run).items():
        if step in steps:
            raise in_the_way(path)


def find(path: Path) -> Path:
    """A checkpoint's own folder, under any name, or the latest of a run's folder."""
    if _is_checkpoint(path):
        return path.absolute()
    if not (steps := steps_of(path)):
        raise InputError(f"{path}: holds no checkpoint. Name the folder of a training run")
    return path_of(path, steps[-1])


def key_of(path: jax.tree_util.KeyPath) -> str:
    """The name under which a leaf is stored."""
    return jax.tree_util.keystr(path, simple=True, separator=":").replace("/", ":")


def flat(tree: Tree) -> dict[str, Any]:
    """Leaves by path, so that the stored form does not depend on any library's classes."""
    return {key_of(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


class _InBatches(orbax_types.DefaultSerializationStatusCallback):
    """Orbax holds only arrays of a low priority to its limit on the bytes in flight."""

    def key_priority(self, _: jax.tree_util.KeyPath) -> orbax_types.TransferPriority:
        return orbax_types.TransferPriority.ASYNCHRONOUS_DEPRIORITIZED


def _saver() -> ocp.Checkpointer:
    """Left alone, Orbax copies the whole state to the host, and slices replicas on the device."""
    arrays = ocp.type_handlers.ArrayHandler(
        use_replica_parallel=False, array_metadata_store=Store(), callback=_InBatches()
    )
    handler = ocp.PyTreeCheckpointHandler(
        save_device_host_concurrent_gb=IN_FLIGHT_GB,
        type_handler_registry=ocp.type_handlers.create_type_handler_registry(
            (jax.Array, arrays), (np.ndarray, ocp.type_handlers.NumpyHandler())
        ),
    )
    return ocp.Checkpointer(handler)


def _restorer(shapes: Tree) -> ocp.Checkpointer:
    # Orbax refuses a read beyond its limit. It reads whole chunks, which may have a wider dtype.
    largest_gb = 8 * max((leaf.size for leaf in jax.tree.leaves(shapes)), default=0) // 10**9
    handler = ocp.PyTreeCheckpointHandler(restore_concurrent_gb=IN_FLIGHT_GB + largest_gb)
    return ocp.Checkpointer(handler)


def _is_news(record: logging.LogRecord) -> bool:
    """Orbax warns of the priority that `_InBatches` asks for, and logs the errors it raises."""
    return not (record.exc_info or str(record.msg).startswith("No prioritized params"))


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    """Has a write that fails raise an OSError, and give back the room that it took."""
    log = logging.getLogger("absl")
    log.addFilter(_is_news)
    try:
        yield
    except (OSError, ValueError) as error:
        quoted = _ERRNO.search(str(error))
        if not (number := int(quoted[1]) if quoted else getattr(error, "errno", None)):
            raise
        # Other ranks may still be writing. The next run removes what they leave.
        if jax.process_count() == 1:
            for leftover in filter(_is_leftover, list(path.parent.glob(f"{path.name}.*"))):
                shutil.rmtree(leftover, ignore_errors=True)
        raise OSError(number, os.strerror(number), str(path)) from error
    finally:
        log.removeFilter(_is_news)


def save(path: Path, tree: Tree, notes: dict[str, Any]) -> None:
    """Every rank calls this, and writes its own shards."""
    partial = path.with_suffix(_PARTIAL)
    version = max((_VERSION_OF_NOTE.get(key, 2) for key in notes), default=2)
    with _writing(path):
        with _saver() as checkpointer:
            all_notes = {"version": version} | notes
            checkpointer.save(partial, flat(tree), custom_metadata=all_notes, force=True)
        _wait_for_ranks()
        checksums.write(partial)
    _wait_for_ranks()
    if ranks.is_first():
        if os.path.lexists(path):
            raise in_the_way(path)
        partial.rename(path)
    _wait_for_ranks()


def _wait_for_ranks() -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("checkpoint")


def _stored_notes(path: Path) -> dict[str, Any]:
    return json.loads((path / _NOTES).read_bytes())["custom_metadata"]


def read_notes(path: Path) -> dict[str, Any]:
    """What was saved beside the arrays."""
    try:
        notes = _stored_notes(path)
        version = int(notes["version"])
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(
            f"{path}: unreadable ({error}). Move it away to use an earlier one"
        ) from None
    if version > CHECKPOINT_VERSION:
        raise InputError(f"{path}: version {version} is from a newer rematlab. Upgrade")
    if version != 1 or checksums.exist(path):
        checksums.verify(path, only=[_NOTES])
    return notes


def verify(path: Path) -> None:
    """Refuse a checkpoint that has changed since it was saved. Every rank calls this.

    One of version 1 has no checksums, and passes.
    """
    if checksums.exist(path):
        checksums.verify(path)
    # This refuses a later version that has lost its checksums.
    read_notes(path)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # TensorStore's errors have no common class.
        if is_out_of_memory(error):
            raise
        cause = str(error).splitlines()[0][:200]
        raise InputError(f"{path}: damaged, or of another model ({cause}). Use another") from None


def restore(path: Path, shapes: Tree) -> Tree:
    """Some or all of what was saved, in the shardings of `shapes`, whatever it had before."""
    verify(path)
    wanted = flat(shapes)
    how = ocp.checkpoint_utils.construct_restore_args(wanted)
    with _reading(path), _restorer(wanted) as checkpointer:
        found = checkpointer.restore(
            path, ocp.args.PyTreeRestore(wanted, restore_args=how, partial_restore=True)
        )
    for key, like in wanted.items():
        if not isinstance(found.get(key), jax.Array) or found[key].shape != like.shape:
            raise InputError(f"{path}: has no {key} of shape {like.shape}. Use the same model")
    return jax.tree.unflatten(jax.tree.structure(shapes), [found[key] for key in wanted])


def keys_of(path: Path) -> set[str]:
    """The names of the arrays that were saved."""
    with _reading(path), ocp.PyTreeCheckpointer() as checkpointer:
        return set(checkpointer.metadata(path).item_metadata.tree)


def read_all(path: Path, prefix: str = "") -> dict[str, np.ndarray]:
    """Every array whose name starts so, in this host's memory. A PRNG key comes as its data."""
    verify(path)
    keys = [key for key in keys_of(path) if key.startswith(prefix)]
    how = dict.fromkeys(keys, ocp.RestoreArgs(np.ndarray))
    wanted = ocp.args.PyTreeRestore(dict.fromkeys(keys, 0), how, partial_restore=True)
    with _reading(path), ocp.PyTreeCheckpointer() as checkpointer:
        return checkpointer.restore(path, wanted)


def check_match(path: Path, saved: dict[str, Any], now: dict[str, Any]) -> None:
    """Refuse to go on from a checkpoint of another run."""
    for key in saved:
        if saved[key] != now.get(key):
            raise InputError(
                f"{key}: is {quote(now.get(key))}, and was {quote(saved[key])} for {path}. Set it "
                "back, or start from those weights in a new folder with `init`"
            )


def _has_only_orbax_entries(path: Path) -> bool:
    return all(map(_ORBAX_ENTRY.fullmatch, names_in(path)))


def _is_ours(path: Path) -> bool:
    """Whether this is a checkpoint that a run saved, with nothing added."""
    if path.is_symlink():
        return False
    try:
        if not checksums.exist(path):
            notes = _stored_notes(path)
            return {"version", "identity"} <= set(notes) and _has_only_orbax_entries(path)
        checksums.verify(path, only=[_NOTES])
        saved = checksums.read(path)
    except (OSError, ValueError, LookupError, TypeError):
        return False
    entries = (e for e in names_in(path) if not checksums.LIST_NAME.fullmatch(e))
    return all(name in saved for entry in entries for name in checksums.files_in(path, entry))


def _is_leftover(path: Path) -> bool:
    match = _LEFTOVER.fullmatch(path.name)
    if not (match and path.suffix and path.is_dir()) or path.is_symlink():
        return False
    return bool(match["ours"]) or _has_only_orbax_entries(path)


def prune(run: Path, keep: Collection[int]) -> None:
    """Delete our other checkpoints, and what interrupted saves left. The user's files stay."""
    for path in filter(_is_leftover, list((run / FOLDER).glob("step-*"))):
        shutil.rmtree(path)
    for path in (path_of(run, step) for step in steps_of(run) if step not in keep):
        if _is_ours(path):
            shutil.rmtree(path.rename(path.with_suffix(_PARTIAL)))
