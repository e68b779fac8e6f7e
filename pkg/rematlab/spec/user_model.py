"""Finds a user's model file, and what it imports, without running it."""

import ast
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rematlab.spec.errors import InputError, quote
from rematlab.spec.model import UserModel
from rematlab.spec.paths import PYTHON_REFERENCE, path_from

MAX_SOURCE_BYTES = 4 * 2**20


def _imported(path: Path, source: bytes, root: Path) -> Iterator[Path]:
    """The files below `root` that this one's import statements may load."""
    try:
        tree = ast.parse(source, str(path))
    except (SyntaxError, ValueError) as error:
        line = f"line {error.lineno}: " if isinstance(error, SyntaxError) and error.lineno else ""
        raise InputError(f"{path}: {line}not valid Python: {error.args[0]}") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            base, names = root, [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = path.parents[min(node.level, len(path.parents)) - 1] if node.level else root
            names = [f"{node.module or ''}.{alias.name}" for alias in node.names]
        else:
            continue
        for name in names:
            module = base
            for part in filter(None, name.split(".")):
                module /= part
                files = (module / "__init__.py", module.parent / f"{part}.py")
                yield from (file for file in files if file.is_file())


def source_digest(path: Path) -> str:
    """A hash of a file and of the modules beside it that it imports, at any depth."""
    sources: dict[Path, bytes] = {}
    waiting = [path]
    while waiting:
        file = waiting.pop()
        if file in sources:
            continue
        try:
            if file.stat().st_size > MAX_SOURCE_BYTES:
                raise InputError(f"{file}: larger than the limit of 4 MiB. Split it")
            sources[file] = file.read_bytes()
        except OSError as error:
            raise InputError(f"{file}: cannot read it: {error.strerror}. Check the path") from None
        waiting += _imported(file, sources[file], path.parent)
    hashes = (hashlib.sha256(sources[file]).digest() for file in sorted(sources))
    return hashlib.sha256(b"".join(hashes)).hexdigest()[:16]


def _typed(value: Any) -> Any:
    """A config's text as the number or boolean that it spells."""
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_typed, value))
    if not isinstance(value, str):
        return value
    try:
        # `True` is a boolean too, but text inside quotes keeps its case.
        return json.loads(value if '"' in value else value.lower(), parse_constant=lambda _: value)
    except (ValueError, RecursionError):
        return value


def resolve_user_model(reference: str, folder: Path, fields: dict[str, Any]) -> UserModel:
    """`fields` may hold a name; the rest are arguments of the workload's function."""
    match = PYTHON_REFERENCE.fullmatch(reference.strip())
    assert match
    attribute = match[2] or "workload"
    if not attribute.isidentifier():
        raise InputError(f"{quote(attribute)} is not a Python name. Write my_model.py:workload")
    path = path_from(match[1], folder).resolve()
    arguments = dict(fields)
    name = arguments.pop("name", path.stem if attribute == "workload" else attribute)
    found = {"path": str(path), "attribute": attribute, "digest": source_digest(path)}
    try:
        # A mapping inside an argument keeps its order, which may be that of the model's parts.
        args = json.dumps(_typed(dict(sorted(arguments.items()))))
    except TypeError as error:
        raise InputError(f"{error}. Give numbers, text, lists and mappings") from None
    return UserModel.parse(found | {"name": name, "args": args})
