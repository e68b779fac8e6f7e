"""Lists the tensors that a plan holds when the forward pass ends, on one device."""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Var

from rematlab.analysis.estimate.graph import Graph
from rematlab.analysis.tensors import name_and_source, tensor_row
from rematlab.cells.on_device import Group, Specs, local_shape
from rematlab.ir.checkpoint_names import names_on
from rematlab.ir.jaxprs import Atom, bodies, equations, type_of
from rematlab.ir.primitives import traits_of
from rematlab.remat.layer import Recording
from rematlab.remat.policy import checkpointed
from rematlab.remat.rewrite import DOT_NAME, with_numbered_dots
from rematlab.remat.stack import make_schedule
from rematlab.remat.trees import layer_shapes, tree_bytes
from rematlab.spec.plan import BLOCK_INPUT, TENSOR_CLASSES, Choice, Plan
from rematlab.spec.values import Row
from rematlab.train.fsdp import gathered
from rematlab.train.passes import embed_block, first_context, head_block
from rematlab.train.update import microbatch_count
from rematlab.workload import Block, Stack, Tree

if TYPE_CHECKING:
    from rematlab.cells.workload_step import WorkloadStep


class Recorded(NamedTuple):
    """A block's forward pass.

    Attributes:
        graph: The pass as each device runs it. None unless several work on each example.
    """

    recording: Recording
    graph: Graph | None


def kept_rows(recorded: Recorded, count: int = 1, input_name: str = BLOCK_INPUT) -> Iterator[Row]:
    """Rows of the residuals table for what one device keeps of so many forward passes."""
    recording, graph = recorded
    jaxpr = recording.jaxpr.jaxpr
    pairs = zip(jaxpr.outvars, graph.outputs if graph else (), strict=False)
    shapes = {id(var): local_shape(tensor) for var, tensor in pairs}
    makers: dict[Atom, JaxprEqn] = {var: one for one in jaxpr.eqns for var in one.outvars}
    places = zip(recording.residuals, recording.given, strict=True)
    kept = (var for var, place in places if place is None and isinstance(var, Var))
    for var in dict.fromkeys(var for var in kept if type_of(var).shape):
        origin: Atom = var
        aval = type_of(var)
        if graph:
            aval = ShapedArray(shapes[id(var)], aval.dtype, memory_space=aval.memory_space)
        while isinstance(origin, Var) and origin in makers and traits_of(makers[origin]).is_wrapper:
            origin = makers[origin].invars[makers[origin].outvars.index(origin)]
        if origin not in makers:
            yield tensor_row(input_name if origin in jaxpr.invars else "constant", "", aval, count)
            continue
        name, source = name_and_source(makers[origin])
        if bodies(makers[origin]):
            name = min(names_on(origin, jaxpr), default=name)
        yield tensor_row(name, source, aval, count)


def _kept_names(recording: Recording) -> set[str]:
    return {name for var in recording.residuals for name in names_on(var, recording.jaxpr.jaxpr)}


class Parts:
    """The blocks of a cell's workload, each with the shapes of its inputs for one microbatch.

    Use it within `step.tracing()`.

    Attributes:
        stacks: Each stack, and its block's arguments.
        head_inputs: The head's arguments.
        group: The devices that those shapes are for.
    """

    def __init__(self, step: "WorkloadStep", size: int | None = None) -> None:
        cell, workload = step.cell, step.workload
        self._workload = workload
        self._gathered, self.group = cell.layout.splits_weights, Group(cell.layout)
        per_device = cell.batch_size // cell.batch_shards
        microbatches = microbatch_count(cell.plan, per_device)
        # A fused update loops over microbatches inside each layer, so it holds all of them.
        self._copies = microbatches if cell.plan.updates_in_backward else 1
        size = (size or per_device // microbatches) * self.group.batch_shards
        ctx = jax.eval_shape(lambda: first_context(0, jnp.uint32(0), jnp.arange(size)))
        batch = step.batch_shapes(size)
        params = jax.eval_shape(lambda: workload.init(jax.random.key(0)))
        self.stacks = []
        x, shared = jax.eval_shape(workload.embed, params["outer"], batch, ctx)
        for stack, stacked in zip(workload.stacks, params["stacks"], strict=True):
            if stack.enter:
                x, shared = jax.eval_shape(stack.enter, params["outer"], (x, shared), batch, ctx)
            self.stacks.append((stack, (layer_shapes(stacked), x, shared, ctx)))
        self.head_inputs = (params["outer"], x, batch, ctx)
        stored = step.train_step.state_shapes.params
        self._weight_specs = {
            id(inputs[0]): [jax.P(*gathered(x.sharding.spec)[1:]) for x in jax.tree.leaves(own)]
            for (_, inputs), own in zip(self.stacks, stored["stacks"], strict=True)
        }
        outer = jax.tree.leaves(stored["outer"])
        self._weight_specs[id(params["outer"])] = [gathered(x.sharding.spec) for x in outer]

    def weight_specs(self, params: Tree) -> Specs:
        """How the parameters in one of this object's inputs are split while they are in use."""
        return self._weight_specs[id(params)]

    def weight_bytes(self, params: Tree) -> int:
        """The size of one device's part of those parameters while they are in use."""
        return tree_bytes(self.group.shares(params, self.weight_specs(params)))

    def stream_shares(self, x: Tree) -> list[jax.ShapeDtypeStruct]:
        """One device's part of a block's input."""
        return self.group.shares(x, self.group.stream_specs(x))

    def names(self, numbered: bool = False) -> list[str]:
        """The blocks' checkpoint names, with dot_0 and so on if `numbered` or if they have none."""
        blocks = [
            (with_numbered_dots(stack.block) if numbered else stack.block, inputs)
            for stack, inputs in self.stacks
        ]
        names = [
            equation.params["name"]
            for block, inputs in blocks
            for equation in equations(jax.make_jaxpr(block)(*inputs).jaxpr)
            if equation.primitive.name == "name"
        ]
        return list(dict.fromkeys(names)) if names or numbered else self.names(numbered=True)

    def idle_names(self, choice: Choice, plan: Plan) -> set[str]:
        """The names that a choice saves and the blocks have, but that no backward pass reads."""
        asked = {*choice.save, *choice.offload} - {BLOCK_INPUT, *TENSOR_CLASSES}
        if not asked:
            return set()
        kept = {
            name
            for stack, inputs in self.stacks
            for name in _kept_names(
                self.recorded(checkpointed(stack.block, choice, plan.mlp_chunks), inputs).recording
            )
        }
        return asked.intersection(self.names(any(map(DOT_NAME.fullmatch, asked)))) - kept

    def recorded(self, block: Block, inputs: Tree) -> Recorded:
        """A block's forward pass, as the step would record it."""
        params, x, shared, ctx = inputs
        with self.group.tracing():
            recording = Recording(block, params, x, shared, ctx, self._gathered)
        if self.group.size == 1:
            return Recorded(recording, None)
        specs = [*self.group.stream_specs(x), *self.weight_specs(params)]
        return Recorded(recording, self.group.graph(recording.jaxpr.jaxpr, specs))

    def saved(self, plan: Plan) -> list[Row]:
        """Rows of the residuals table, largest first."""
        head = head_block(self._workload, plan.loss_chunks)
        parts = {
            "embed": self._outer_part(embed_block(self._workload), None, self._copies),
            **{f"stack {i}": self._stack(plan, *stack) for i, stack in enumerate(self.stacks)},
            "head": self._outer_part(head, self.head_inputs[1], 1),
        }
        counts: Counter[tuple[tuple[str, str], ...]] = Counter()
        sizes: Counter[tuple[tuple[str, str], ...]] = Counter()
        for part, rows in parts.items():
            for row in rows:
                count, size = row.pop("count"), row.pop("bytes")
                key = (("part", part), *row.items())
                counts[key] += count
                sizes[key] += size
        return [dict(key, count=counts[key], bytes=size) for key, size in sizes.most_common()]

    def one_layer_bytes(self) -> int:
        """What the largest layer keeps with no recomputation: the backward pass needs that much."""
        return max(
            sum(row["bytes"] for row in kept_rows(self.recorded(stack.block, inputs)))
            for stack, inputs in self.stacks
        )

    def _outer_part(self, block: Block, x: Tree, count: int) -> Iterator[Row]:
        # The batch gets no gradient, so nothing is kept for its sake.
        def run(outer: Tree, x: Tree, _: None, rest: Tree) -> Tree:
            return block(outer, x, *rest)

        outer, _, *rest = self.head_inputs
        return kept_rows(self.recorded(run, (outer, x, None, rest)), count, "head_input")

    def _stack(self, plan: Plan, stack: Stack, inputs: Tree) -> Iterator[Row]:
        held = make_schedule(stack, plan).held()
        for leaf in self.stream_shares(inputs[1]) if held.inputs else ():
            yield tensor_row(BLOCK_INPUT, "", leaf, held.inputs * self._copies)
        for choice, layers in held.recorded.items():
            block = checkpointed(stack.block, choice, plan.mlp_chunks)
            yield from kept_rows(self.recorded(block, inputs), layers * self._copies)
