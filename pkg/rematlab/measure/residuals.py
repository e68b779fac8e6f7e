"""Lists the tensors that a plan holds when the forward pass ends, on one device."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import Var

from rematlab.measure.flops import equations
from rematlab.measure.program import Program, tree_bytes
from rematlab.remat.layer import Recording
from rematlab.remat.policy import checkpointed
from rematlab.remat.stack import make_schedule
from rematlab.results.store import Row
from rematlab.spec.plan import BLOCK_INPUT, Plan
from rematlab.train.passes import embed_block, head_block
from rematlab.train.update import first_context, microbatch_count
from rematlab.workload import Block, Tree

# JAX wraps a saved value in these, between the operation that made it and the pullback.
_WRAPPERS = ("reduce_precision", "device_put", "optimization_barrier")


def _row(name: str, source: str, aval: Any, count: int) -> Row:
    return {
        "name": name,
        "source": source,
        "shape": f"[{', '.join(map(str, aval.shape))}]",
        "dtype": str(aval.dtype),
        "count": count,
        "bytes": count * tree_bytes(aval),
        "memory": "host"
        if getattr(aval, "memory_space", None) == jax.memory.Space.Host
        else "device",
    }


def _kept(recording: Recording, count: int, input_name: str) -> Iterator[Row]:
    jaxpr = recording.jaxpr.jaxpr
    makers = {var: equation for equation in jaxpr.eqns for var in equation.outvars}
    pairs = zip(recording.residuals, recording.given, strict=True)
    kept: Iterator[Any] = (var for var, place in pairs if place is None and isinstance(var, Var))
    for var in dict.fromkeys(var for var in kept if var.aval.shape):
        origin = var
        while origin in makers and makers[origin].primitive.name in _WRAPPERS:
            origin = makers[origin].invars[makers[origin].outvars.index(origin)]
        if origin not in makers:
            yield _row(input_name if origin in jaxpr.invars else "constant", "", var.aval, count)
            continue
        maker = makers[origin]
        name = maker.params["name"] if maker.primitive.name == "name" else f"({maker.primitive})"
        source = source_info_util.summarize(maker.source_info).rpartition("/")[2].split(" (")[0]
        yield _row(name, source, var.aval, count)


class Parts:
    """The blocks of a cell's workload, each with the shapes of its inputs for one microbatch."""

    def __init__(self, program: Program) -> None:
        cell, workload = program.cell, program.workload
        self._workload = workload
        per_device = cell.batch_size // cell.devices
        microbatches = microbatch_count(cell.plan, per_device)
        # A fused update loops over microbatches inside each layer, so it holds all of them.
        self._copies = microbatches if cell.plan.updates_in_backward else 1
        size = per_device // microbatches
        self._ctx = jax.eval_shape(lambda: first_context(0, jnp.uint32(0), jnp.arange(size)))
        self._batch = program.batch_shapes(size)
        params = jax.eval_shape(lambda: workload.init(jax.random.key(0)))
        self._outer = params["outer"]
        self._stacks = []
        x, shared = jax.eval_shape(workload.embed, self._outer, self._batch, self._ctx)
        for stack, stacked in zip(workload.stacks, params["stacks"], strict=True):
            if stack.enter:
                x, shared = jax.eval_shape(
                    stack.enter, self._outer, (x, shared), self._batch, self._ctx
                )
            layer = jax.tree.map(lambda p: jax.ShapeDtypeStruct(p.shape[1:], p.dtype), stacked)
            self._stacks.append((stack, (layer, x, shared, self._ctx)))
        self._output = x

    def names(self) -> set[str]:
        """The checkpoint names in the blocks."""
        return {
            equation.params["name"]
            for stack, inputs in self._stacks
            for equation in equations(jax.make_jaxpr(stack.block)(*inputs).jaxpr)
            if equation.primitive.name == "name"
        } | {BLOCK_INPUT}

    def saved(self, plan: Plan) -> list[Row]:
        """Rows of the residuals table, largest first."""
        head = head_block(self._workload, plan.loss_chunks)
        parts = {
            "embed": self._outer_part(embed_block(self._workload), None, self._copies),
            **{f"stack {i}": self._stack(plan, *stack) for i, stack in enumerate(self._stacks)},
            "head": self._outer_part(head, self._output, 1),
        }
        counts: Counter[Any] = Counter()
        sizes: Counter[Any] = Counter()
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
            sum(row["bytes"] for row in _kept(Recording(stack.block, *inputs), 1, BLOCK_INPUT))
            for stack, inputs in self._stacks
        )

    def _outer_part(self, block: Block, x: Tree, count: int) -> Iterator[Row]:
        # The batch gets no gradient, so nothing is kept for its sake.
        def run(outer: Tree, x: Tree, _: None, rest: Any) -> Tree:
            return block(outer, x, *rest)

        rest: Any = (self._batch, self._ctx)
        return _kept(Recording(run, self._outer, x, None, rest), count, "head_input")

    def _stack(self, plan: Plan, stack: Any, inputs: Any) -> Iterator[Row]:
        held = make_schedule(stack, plan).held()
        for leaf in jax.tree.leaves(inputs[1]) if held.inputs else ():
            yield _row(BLOCK_INPUT, "", leaf, held.inputs * self._copies)
        for choice, layers in held.recorded.items():
            recording = Recording(checkpointed(stack.block, choice, plan.mlp_chunks), *inputs)
            yield from _kept(recording, layers * self._copies, BLOCK_INPUT)
