"""`rematlab run`: the workflow, from wherever the package is installed."""

import json
import os
import sys
from pathlib import Path
from typing import Any, NoReturn

from rematlab.flow.fingerprint import PACKAGE, digest
from rematlab.results import files
from rematlab.spec.catalog import plan_path
from rematlab.spec.config import Source, load_config
from rematlab.spec.hub import is_hub_model, local_source
from rematlab.spec.user_model import is_user_model
from rematlab.spec.yaml_text import NULLS


def _workflow_root() -> Path:
    """The folder with workflow/ and profiles/: inside a wheel, or the root of a checkout."""
    return PACKAGE / "_bundled" if (PACKAGE / "_bundled").is_dir() else PACKAGE.parents[1]


def portable(source: Source) -> dict[str, Any]:
    """The config for use inside the results folder, where its relative paths would be wrong."""

    def absolute(key: str, entry: Any) -> Any:
        if isinstance(entry, list):
            return [absolute(key, item) for item in entry]
        if key == "exclude" and isinstance(entry, dict):
            return {axis: absolute(axis, value) for axis, value in entry.items()}
        if key == "models" and isinstance(entry, dict):
            return entry | ({"base": absolute(key, entry["base"])} if "base" in entry else {})
        if key == "models" and is_user_model(entry):
            return str((source.folder / Path(entry.strip()).expanduser()).absolute())
        if key == "models" and is_hub_model(entry) and (path := local_source(entry, source.folder)):
            return f"hf:{path.absolute()}"
        if key == "convergence" and str(entry).lower() not in NULLS:
            return str((source.folder / Path(entry).expanduser()).absolute())
        path = plan_path(entry, source.folder) if key == "policies" else None
        return str(path.absolute()) if path else entry

    values = {key: absolute(key, value) for key, value in source.values.items()}
    return values | {"output": "."}


def run_grid(
    config_path: Path,
    output: Path | None,
    snakemake_args: list[str],
    retry: bool,
    profile: str | None,
) -> NoReturn:
    """Validate the config, then become Snakemake, so that a signal reaches it directly."""
    source = Source.file(config_path)
    options = load_config([source]).options
    folder = Path(output or options.output).expanduser().absolute()
    text = json.dumps(portable(source) | ({"retry": True} if retry else {}), ensure_ascii=False)
    copy = folder / files.STATE / f"config-{digest(text)}.json"
    files.write_text(copy, text)
    root = _workflow_root()
    command = [sys.executable, "-Pm", "snakemake", "--configfile", copy]
    command += ["--snakefile", root / "workflow" / "Snakefile", "--directory", folder]
    if profile:
        bundled = root / "profiles" / profile
        command += [
            "--profile",
            Path(profile).absolute() if Path(profile).is_dir() or not bundled.is_dir() else bundled,
        ]
    command += [] if profile or "--profile" in snakemake_args else ["--cores", "all"]
    command += ["--workflow-profile", root / "profiles" / "default", "--nolock", *snakemake_args]
    os.execv(sys.executable, list(map(str, command)))
