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


def _workflow_root() -> Path:
    """The folder with workflow/ and profiles/: inside a wheel, or the root of a checkout."""
    return PACKAGE / "_bundled" if (PACKAGE / "_bundled").is_dir() else PACKAGE.parents[1]


def _portable(source: Source) -> dict[str, Any]:
    """The config for use inside the results folder, where its relative paths would be wrong."""

    def absolute(entry: Any) -> Any:
        if isinstance(entry, list):
            return list(map(absolute, entry))
        if isinstance(entry, dict):
            return {key: absolute(v) if key == "policies" else v for key, v in entry.items()}
        path = plan_path(entry, source.folder)
        return str(path.absolute()) if path else entry

    values = {
        k: absolute(v) if k in ("policies", "exclude") else v for k, v in source.values.items()
    }
    return values | {"output": "."}


def run_grid(config_path: Path, output: Path | None, snakemake_args: list[str]) -> NoReturn:
    """Validate the config, then become Snakemake, so that a signal reaches it directly."""
    source = Source.file(config_path)
    options = load_config([source]).options
    folder = Path(output or options.output).expanduser().absolute()
    text = json.dumps(_portable(source), ensure_ascii=False)
    portable = folder / files.STATE / f"config-{digest(text)}.json"
    files.write_text(portable, text)
    root = _workflow_root()
    command = [sys.executable, "-Pm", "snakemake", "--configfile", portable, "--cores", "all"]
    command += ["--snakefile", root / "workflow" / "Snakefile", "--directory", folder]
    command += ["--workflow-profile", root / "profiles" / "default", "--nolock", *snakemake_args]
    os.execv(sys.executable, list(map(str, command)))
