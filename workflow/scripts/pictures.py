"""For the rule render: copies our figures to a folder that is Snakemake's, for its own report."""

import shutil
import sys
from pathlib import Path

from rematlab.results import files
from rematlab.results.ownership import Output

output, copies = map(Path, sys.argv[1:])
copies.mkdir(parents=True, exist_ok=True)
for path in (output / files.FIGURES).glob("*.png"):
    if Output(output).owns(f"{files.FIGURES}/{path.name}"):
        shutil.copyfile(path, copies / path.name)
