"""A checksum for each file of a checkpoint, since Orbax restores damaged arrays without a word.

Sums of files hold whatever dtype and sharding a leaf is restored in. Each rank sums the files that
it wrote, and lists them in a file of its own.
"""

import json
import re
import zlib
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax

from rematlab import ranks
from rematlab.runtime.files import names_in, write_text
from rematlab.spec.errors import InputError

VERSION = 1
LIST_NAME = re.compile(r"checksums-\d+\.json")
_OF_A_RANK = re.compile(r"ocdbt\.process_(\d+)")
_BLOCK_BYTES = 2**20


def _list_path(folder: Path, rank: int) -> Path:
    return folder / f"checksums-{rank}.json"


def _crc32(path: Path) -> int | None:
    """None for a file that is missing."""
    total = 0
    try:
        with path.open("rb") as file:
            while block := file.read(_BLOCK_BYTES):
                total = zlib.crc32(block, total)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
        return None
    return total


def _sums(folder: Path, names: list[str]) -> dict[str, int | None]:
    with ThreadPoolExecutor() as pool:
        return dict(zip(names, pool.map(_crc32, (folder / name for name in names)), strict=True))


def files_in(folder: Path, entry: str) -> list[str]:
    """The files at or below one entry of a folder, relative to the folder."""
    paths = [folder / entry, *(folder / entry).rglob("*")]
    return [str(path.relative_to(folder)) for path in paths if not path.is_dir()]


def _writer_of(entry: str) -> int:
    match = _OF_A_RANK.fullmatch(entry)
    return int(match[1]) if match else 0


def write(folder: Path) -> None:
    """Every rank calls this, once all of the checkpoint's other files are written."""
    rank = jax.process_index()
    entries = [e for e in names_in(folder) if e[0] != "." and not LIST_NAME.fullmatch(e)]
    own = sorted(name for e in entries if _writer_of(e) == rank for name in files_in(folder, e))
    listed = {"version": VERSION, "ranks": jax.process_count(), "crc32": _sums(folder, own)}
    write_text(_list_path(folder, rank), json.dumps(listed))


def exist(folder: Path) -> bool:
    """Whether a checkpoint has checksums, as one of version 1 does not."""
    return any(map(LIST_NAME.fullmatch, names_in(folder)))


def _damaged(folder: Path, name: str) -> InputError:
    return InputError(
        f"{folder}: damaged: {name} is missing, or not as it was saved. Move the checkpoint away "
        "to use an earlier one"
    )


def read(folder: Path) -> dict[str, int]:
    """The sum that each file had when it was saved."""
    sums: dict[str, int] = {}
    rank, count = 0, 1
    while rank < count:
        path = _list_path(folder, rank)
        try:
            listed = json.loads(path.read_bytes())
            count = listed["ranks"] if rank == 0 else count
            # The checkpoint's own version says whether a newer release wrote it.
            is_whole = listed["version"] == VERSION and listed["ranks"] == count > rank
            sums |= listed["crc32"]
        except (FileNotFoundError, ValueError, LookupError, TypeError):
            is_whole = False
        if not is_whole:
            raise _damaged(folder, path.name)
        rank += 1
    return sums


def verify(folder: Path, only: Collection[str] | None = None) -> None:
    """Refuse a checkpoint whose files have changed.

    Args:
        folder: The checkpoint's.
        only: The files for this process to check. With None every rank must call this, and they
            share all files among them.
    """
    saved = read(folder)
    names = sorted(saved if only is None else only)
    own = names[jax.process_index() :: jax.process_count()] if only is None else names
    found = _sums(folder, own)
    place = max((names.index(name) for name in own if found[name] != saved.get(name)), default=-1)
    if only is None:
        place = int(ranks.largest(place))
    if place >= 0:
        raise _damaged(folder, names[place])
