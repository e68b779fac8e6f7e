"""Which files each data set reads. No text is in two training sets, or trained on and evaluated."""

import glob
import os
import sysconfig
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from rematlab.spec.errors import InputError, located, quote
from rematlab.spec.paths import path_from
from rematlab.spec.training import STDLIB, DataSet, TrainConfig

COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")
# The formats whose files hold records with fields. Any other file is plain text.
FORMATS = {
    ".json": "json",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".jsonlines": "jsonl",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".pq": "parquet",
}
TEXT = "text"


def format_of(path: Path) -> str:
    """A value of FORMATS, or TEXT: by the name's ending, before that of a compression."""
    name = path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path
    return FORMATS.get(name.suffix.lower(), TEXT)


@dataclass(frozen=True)
class SetFiles:
    """The files of one data set, in an order that is the same everywhere.

    Attributes:
        sides: One list for `files`, or two for `source` and `target`.
        left_out: The files that it names, and that another set reads in its place.
    """

    data: DataSet
    sides: tuple[list[Path], ...]
    left_out: tuple[Path, ...] = ()

    @property
    def paths(self) -> list[Path]:
        """The files of all sides."""
        return [path for side in self.sides for path in side]


def _glob(pattern: str, folder: Path) -> list[Path]:
    # Unlike Path.glob, this leaves out hidden files and takes an absolute pattern.
    return sorted(folder / name for name in glob.glob(pattern, root_dir=folder, recursive=True))  # noqa: PTH207


def _matches(pattern: str, folder: Path) -> list[Path]:
    """The files that a name or a pattern gives. A folder gives all files below it."""
    if pattern.strip().lower() == STDLIB:
        return sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    literal = path_from(pattern, folder)
    exists = os.path.exists(literal)  # noqa: PTH110 - Path.exists raises for a very long name.
    found = [literal] if exists and pattern else _glob(str(path_from(pattern)), folder)
    paths = [path for path in found if path.is_file()]
    if not paths and pattern:
        paths = [path for inner in found for path in _glob("**", inner) if path.is_file()]
    if not paths:
        raise InputError(f"{quote(pattern)} matches no file in {folder}. Check the path")
    return paths


def _text_id(path: Path, data: DataSet) -> tuple[int, int, str]:
    """The same for two names of one file, unless they read different fields of it."""
    status = path.stat()
    field = "" if format_of(path) == TEXT else data.text_field.lower()
    return status.st_dev, status.st_ino, field


def _once(paths: Iterable[Path], data: DataSet) -> list[Path]:
    first: dict[tuple[int, int, str], Path] = {}
    for path in paths:
        first.setdefault(_text_id(path, data), path)
    return list(first.values())


def files_of(data: DataSet, folder: Path) -> SetFiles:
    """All the files that one set names, each once."""
    patterns = [data.files] if data.files else [(data.source or "",), (data.target or "",)]
    sides = (_once((p for one in side for p in _matches(one, folder)), data) for side in patterns)
    found = SetFiles(data, tuple(sides))
    if data.field and all(format_of(path) == TEXT for path in found.paths):
        raise InputError(
            f"field: {found.paths[0]} is plain text, which has no fields. Remove this key, or end "
            "the file's name in .json, .jsonl, .csv, .tsv or .parquet"
        )
    return found


def _without(files: SetFiles, owners: dict[tuple[int, int, str], str]) -> SetFiles:
    """The set, less the files that other sets own."""
    taken = {p: owners[key] for p in files.paths if (key := _text_id(p, files.data)) in owners}
    sides = tuple([path for path in side if path not in taken] for side in files.sides)
    if not all(sides):
        path, owner = next(iter(taken.items()))
        raise InputError(
            f"has no file of its own, since {owner} reads {path}. Name other files; `held_out` "
            "evaluates a part of a set, and `weight` repeats one"
        )
    return SetFiles(files.data, sides, tuple(taken))


def sets_of(config: TrainConfig) -> tuple[list[SetFiles], list[SetFiles]]:
    """The files of `data`, and of `eval_data`.

    A file that several sets name belongs to an evaluation set, or else to the smallest of them.
    """
    training: list[SetFiles] = []
    evaluation: list[SetFiles] = []
    for key, found in (("data", training), ("eval_data", evaluation)):
        for index, data in enumerate(getattr(config.training, key)):
            with located(f"{key}[{index}]"):
                found.append(files_of(data, config.folder))
    owners = {
        _text_id(path, files.data): f"eval_data[{index}]"
        for index, files in enumerate(evaluation)
        for path in files.paths
    }
    for index in sorted(range(len(training)), key=lambda index: len(training[index].paths)):
        with located(f"data[{index}]"):
            files = training[index] = _without(training[index], owners)
        # One side of a parallel corpus may go with several others, or be used in both directions.
        if files.data.files:
            owners |= {_text_id(path, files.data): f"data[{index}]" for path in files.paths}
    return training, evaluation
