"""The rule tables: joins the records of the cells in a results folder."""

import sys
from pathlib import Path

from rematlab.flow.unfinished import check_finished
from rematlab.results import files
from rematlab.results.collect import tables_of, write_tables
from rematlab.results.runs import listed_cells
from rematlab.spec.errors import InputError

# For a large run, `tables_of` starts processes, and each of those imports this file.
if __name__ == "__main__":
    output = Path(sys.argv[1])
    try:
        tables = tables_of(listed_cells(output))
        check_finished(tables["summary"], output)
        write_tables(tables, output)
    except InputError as error:
        sys.exit(str(error))
    (output / files.STATE / files.TABLES_PENDING).unlink(missing_ok=True)
