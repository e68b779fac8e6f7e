"""How a worker tells its supervisor why it made no record. Its log is only for people."""

import json
import os
import socket
from pathlib import Path
from typing import Literal, NamedTuple

from rematlab.runtime.files import names_in, write_text

# A worker's exit code when another rank is gone.
RANK_LOST = 3


class Outcome(NamedTuple):
    """Why a worker ended.

    Attributes:
        kind: `bad_model` is a fault in the user's model or config, and `bug` one of ours. `flags`
            is reported while XLA reads its flags, since it ends the process if it cannot.
    """

    kind: Literal["bad_model", "bug", "flags"]
    message: str


def _own_file(folder: Path) -> Path:
    return folder / f"{socket.gethostname()}-{os.getpid()}.json"


def report(folder: Path, outcome: Outcome | None) -> None:
    """Leave this process's outcome in a folder that all ranks share. None takes it back."""
    if outcome is None:
        _own_file(folder).unlink()
    else:
        write_text(_own_file(folder), json.dumps(outcome))


def reported(folder: Path) -> dict[str, str]:
    """By kind, the message that any rank left."""
    names = (name for name in sorted(names_in(folder)) if name.endswith(".json"))
    return dict(json.loads((folder / name).read_bytes()) for name in names)
