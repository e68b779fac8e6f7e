"""Reads a data set's files as documents, or as pairs."""

import glob
import json
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from rematlab.spec.errors import InputError, located, quote
from rematlab.spec.training import STDLIB, DataSet
from rematlab.spec.yaml_text import read_text

# Tokens are held in memory.
MAX_SET_BYTES = 2**31
_JSON_LINES = (".jsonl", ".ndjson")


def _matches(pattern: str, folder: Path) -> list[Path]:
    if pattern.strip().lower() == STDLIB:
        return sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    literal = folder / Path(pattern).expanduser()
    if literal.is_file():
        return [literal]
    found = glob.glob(str(Path(pattern).expanduser()), root_dir=folder, recursive=True)  # noqa: PTH207
    paths = sorted(path for name in found if (path := folder / name).is_file())
    if not paths:
        raise InputError(f"{quote(pattern)} matches no file in {folder}. Check the path")
    return paths


def paths_of(data: DataSet, folder: Path) -> list[Path]:
    """The set's files, in an order that is the same everywhere."""
    patterns = data.files or (data.source or "", data.target or "")
    paths = [path for pattern in patterns for path in _matches(pattern, folder)]
    if sum(path.stat().st_size for path in paths) > MAX_SET_BYTES:
        raise InputError("larger than the limit of 2 GiB. Use fewer files")
    return paths


def _text(path: Path) -> str:
    return read_text(path, MAX_SET_BYTES).replace("\r\n", "\n").replace("\r", "\n")


def _records(path: Path, fields: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    for number, line in enumerate(_text(path).split("\n"), 1):
        if not line.strip():
            continue
        with located(f"{path}: line {number}"):
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise InputError(f"not valid JSON: {error}") from None
            if not isinstance(record, dict):
                raise InputError("not a JSON object. Write one object on each line")
            lower = {key.strip().lower(): value for key, value in record.items()}
            values = tuple(record.get(field, lower.get(field.lower())) for field in fields)
            for field, value in zip(fields, values, strict=True):
                if not isinstance(value, str):
                    raise InputError(
                        f"has no text in {quote(field)}. Its keys: {quote(list(record))}"
                    )
            yield values  # type: ignore[misc]


def documents(data: DataSet, folder: Path) -> list[str]:
    """A text file is one document, and so is each line of JSON Lines."""
    if not data.files:
        raise InputError("this model reads plain text. Give `files`, or use an encoder-decoder")
    texts: list[str] = []
    for path in paths_of(data, folder):
        is_json = path.suffix.lower() in _JSON_LINES
        texts += [text for (text,) in _records(path, (data.field,))] if is_json else [_text(path)]
    return texts


def pairs(data: DataSet, folder: Path) -> list[tuple[str, ...]]:
    """From the keys `source` and `target` of JSON Lines, or from two files, line by line."""
    paths = paths_of(data, folder)
    if data.files:
        return [pair for path in paths for pair in _records(path, ("source", "target"))]
    sources, targets = (
        [
            line
            for path in _matches(name or "", folder)
            for line in _text(path).rstrip("\n").split("\n")
        ]
        for name in (data.source, data.target)
    )
    if len(sources) != len(targets):
        raise InputError(
            f"source has {len(sources):,} lines and target {len(targets):,}. Align them"
        )
    return list(zip(sources, targets, strict=True))
