"""Paths as a config writes them."""

import os
import re
from pathlib import Path

from rematlab.spec.errors import InputError, quote

PYTHON_REFERENCE = re.compile(r"(.*\.py)(?:\s*:\s*(.*))?", re.IGNORECASE)


def is_user_model(entry: object) -> bool:
    """Whether an entry has the form `my_model.py:workload`."""
    return isinstance(entry, str) and bool(PYTHON_REFERENCE.fullmatch(entry.strip()))


def path_from(text: str, folder: Path = Path()) -> Path:
    """The path that `text` names from `folder`, where `~` and `~user` are home folders."""
    if "\0" in text:
        raise InputError(f"{quote(text)} has a NUL character. Check the path")
    # Path.expanduser raises for an unknown user. Here that stays a name, which is then not found.
    return folder / os.path.expanduser(text)  # noqa: PTH111
