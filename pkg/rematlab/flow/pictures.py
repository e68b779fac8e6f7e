"""Copies the report's figures to a folder that is Snakemake's to delete, for its own report.

Usage: python -m rematlab.flow.pictures OUTPUT COPIES
"""

import shutil
import sys
from pathlib import Path

from rematlab.results import files
from rematlab.results.ownership import Output


def main(output: Path, copies: Path) -> None:
    """Copy the PNG files that rematlab drew, and none of the user's."""
    copies.mkdir(parents=True, exist_ok=True)
    for path in (output / files.FIGURES).glob("*.png"):
        if Output(output).owns(f"{files.FIGURES}/{path.name}"):
            shutil.copyfile(path, copies / path.name)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
