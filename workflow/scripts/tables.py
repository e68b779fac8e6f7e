"""The rule tables: joins the records of the cells in a results folder."""

import sys
from pathlib import Path

from rematlab.results import files
from rematlab.results.collect import collect
from rematlab.results.runs import listed_cells
from rematlab.spec.errors import InputError

output = Path(sys.argv[1])
try:
    collect(listed_cells(output), output)
except InputError as error:
    sys.exit(str(error))
(output / files.STATE / files.TABLES_PENDING).unlink(missing_ok=True)
