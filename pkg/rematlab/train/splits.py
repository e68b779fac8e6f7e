"""Whether a workload's loss survives being computed in parts: of the batch, or of the sequence."""

import enum
import functools

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr

from rematlab.ir.proof.independence import Unproven
from rematlab.ir.proof.tracing import facts_of_parts, prove_positionwise, resized, traced
from rematlab.remat.chunks import map_positionwise, sequence_length
from rematlab.train.passes import first_context, outline
from rematlab.workload import Block, Context, Tree, Workload


class Split(enum.Enum):
    """A way to compute the loss in parts. The value says what it needs."""

    EXAMPLES = "the examples of a batch to be independent, and the head to give plain sums"
    MLP_POSITIONS = "each Positionwise part to treat every position on its own"
    LOSS_POSITIONS = "the head to be a sum over positions, as positionwise_head says"


def context_for(batch: Tree) -> Context:
    """The embedding's context for a whole batch, at step 0."""
    examples = jnp.arange(len(jax.tree.leaves(batch)[0]), dtype=jnp.int32)
    return first_context(jnp.int32(0), jnp.uint32(0), examples)


def _repeated(block: Block, params: Tree, x: Tree, shared: Tree, ctx: Context) -> Tree:
    """A block in a loop, of which the proof covers any number of trips."""
    return jax.lax.scan(lambda x, _: (block(params, x, shared, ctx), None), x, length=2)[0]


class Splits:
    """The proofs for a workload that `loopable` gave, on batches of one shape.

    Args:
        params: The shapes of its parameters.
        batch: The shapes of a whole batch.
    """

    def __init__(self, workload: Workload, params: Tree, batch: Tree) -> None:
        self._workload, self._params, self._batch = workload, params, batch
        self._size = len(jax.tree.leaves(batch)[0])
        self._doubts: dict[tuple[Split, int], str | None] = {}
        self._trace_examples = functools.cache(self._examples_at)

    def doubt(self, split: Split, parts: int) -> str | None:
        """Why the split into so many parts is not proven exact; None if it is."""
        proofs = {
            Split.EXAMPLES: self._prove_examples,
            Split.MLP_POSITIONS: self._prove_blocks,
            Split.LOSS_POSITIONS: self._prove_head,
        }
        if (split, parts) not in self._doubts:
            try:
                proofs[split](parts)
                self._doubts[split, parts] = None
            except Unproven as error:
                self._doubts[split, parts] = str(error)
        return self._doubts[split, parts]

    def _examples_at(self, size: int) -> ClosedJaxpr:
        workload = self._workload
        is_unrolled = any(stack.unroll for stack in workload.stacks)

        def run(params: Tree, batch: Tree, ctx: Context) -> Tree:
            run_layer = (lambda block, *inputs: block(*inputs)) if is_unrolled else _repeated
            x = outline(workload, params, batch, ctx, run_layer)
            return workload.head(params["outer"], x, batch, ctx)

        batch = resized(self._batch, 0, self._size, size)
        return traced(run, self._params, batch, jax.eval_shape(context_for, batch))

    def _prove_examples(self, parts: int) -> None:
        loss, weight = facts_of_parts(self._trace_examples, self._size, parts, has_offset=False)
        if loss.power not in (None, weight.power):
            raise Unproven("its loss sum and its weight do not grow alike with the batch")

    def _inputs(self) -> tuple[list[tuple[Block, Tree]], Tree, Context]:
        """Each Positionwise part with the shapes of its arguments; the head's `x`; a context."""
        found: list[tuple[Block, Tree]] = []

        def noting(part: Block) -> Block:
            def run(*inputs: Tree) -> Tree:
                found.append((part, jax.eval_shape(lambda: inputs)))
                return part(*inputs)

            return run

        def run(params: Tree, batch: Tree, ctx: Context) -> Tree:
            def run_layer(block: Block, *inputs: Tree) -> Tree:
                return map_positionwise(block, noting)(*inputs)

            return outline(self._workload, params, batch, ctx, run_layer)

        ctx = jax.eval_shape(context_for, self._batch)
        return found, jax.eval_shape(run, self._params, self._batch, ctx), ctx

    def _prove_blocks(self, parts: int) -> None:
        for part, inputs in self._inputs()[0]:
            prove_positionwise(part, inputs, sequence_length(inputs[1]), parts)

    def _prove_head(self, parts: int) -> None:
        _, x, ctx = self._inputs()
        length = sequence_length((x, self._batch))

        def trace(size: int) -> ClosedJaxpr:
            chunk = resized((x, self._batch), 1, length, size)
            return traced(self._workload.head, self._params["outer"], *chunk, ctx)

        facts = facts_of_parts(trace, length, parts, has_offset=True) if length else []
        if {fact.power for fact in facts} - {None, 1}:
            raise Unproven("its loss sum or its weight is no sum over positions")
