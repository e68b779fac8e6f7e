"""The search's last step: the winner's plan with its layers unrolled.

A loop copies what each layer saves into a stack and out again, and unrolled layers do not. They
take far longer to trace and to compile, so only the winner is tried.
"""

from collections.abc import Iterator

from rematlab.planner.layouts.estimate import Estimate
from rematlab.planner.layouts.plans import LayoutPlans
from rematlab.planner.layouts.search import TIE
from rematlab.progress import heartbeat
from rematlab.remat.policy import KEEP_ALL
from rematlab.spec.plan import AUTO, Plan
from rematlab.train.update import microbatch_count

# Compile time grows with the depth, and a layer of experts takes several times as long as another.
MAX_LAYERS = 48
MICROBATCH_COUNTS = 3


def _may_unroll(plans: LayoutPlans, looped: Estimate) -> bool:
    """Whether a plan may be unrolled. If it offloads, its estimate would hide all transfers."""
    cell, plan, stacks = plans.cell, looped.cell.plan, plans.workload.stacks
    is_small = sum(stack.layers for stack in stacks) <= MAX_LAYERS and not cell.has_experts
    is_plain = plan.schedule == "layerwise" and not plan.uses_host
    return bool(cell.target) and cell.plan == AUTO and is_small and is_plain


def _estimates(plans: LayoutPlans, looped: Estimate) -> Iterator[Estimate]:
    """The same plan unrolled, and then plans that keep everything, until one should fit."""

    def estimate(plan: Plan) -> Estimate:
        return Estimate.of(plans.trace(plan.replace(unroll=True)))

    plan, examples = looped.cell.plan, looped.cell.batch_size // looped.cell.batch_shards
    yield estimate(plan)
    # A loop may redo elementwise work only to spare its copies. Without them, keeping it may pay.
    redoes_no_matmul = looped.step_s <= (1 + TIE) * plans.bound.step_s
    if redoes_no_matmul and plan.save != KEEP_ALL.save:
        fewest = microbatch_count(plan, examples)
        # A user's examples may not be independent.
        most = examples if plans.workload.checks.built_in else fewest
        counts = [count for count in range(fewest, most + 1) if examples % count == 0]
        for count in counts[:MICROBATCH_COUNTS]:
            found = estimate(Plan(save=KEEP_ALL.save, microbatches=count))
            yield found
            if plans.should_fit(found):
                return


def unrolled(plans: LayoutPlans, looped: Estimate) -> Estimate | None:
    """An unrolled plan that should fit, if one is clearly faster than this one with a loop."""
    if not _may_unroll(plans, looped):
        return None
    with heartbeat("estimating"):
        found = list(filter(plans.should_fit, _estimates(plans, looped)))
    faster = (one for one in found if one.step_s * (1 + TIE) < looped.step_s)
    return min(faster, key=lambda one: one.step_s, default=None)
