"""`rematlab estimate`: one cell, traced but not compiled."""

import json
import sys

from rematlab.cli.with_jax import jax_for
from rematlab.display import as_text
from rematlab.results.cell_row import settings_row
from rematlab.results.cell_text import ignored_in
from rematlab.results.cost import cost_columns
from rematlab.results.estimate_text import estimate_blocks
from rematlab.spec.cell import Cell
from rematlab.spec.errors import InputError
from rematlab.spec.pricing import Pricing
from rematlab.spec.target import CHIPS


def estimate_cell(cell: Cell, pricing: Pricing, as_json: bool) -> None:
    """Print a cell's memory by parts, its step time and its throughput."""
    if not cell.target:
        raise InputError(
            f"--target: an estimate is for an accelerator. Name one: {', '.join(CHIPS)}"
        )
    with jax_for(cell):
        from rematlab.cells.estimate.row import estimated_row

        plan = cell.plan
        if cell.needs_search:
            from rematlab.planner.layouts.cheapest import estimated_plan

            plan = estimated_plan(cell, lambda line: print(line, file=sys.stderr, flush=True))
            cell = cell.under(plan)
        row = estimated_row(cell)
    facts = settings_row(cell) | row | dict.fromkeys(ignored_in(row))
    facts |= cost_columns(cell, facts, pricing)
    if as_json:
        print(json.dumps(facts | {"plan": plan.to_dict()}, indent=2))
    else:
        print(as_text(estimate_blocks(cell, facts)))
