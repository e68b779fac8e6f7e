"""Fails a run that has a `wrong` row.

Usage: python -m rematlab.results.verdict SUMMARY
"""

import sys
from pathlib import Path

from rematlab.results.store import read_rows


def complaints(summary: Path) -> list[str]:
    """One line for each cell whose plan changed the loss or the gradient."""
    wrong = (row for row in read_rows(summary) if row["status"] == "wrong")
    return [f"Cell {row['cell']} is wrong: {row['reason']}" for row in wrong]


if __name__ == "__main__":
    sys.exit("\n".join(complaints(Path(sys.argv[1]))) or 0)
