"""The workflow's job that joins the cells' records into tables.

Usage: python -m rematlab.flow OUTPUT
"""

import sys
from pathlib import Path

from rematlab.results import files
from rematlab.results.collect import collect
from rematlab.results.runs import listed_cells
from rematlab.spec.errors import InputError

if __name__ == "__main__":
    try:
        collect(listed_cells(Path(sys.argv[1])), Path(sys.argv[1]))
    except InputError as error:
        sys.exit(str(error))
    Path(sys.argv[1], files.STATE, files.TABLES_PENDING).unlink(missing_ok=True)
