"""The tensors that a Workload's step saves and recomputes, and where its plan has no effect."""

from typing import TYPE_CHECKING

from rematlab.cells.cell_step import CellStep, Saved, on_device_bytes
from rematlab.cells.residuals import Parts
from rematlab.remat.rewrite import DOT_NAME
from rematlab.remat.stack import choices_of
from rematlab.spec.catalog import POLICIES
from rematlab.spec.errors import quote
from rematlab.spec.plan import BLOCK_INPUT, TENSOR_CLASSES, Plan
from rematlab.spec.units import format_bytes
from rematlab.spec.values import Row

if TYPE_CHECKING:
    from rematlab.cells.workload_step import WorkloadStep

# A policy counts as undone if the compiler delivers less than this share of the counted saving.
UNDONE_BELOW = 0.25
# A counted saving under this share of the temporaries is too small to look for.
LEAST_SAVING = 0.2


def unmatched(step: "WorkloadStep", parts: Parts) -> list[str]:
    """A warning for each name and each rule for layers that matches nothing in the model."""
    plan = step.plan
    asked = {name for rule in (plan, *plan.layers) for name in (*rule.save, *rule.offload)}
    asked -= {BLOCK_INPUT, *TENSOR_CLASSES}
    known = parts.names(numbered=any(map(DOT_NAME.fullmatch, asked))) if asked else []
    depth = max(stack.counted_layers for stack in step.workload.stacks)
    return [
        f"the name {quote(name)} matched nothing; this model has {', '.join([BLOCK_INPUT, *known])}"
        for name in sorted(asked - set(known))
    ] + [
        f"layers[{index}] matched none of the {depth} layers"
        for index, rule in enumerate(plan.layers)
        if not rule.indices(depth)
    ]


def _keeping_nothing(step: "WorkloadStep", parts: Parts) -> list[str]:
    """A warning for each name in the plan whose tensor the backward pass does not read."""
    plan = step.plan
    # MaxText's presets name a tensor that our own blocks never need.
    is_preset = plan.name in POLICIES and plan == Plan.named(plan.name)
    if is_preset and step.model.checks.built_in:
        return []
    choices = {choice for stack in step.workload.stacks for choice in choices_of(stack, plan)}
    return [
        f"the name {quote(name)} keeps nothing: the backward pass does not read that tensor"
        for name in sorted({name for choice in choices for name in parts.idle_names(choice, plan)})
    ]


def _undone(plain: CellStep, parts: Parts, tensors: list[Row], temp_bytes: int) -> list[str]:
    """A warning, if the compiler keeps what the plan recomputes.

    It compiles the plain step too, but only if this one is too large to have saved much.
    """
    plain_saved = on_device_bytes(parts.saved(plain.plan))
    saving = plain_saved - sum(row["bytes"] for row in tensors) - parts.one_layer_bytes()
    if saving < LEAST_SAVING * temp_bytes or temp_bytes < plain_saved - UNDONE_BELOW * saving:
        return []
    plain_bytes = plain.compiled.temp_bytes
    if plain_bytes is None or plain_bytes - temp_bytes >= UNDONE_BELOW * saving:
        return []
    return [
        f"the compiler undid this policy: it takes {format_bytes(temp_bytes)} of temporaries, and "
        f"{format_bytes(plain_bytes)} without recomputation"
    ]


def saved_by(step: "WorkloadStep", plain: CellStep) -> Saved:
    """What one device keeps of the step's forward pass."""
    temp_bytes = step.compiled.temp_bytes
    with step.tracing():
        parts = Parts(step)
        warnings = unmatched(step, parts) + _keeping_nothing(step, parts)
        tensors = parts.saved(step.plan)
        if step.plan != plain.plan and temp_bytes is not None:
            warnings += _undone(plain, parts, tensors, temp_bytes)
    return Saved(tensors, {"saved_bytes": on_device_bytes(tensors)}, warnings)


def recomputed_by(plain: "WorkloadStep", saved: list[Row]) -> list[Row]:
    """The layers' tensors that the plain step keeps, and that are not among `saved`."""
    with plain.tracing():
        every = Parts(plain).saved(plain.plan)
    kept = {(tensor["part"], tensor["name"], tensor["source"]) for tensor in saved}
    return [
        tensor
        for tensor in every
        if tensor["part"].startswith("stack")
        and (tensor["part"], tensor["name"], tensor["source"]) not in kept
    ]
