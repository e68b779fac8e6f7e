"""The workflow's jobs that join records.

Usage: python -m rematlab.flow MANIFEST OUTPUT
"""

import json
import sys
from pathlib import Path

from rematlab.results import files
from rematlab.results.collect import CellFiles, collect
from rematlab.spec.errors import InputError


def main(manifest_path: Path, output: Path) -> None:
    """Write the tables for the cells that a manifest lists."""
    manifest = json.loads(manifest_path.read_text(encoding="utf-8"))
    folders = (output / files.CELLS / name for name in manifest["cells"])
    collect(
        (CellFiles(folder, manifest["check"], manifest["rounds"]) for folder in folders), output
    )


if __name__ == "__main__":
    try:
        main(*map(Path, sys.argv[1:]))
    except InputError as error:
        sys.exit(str(error))
