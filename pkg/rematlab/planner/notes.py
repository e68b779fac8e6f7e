"""What is said beside a plan's figures: whose layers they are for, and what the hardware needs."""

from dataclasses import replace

from rematlab.cells.caveats import target_warnings
from rematlab.cells.steps import Model, settings_not_taken
from rematlab.planner.maxtext import as_flags, cell_settings, plan_settings
from rematlab.results.cost import cost_columns
from rematlab.search.limits import Limits
from rematlab.search.planned import Planned
from rematlab.spec.cell import Cell
from rematlab.spec.pricing import Pricing


def with_notes(planned: Planned, cell: Cell, model: Model, limits: Limits) -> Planned:
    """A search's result, with all that follows from the cell that it was for."""
    ignored = tuple(settings_not_taken(cell, model))
    flags = None
    if limits.maxtext:
        flags = as_flags(cell_settings(cell) | plan_settings(planned.plan, cell))
    seconds = planned.step_s or planned.estimated_step_s
    tokens = 0 if "seq_len" in ignored else cell.batch_size * (cell.seq_len or 0)
    layout = cell.layout.model_dump(exclude={"devices_per_host"})
    return replace(
        planned,
        **({"devices": cell.devices} if "sharding" in ignored else layout),
        tokens_per_s=tokens / seconds if tokens and seconds else None,
        batch_size=cell.batch_size,
        model_code=cell.model_code(),
        maxtext_flags=flags,
        warnings=(*target_warnings(cell), *planned.warnings),
        _cell=cell,
        _ignored=ignored,
    )


def with_cost(planned: Planned, pricing: Pricing) -> Planned:
    """A result of `with_notes`, with the hours and the cost of a whole run."""
    if not (pricing.tokens and planned._cell):
        return planned
    row = vars(planned) | {"status": "compiled"}
    row["seq_len"] = planned.tokens_per_s and planned._cell.seq_len
    return replace(planned, **cost_columns(planned._cell, row, pricing))
