"""Replaces and deletes only the files that rematlab wrote.

An output folder has a ledger, with the command and the hash of each file written there. A file is
ours as long as it has that hash. The ledger is written first, and keeps the hash of the file that
is being replaced, so it is true wherever a kill falls. A file that the ledger does not list, as in
a folder of release 0.1, is known by its form.
"""

import fcntl
import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypedDict

from rematlab.results import forms
from rematlab.runtime.files import replacing, write_text
from rematlab.spec.errors import InputError

LEDGER = ".rematlab-files.json"
LEDGER_VERSION = 1


class _Entry(TypedDict):
    by: str
    sha256: list[str]


def in_the_way(path: Path) -> InputError:
    """The refusal to replace something that is the user's."""
    cause = "is a link" if path.is_symlink() else "was not written by this command, or was edited"
    return InputError(
        f"{path}: is in the way. It {cause}, so it is not replaced. Move it away, or name another "
        "output"
    )


def check_folder(path: Path) -> None:
    """Refuse if a file stands where this folder, or one above it, has to be."""
    for place in (path, *path.parents):
        if place.is_dir():
            return
        if os.path.lexists(place):
            raise InputError(
                f"{place}: is in the way of a folder. Move it away, or name another output"
            )


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


@dataclass(frozen=True)
class Output:
    """A folder that a command writes to, and that may hold a user's files too.

    Attributes:
        by: What writes. `train` does not replace the plan.yaml of `plan`, nor the reverse. `run`
            stands for all that writes tables and reports.
    """

    folder: Path
    by: Literal["run", "plan", "train", "export"] = "run"

    def owns(self, name: str) -> bool:
        """Whether this path, relative to the folder, is a file that may be replaced."""
        path = self.folder / name
        if path.is_symlink() or not path.is_file():
            return False
        ledger = self._ledger()
        entry = ledger.get(name)
        if entry is None:
            # A figure is listed in all of its formats at once.
            is_added = str(Path(name).with_suffix(".png")) in ledger
            return not is_added and forms.is_ours(path, self.by)
        content = path.read_bytes()
        as_written = entry["by"] == self.by and _sha256(content) in entry["sha256"]
        return as_written or forms.is_remnant(content)

    def check(self, names: Iterable[str]) -> None:
        """Refuse if something of the user's is in the way of any of these files."""
        for name in names:
            path = self.folder / name
            check_folder(path.parent)
            if os.path.lexists(path) and not self.owns(name):
                raise in_the_way(path)

    def write(
        self,
        contents: Mapping[str, str | bytes],
        remove: Iterable[str] = (),
        theirs: Iterable[str] = (),
    ) -> None:
        """Write whole files, in order. Nothing changes if any file is in the way.

        Args:
            contents: By paths relative to the folder.
            remove: Files to delete, if they are ours.
            theirs: Files of the user's that would look like ours beside the new ones.
        """
        new = {name: c.encode() if isinstance(c, str) else c for name, c in contents.items()}
        check_folder(self.folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        with self._locked():
            self.check(new)
            stale = [name for name in remove if name not in new and self.owns(name)]
            ledger = {n: e for n, e in self._ledger().items() if (self.folder / n).exists()}
            for name in theirs:
                ledger.setdefault(name, {"by": "user", "sha256": []})
            for name in (*stale, *new):
                path = self.folder / name
                versions = [path.read_bytes()] if path.exists() else []
                versions += [new[name]] if name in new else []
                ledger[name] = {"by": self.by, "sha256": list(map(_sha256, versions))}
            text = json.dumps({"version": LEDGER_VERSION, "files": ledger}, indent=1)
            write_text(self.folder / LEDGER, text + "\n")
            for name in stale:
                (self.folder / name).unlink()
            for name, content in new.items():
                with replacing(self.folder / name) as scratch:
                    scratch.write_bytes(content)

    def _ledger(self) -> dict[str, _Entry]:
        path = self.folder / LEDGER
        try:
            stored = json.loads(path.read_bytes())
            is_newer = stored["version"] > LEDGER_VERSION
            entries = {} if is_newer else stored["files"].items()
            ledger = {name: _Entry(by=one["by"], sha256=one["sha256"]) for name, one in entries}
        except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError):
            return {}
        if is_newer:
            raise InputError(f"{path}: is from a newer rematlab. Upgrade, or name another output")
        return ledger

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Has two commands in one folder take turns, where the file system can lock."""
        descriptor = os.open(self.folder, os.O_RDONLY)
        try:
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)
