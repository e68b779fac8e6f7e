"""Which cells share their jobs.

Snakemake takes milliseconds for each job that it only plans, and seconds for each that it submits.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from rematlab.flow.fingerprint import digest
from rematlab.spec.cell import Cell

MAX_JOBS = 2000
MAX_CELLS_PER_JOB = 50


def usual_size(records: int) -> int:
    """How many cells a job takes when so many records are to be made."""
    return min(max(math.ceil(records / MAX_JOBS), 1), MAX_CELLS_PER_JOB)


def bundled(cells: Mapping[str, Cell], size: int) -> dict[str, list[str]]:
    """The cells' folder names, by bundle. A bundle of one is named after its cell.

    The cells of a bundle need the same devices. A scenario's policies are kept together, so that
    they are mostly timed on one node.
    """
    kinds: dict[Any, dict[Any, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, cell in cells.items():
        devices = None if cell.target else (cell.devices, cell.per_host)
        kinds[devices][cell.model.name, *cell.settings().values()].append(name)
    ordered = ([name for names in kind.values() for name in names] for kind in kinds.values())
    parts = (names[at : at + size] for names in ordered for at in range(0, len(names), size))
    return {part[0] if len(part) == 1 else digest(*part): part for part in parts}
