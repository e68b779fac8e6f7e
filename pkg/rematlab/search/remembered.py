"""Keeps the plans of searches on disk, for later processes with the same step and budget."""

import functools
import hashlib
import os
import warnings
from pathlib import Path

import jax
import platformdirs

from rematlab import ranks
from rematlab.analysis.function_step import FunctionStep
from rematlab.ir.digests import digest_of
from rematlab.runtime import host
from rematlab.runtime.files import write_text
from rematlab.spec.errors import InputError
from rematlab.spec.plan import Plan


@functools.cache
def _code_digest() -> str:
    """Of the code that decides a search. A version number stays the same between releases."""
    package = Path(__file__).parents[1]
    paths = (
        p
        for name in ("analysis", "ir", "remat", "search", "split", "upstream")
        for p in (package / name).rglob("*.py")
    )
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(paths)))).hexdigest()


def path_of(plain: FunctionStep, budget_bytes: int, *limits: bool) -> Path:
    """The file for a step, named after all that its search depends on."""
    arguments = [
        (one.shape, str(one.dtype), one.donated) for one in jax.tree.leaves(plain.traced.args_info)
    ]
    hardware = plain.target or jax.local_devices()[0].device_kind
    software = (_code_digest(), host.versions(), host.flags())
    setting = (budget_bytes, limits, hardware, software)
    key = digest_of(
        plain.traced.jaxpr.jaxpr, plain.has_checkpoint, arguments, plain.placement, *setting
    )
    folder = os.environ.get("REMATLAB_CACHE") or platformdirs.user_cache_dir("rematlab")
    return Path(folder) / "plans" / f"{key}.yaml"


def recall(path: Path) -> Plan | None:
    """The first rank's plan, on every rank. A damaged file counts as none, and is written anew."""
    try:
        text = Plan.read(path).to_yaml() if ranks.is_first() and path.exists() else ""
    except (InputError, OSError):
        text = ""
    text = ranks.text_of_first(text)
    return Plan.from_yaml(text) if text else None


def remember(path: Path, plan: Plan) -> None:
    """Store a plan. Training goes on without that, if the folder cannot be written."""
    try:
        if ranks.is_first():
            write_text(path, plan.to_yaml())
    except OSError as error:
        warnings.warn(
            f"{path}: cannot store the plan: {error.strerror}. The next process will search again. "
            "Set REMATLAB_CACHE to a folder that can be written",
            stacklevel=2,
        )
