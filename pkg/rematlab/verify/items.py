"""An item of the suite, and the folder through which its worker hands back a row."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from rematlab.runtime.files import write_text
from rematlab.verify.sizes import Device

Record = dict[str, Any]
"""An item's `status`, a sentence in `detail`, and any figures, by their columns' names."""

PENDING, PASSED, SKIPPED = "pending", "passed", "skipped"
FAILED, CRASHED, TIMEOUT = "failed", "crashed", "timeout"
DEVICE, RATES = "device", "rates"


class Item(NamedTuple):
    """One check, measurement or prediction.

    Attributes:
        function: `module:name`. It is called with a Workspace and then `args`.
        process: Neighbours with the same label share a process, for as long as none fails.
        is_prediction: Whether it works for an absent target, and so never opens the accelerator.
        is_optimized: False has its process compile quickly, to slow machine code.
    """

    name: str
    function: str
    process: str
    args: tuple[str, ...] = ()
    is_prediction: bool = False
    is_optimized: bool = True


class Skip(Exception):
    """The item cannot be done here. The message says why."""


def judged(holds: bool, detail: str, **figures: object) -> Record:
    """The record of a check that ran to its end. `detail` says what was seen, in either case."""
    return {"status": PASSED if holds else FAILED, "detail": detail} | figures


@dataclass(frozen=True)
class Workspace:
    """A temporary folder that the supervisor and its workers share."""

    folder: Path

    def _path(self, name: str) -> Path:
        return self.folder / "records" / f"{name}.json"

    def write(self, name: str, record: Record) -> None:
        """Replace an item's record."""
        write_text(self._path(name), json.dumps(record))

    def read(self, name: str) -> Record:
        """An item's record, which is `pending` until it has ended."""
        try:
            return json.loads(self._path(name).read_bytes())
        except FileNotFoundError:
            return {"status": PENDING}

    def needed(self, name: str) -> Record:
        """The record of an item that the current one builds on. Raises Skip unless it passed."""
        record = self.read(name)
        if record["status"] != PASSED:
            raise Skip(f"needs {name}, whose status is {record['status']}")
        return record

    @property
    def device(self) -> Device | None:
        """What the first item found, if it got that far."""
        found = self.read(DEVICE).get("device")
        return Device(**found) if found else None

    def needed_device(self) -> Device:
        """The device. Raises Skip if the first item found none."""
        if device := self.device:
            return device
        raise Skip("JAX found no device")
