"""`rematlab inspect`: one cell, compiled but not run."""

import json

from rematlab.cli.with_jax import jax_for
from rematlab.display import as_text
from rematlab.results.cell_text import cell_blocks
from rematlab.spec.cell import Cell


def inspect_cell(cell: Cell, with_jaxpr: bool, as_json: bool) -> None:
    """Print a cell's settings, memory, saved tensors and recomputed work."""
    with jax_for(cell):
        from rematlab.cells.facts import facts_of

        facts = facts_of(cell, with_jaxpr)
    if as_json:
        print(json.dumps(facts | {"plan": cell.plan.to_dict()}, indent=2))
    else:
        print(as_text(cell_blocks(cell, facts)))
