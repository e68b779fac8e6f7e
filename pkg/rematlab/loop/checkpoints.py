"""Checkpoints through Orbax. Each is a folder that exists whole or not at all."""

import re
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from rematlab.spec.errors import InputError, quote
from rematlab.workload import Tree

CHECKPOINT_VERSION = 1
FOLDER = "checkpoints"
_NAME = re.compile(r"step-(\d+)")


def path_of(run: Path, step: int) -> Path:
    """Where a step's checkpoint is."""
    return (run / FOLDER / f"step-{step:08d}").absolute()


def steps_of(run: Path) -> list[int]:
    """The steps that have one, in order."""
    matches = (_NAME.fullmatch(path.name) for path in (run / FOLDER).glob("step-*"))
    return sorted(int(match[1]) for match in matches if match)


def find(path: Path) -> Path:
    """A checkpoint's own folder, or the latest of a run's folder."""
    if _NAME.fullmatch(path.name) and path.is_dir():
        return path.absolute()
    if not (steps := steps_of(path)):
        raise InputError(f"{path}: holds no checkpoint. Name the folder of a training run")
    return path_of(path, steps[-1])


def _flat(tree: Tree) -> dict[str, Any]:
    """Leaves by path, so that the stored form does not depend on any library's classes."""
    leaves = jax.tree.leaves_with_path(tree)
    return {
        jax.tree_util.keystr(path, simple=True, separator=":").replace("/", ":"): x
        for path, x in leaves
    }


def save(path: Path, tree: Tree, notes: dict[str, Any]) -> None:
    """Every rank calls this, and writes its own shards."""
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(
            path, _flat(tree), custom_metadata={"version": CHECKPOINT_VERSION} | notes
        )


def read_notes(path: Path) -> dict[str, Any]:
    """What was saved beside the arrays."""
    try:
        with ocp.StandardCheckpointer() as checkpointer:
            notes: Any = checkpointer.metadata(path).custom_metadata
        version = notes["version"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path}: unreadable ({error}). Move it away to use an earlier one"
        ) from None
    if version > CHECKPOINT_VERSION:
        raise InputError(f"{path}: version {version} is from a newer rematlab. Upgrade")
    return notes


def restore(path: Path, shapes: Tree) -> Tree:
    """Some or all of what was saved, in the shardings of `shapes`, whatever it had before."""
    wanted = _flat(shapes)
    how = ocp.checkpoint_utils.construct_restore_args(wanted)
    try:
        with ocp.PyTreeCheckpointer() as checkpointer:
            found = checkpointer.restore(
                path, ocp.args.PyTreeRestore(wanted, restore_args=how, partial_restore=True)
            )
    except Exception as error:  # TensorStore's errors have no common class.
        cause = str(error).splitlines()[0][:200]
        raise InputError(f"{path}: damaged, or of another model ({cause}). Use another") from None
    for key, like in wanted.items():
        if not isinstance(found.get(key), jax.Array) or found[key].shape != like.shape:
            raise InputError(f"{path}: has no {key} of shape {like.shape}. Use the same model")
    return jax.tree.unflatten(jax.tree.structure(shapes), [found[key] for key in wanted])


def check_match(path: Path, saved: dict[str, Any], now: dict[str, Any]) -> None:
    """Refuse to go on from a checkpoint of another run."""
    for key in saved:
        if saved[key] != now.get(key):
            raise InputError(
                f"{key}: is {quote(now.get(key))}, and was {quote(saved[key])} for {path}. Set it "
                "back, or start from those weights in a new folder with `init`"
            )


def prune(run: Path, keep: Collection[int]) -> None:
    """Delete all other checkpoints, and what interrupted saves left."""
    for step in steps_of(run):
        if step not in keep:
            path_of(run, step).rename(path_of(run, step).with_suffix(".deleted"))
    for path in (run / FOLDER).glob("step-*.*"):
        shutil.rmtree(path)
