"""Hashes of the code and libraries that a result depends on, since Snakemake sees neither."""

import hashlib
import re
from importlib import metadata
from pathlib import Path

from rematlab.measure import host

PACKAGE = Path(__file__).parents[1]

# The catalog and the config reader are absent on purpose: a cell holds what they resolved to.
_SOURCES = {
    "compile": (
        "jaxprs.py",
        "workload.py",
        *(f"spec/{name}.py" for name in ("cell", "model", "plan", "target")),
        *(f"{package}/*.py" for package in ("measure", "models", "remat", "train")),
    ),
    "plan": ("planner/*.py",),
    "train": ("loop/*.py", "spec/data_files.py"),
    "check": ("measure/gradients.py", "measure/memory.py"),
    "time": ("measure/timing.py",),
    "collect": (
        "results/cell_row.py",
        "results/collect.py",
        "results/hardware.py",
        "results/schema.py",
        "results/stats.py",
    ),
    "report": ("report/*.*", "results/answer.py", "results/stats.py", "spec/units.py"),
}
# Compiling does not use these.
_NOT_COMPILE = (*_SOURCES["check"], *_SOURCES["time"], "measure/inspection.py")


def digest(*parts: str | bytes) -> str:
    """A short hash."""
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return hasher.hexdigest()[:12]


def as_word(name: str) -> str:
    """A user's name as a part of a folder's."""
    return re.sub(r"[^A-Za-z0-9_]+", "_", name)[:30]


def fingerprint(stage: str) -> str:
    """Changes when a stage must run again. Later stages of a cell also follow `compile`."""
    paths = sorted(path for pattern in _SOURCES[stage] for path in PACKAGE.glob(pattern))
    libraries = []
    if stage == "compile":
        paths = [path for path in paths if not any(map(path.match, _NOT_COMPILE))]
        libraries = [host.versions(), host.flags()]
    if stage == "report":
        libraries = [metadata.version(name) for name in ("matplotlib", "seaborn")]
    return digest(*libraries, *(path.read_bytes() for path in paths))
