"""The plans that are searched for a Workload: what its layers keep, and the step's settings."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rematlab.analysis.capacity import has_host_memory
from rematlab.planner.costs import MLP_CHUNKS, CostModel
from rematlab.planner.layers import RECOMPUTE_ALL, Layers
from rematlab.planner.limits import Limits
from rematlab.progress import Say
from rematlab.remat.binomial import extra_steps
from rematlab.remat.chunks import sequence_length
from rematlab.remat.policy import KEEP_ALL
from rematlab.remat.stack import choices_of
from rematlab.search.solver import Cost, best_ranges, pareto
from rematlab.spec.errors import Unsupported
from rematlab.spec.plan import Choice, LayerRule, Plan
from rematlab.train.splits import Split
from rematlab.workload import Reversible

SPLITS = {
    "microbatches": Split.EXAMPLES,
    "mlp_chunks": Split.MLP_POSITIONS,
    "loss_chunks": Split.LOSS_POSITIONS,
}
MAX_MICROBATCH_COUNTS = 8
LOSS_CHUNKS = (4, 16, 64)
MIN_CHUNK_POSITIONS = 16
MAX_SNAPSHOTS = 32
MAX_CUTS = 128
# A last layer on its own is no loop, and its backward pass comes first and works on what it kept,
# so this share of that is in the workspace anyway.
LAST_LAYER_OVERLAP = 0.85


def cost_of(layers: Layers, plan: Plan) -> Cost:
    """What a plan's layers hold for the whole batch, and the time that they add to `none`."""
    held = seconds = on_host = 0.0
    for index, depth in enumerate(layers.depths):
        one_input, forward_s = layers.input_bytes[index], layers.forward_s[index]
        costs = [layers.each(choice)[index] for choice in choices_of(layers.stacks[index], plan)]
        extra_s = sum(cost.seconds for cost in costs) - depth * layers.each(KEEP_ALL)[index].seconds
        if plan.schedule == "reversible":
            held, seconds = held + 2 * one_input, seconds + depth * forward_s
        elif plan.snapshots:
            held += one_input * min(plan.snapshots + 1, depth)
            seconds += (extra_steps(depth, plan.snapshots) + 1) * forward_s
        else:
            length = math.isqrt(depth - 1) + 1 if plan.schedule == "sqrt" else depth
            segments = (depth - 1) // length
            held += segments * one_input + sum(cost.bytes for cost in costs[-length:])
            seconds += extra_s + segments * length * forward_s
            on_host += sum(cost.host_bytes for cost in costs[-length:])
    fields = plan.model_dump(exclude_defaults=True)
    return Cost(held, seconds, fields, on_host)


def _by_layer(layers: Layers, choices: list[Choice]) -> Callable[[float], list[Cost]]:
    """Gives the front of plans with two ranges, for a limit on their bytes on the host.

    Ranges count from the end. The layers that keep most go there, and are freed first.
    """
    depth, choices = max(stack.counted_layers for stack in layers.stacks), choices[::-1]
    stride = -(-depth // MAX_CUTS)

    def range_cost(choice: Choice, start: int) -> Cost:
        counts = [
            len(
                range(
                    max(start - one.layers_after, 0),
                    min(start + stride - one.layers_after, one.layers),
                )
            )
            for one in layers.stacks
        ]
        rows = list(zip(counts, layers.each(choice), layers.each(KEEP_ALL), strict=True))
        extra_s = sum(n * (own.seconds - plain.seconds) for n, own, plain in rows)
        on_host = sum(n * own.host_bytes for n, own, _ in rows)
        return Cost(sum(n * own.bytes for n, own, _ in rows), extra_s, host_bytes=on_host)

    def fields(ranges: list[tuple[int, int]]) -> dict[str, Any]:
        if len(set(layers.depths)) == 1 and layers.depths[0] == depth:
            ranges = sorted(ranges)
        (last, count), first = ranges[0], ranges[-1][0]
        rule = {"start": -count * stride} | choices[last]._asdict()
        return choices[first]._asdict() | ({"layers": [rule]} if first != last else {})

    def front(host_bytes: float) -> list[Cost]:
        best = best_ranges(costs, host_bytes=host_bytes)
        plans = (cost._replace(choice=fields(list(cost.choice))) for cost in best)
        return [p for p in plans if "layers" in p.choice and p.choice["layers"][0]["start"] < -1]

    costs = [[range_cost(choice, start) for start in range(0, depth, stride)] for choice in choices]
    return front


def _last_layer(layers: Layers, pairs: Iterable[tuple[Choice, Choice]]) -> Iterator[Cost]:
    """The plans whose last layer keeps more than the others, which costs little memory."""
    for first, last in pairs:
        if not last.offload and max(layers.depths) > 1:
            rule = LayerRule(start=-1, **last._asdict())
            cost = cost_of(layers, Plan(**first._asdict(), layers=(rule,)))
            kept_bytes = layers.each(last)[-1].bytes - layers.input_bytes[-1]
            yield cost._replace(bytes=cost.bytes - LAST_LAYER_OVERLAP * kept_bytes)


class LayerPlans:
    """For each kind of schedule that the model and the limits allow, the plans worth having.

    Each is a `Cost` whose `choice` holds its plan's fields. Build this within `step.tracing()`.

    Args:
        on_device: The names that cannot be offloaded.
    """

    def __init__(self, model: CostModel, limits: Limits, on_device: frozenset[str]) -> None:
        layers, cell = model.layers(1), model.cell

        def is_allowed(choice: Choice) -> bool:
            plan = Plan(**choice._asdict())
            return on_device.isdisjoint(choice.offload) and limits.allow(plan, cell)

        choices = layers.choices(limits.offload and has_host_memory(cell.target), is_allowed)
        plans = {
            "uniform": [Plan(**choice._asdict()) for choice in choices],
            "sqrt": [Plan(schedule="sqrt", save=c.save) for c in choices if not c.offload],
            "binomial": [
                Plan(schedule="binomial", snapshots=count)
                for count in range(1, min(max(layers.depths) - 1, MAX_SNAPSHOTS))
            ],
        }
        is_reversible = all(isinstance(stack.block, Reversible) for stack, _ in layers.parts.stacks)
        if is_reversible and not model.step.conditions.rounds_to_16_bits:
            plans["reversible"] = [Plan(schedule="reversible")]
        self._groups = [
            (kind, [cost_of(layers, plan) for plan in group if limits.allow(plan, cell)])
            for kind, group in plans.items()
        ]
        self._most_host_bytes = max(cost.host_bytes for cost in self._groups[0][1])
        self._by_layer = None
        if limits.allow(Plan(layers=(LayerRule(start=-1),)), cell):
            self._by_layer = _by_layer(layers, choices)
            # The other layers decide the real peak, so each of their choices also gets the fastest
            # last layer, even where another pair beats that by count.
            with_fastest = [(first, choices[-1]) for first in choices[:-1]]
            for pairs in (itertools.combinations(choices, 2), with_fastest):
                self._groups.append(("last layer", list(_last_layer(layers, pairs))))
        self._known = functools.cache(self._best)

    def _best(self, host_bytes: float) -> list[tuple[str, Cost]]:
        found = [
            (kind, cost)
            for kind, costs in self._groups
            for cost in pareto(one for one in costs if one.host_bytes <= host_bytes)
        ]
        by_layer = self._by_layer(host_bytes) if self._by_layer else []
        return found + [("by layer", cost) for cost in by_layer]

    def best(self, host_bytes: float) -> list[tuple[str, Cost]]:
        """Each kind's Pareto front, among the plans that keep at most so much on the host."""
        return self._known(host_bytes if host_bytes < self._most_host_bytes else math.inf)


def allowed_settings(
    model: CostModel, accumulate: bool, say: Say = lambda line: None
) -> dict[str, list[Any]]:
    """The values of each setting that this model, optimizer and backend allow."""
    workload, layers = model.step.workload, model.layers(1)
    counts = [n for n in range(1, min(model.per_device, 2**16) + 1) if model.per_device % n == 0]
    last = min(len(counts), MAX_MICROBATCH_COUNTS) - 1
    counts = [counts[i * (len(counts) - 1) // max(last, 1)] for i in range(last + 1)]
    stream = layers.parts.stream_shares(layers.parts.head_inputs[1])
    most_chunks = sequence_length(stream) // MIN_CHUNK_POSITIONS
    block_bytes = max(cost.bytes for cost in layers.each(KEEP_ALL))
    loss_chunks = [1] + [
        count
        for before, count in zip((1, *LOSS_CHUNKS), LOSS_CHUNKS, strict=False)
        if workload.positionwise_head and count <= most_chunks
        if 2 * model.head(1, 1).bytes / before > block_bytes / 2
    ]
    try:
        can_chunk = bool(layers.each(RECOMPUTE_ALL, MLP_CHUNKS))
    except Unsupported:
        can_chunk = False
    # In float16, a layer would be updated before it is known whether a later gradient overflows.
    can_fuse = model.step.train_step.can_fuse and "float16" not in model.step.conditions.dtypes
    fields: dict[str, list[Any]] = {
        "microbatches": counts if accumulate else [1],
        "mlp_chunks": [1, MLP_CHUNKS] if can_chunk else [1],
        "loss_chunks": loss_chunks,
        "fused_update": [False, True] if can_fuse else [False],
        "streamed": [False, True] if can_fuse and has_host_memory(model.cell.target) else [False],
    }
    for field, split in SPLITS.items():
        fields[field] = _proved_counts(model, field, split, fields[field], say)
    return fields


def _proved_counts(
    model: CostModel, field: str, split: Split, counts: list[int], say: Say
) -> list[int]:
    """The numbers of parts that a step would not refuse."""
    step, layout = model.step, model.cell.layout
    devices = layout.batch_shards if split is Split.EXAMPLES and layout.preset.is_mapped else 1
    doubts = step.train_step.within_mesh(
        lambda: {count: step.conditions.doubt(split, count * devices) for count in counts}
    )
    if doubt := next(filter(None, doubts.values()), None):
        say(f"Leaving out {field}, which needs {split.value}: {doubt}")
    return [count for count in counts if not doubts[count]]
