"""`rematlab run`: the workflow, from wherever the package is installed."""

import json
import os
import sys
from pathlib import Path
from typing import Any, NoReturn

from rematlab.flow.fingerprint import PACKAGE, digest
from rematlab.results import files
from rematlab.results.ownership import check_folder
from rematlab.runtime.files import write_text
from rematlab.spec.catalog import plan_path
from rematlab.spec.config import Source, load_config
from rematlab.spec.hub import is_hub_model, local_source
from rematlab.spec.paths import is_user_model, path_from
from rematlab.spec.yaml_text import NULLS


def _workflow_root() -> Path:
    """The folder with workflow/ and profiles/: inside a wheel, or the root of a checkout."""
    return PACKAGE / "_bundled" if (PACKAGE / "_bundled").is_dir() else PACKAGE.parents[1]


def portable(source: Source) -> dict[str, Any]:
    """The config for use inside the results folder, where its relative paths would be wrong."""
    models = source.values.get("models")
    entries = models if isinstance(models, list) else [models]
    names = {str(one.get("name")).strip().lower() for one in entries if isinstance(one, dict)}

    def excluded(axis: str, entry: Any) -> Any:
        if isinstance(entry, list):
            return [excluded(axis, item) for item in entry]
        is_name = axis == "models" and str(entry).strip().lower() in names
        return entry if is_name else absolute(axis, entry)

    def absolute(key: str, entry: Any) -> Any:
        if isinstance(entry, list):
            return [absolute(key, item) for item in entry]
        if key == "exclude" and isinstance(entry, dict):
            return {axis: excluded(axis, value) for axis, value in entry.items()}
        if key == "models" and isinstance(entry, dict):
            # Without a base, the name is the reference. It stays as the model's name.
            base = entry.get("base", entry.get("name"))
            is_reference = is_user_model(base) or is_hub_model(base)
            return entry | {"base": absolute(key, base)} if is_reference else entry
        if key == "models" and is_user_model(entry):
            return str(path_from(entry.strip(), source.folder).absolute())
        if key == "models" and is_hub_model(entry) and (path := local_source(entry, source.folder)):
            return f"hf:{path.absolute()}"
        if key == "convergence" and str(entry).lower() not in NULLS:
            return str(path_from(entry, source.folder).absolute())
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
    folder = path_from(str(output or options.output), Path.cwd())
    text = json.dumps(portable(source) | ({"retry": True} if retry else {}), ensure_ascii=False)
    copy = folder / files.STATE / f"config-{digest(text)}.json"
    check_folder(copy.parent)
    if not copy.is_file() or copy.read_bytes() != text.encode():
        write_text(copy, text)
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
