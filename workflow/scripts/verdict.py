"""The rule verdict: fails if the summary has a cell whose plan changed the maths."""

import sys
from pathlib import Path

from rematlab.results.store import read_rows

wrong = (row for row in read_rows(Path(sys.argv[1])) if row["status"] == "wrong")
sys.exit("\n".join(f"Cell {row['cell']} is wrong: {row['reason']}" for row in wrong) or 0)
