"""Hashes of the code and libraries that a result depends on, since Snakemake sees neither."""

import hashlib
from importlib import metadata
from pathlib import Path

from rematlab.measure import host

PACKAGE = Path(__file__).parents[1]

# The catalog and the config reader are absent on purpose: a cell holds what they resolved to.
_SOURCES = {
    "compile": (
        "workload.py",
        "spec/plan.py",
        "models/*.py",
        "remat/*.py",
        "train/*.py",
        "spec/cell.py",
        "spec/model.py",
        "spec/target.py",
        *(f"measure/{name}.py" for name in ("compiling", "environment", "flops", "program")),
        *(f"measure/{name}.py" for name in ("host", "launch", "residuals", "supervisor", "worker")),
        *(f"measure/{name}.py" for name in ("absent", "collectives", "compiler", "hlo")),
        *(
            f"measure/{name}.py"
            for name in ("kernels", "prebuilt", "roofline", "stages", "timeline")
        ),
    ),
    "plan": ("planner/*.py",),
    "train": ("loop/*.py",),
    "check": ("measure/gradients.py", "measure/memory.py"),
    "time": ("measure/timing.py",),
    "collect": (
        "results/collect.py",
        "results/hardware.py",
        "results/schema.py",
        "results/stats.py",
    ),
    "report": ("report/*.*", "results/answer.py", "results/stats.py", "spec/units.py"),
}


def digest(*parts: str | bytes) -> str:
    """A short hash."""
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return hasher.hexdigest()[:12]


def fingerprint(stage: str) -> str:
    """Changes when a stage must run again. Later stages of a cell also follow `compile`."""
    paths = sorted(path for pattern in _SOURCES[stage] for path in PACKAGE.glob(pattern))
    libraries = []
    if stage == "compile":
        libraries = [host.versions(), host.flags()]
    if stage == "report":
        libraries = [metadata.version(name) for name in ("matplotlib", "seaborn")]
    return digest(*libraries, *(path.read_bytes() for path in paths))
