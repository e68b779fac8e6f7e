"""Whether a workload's loss survives being computed in parts: of the batch, or of the sequence.

A proof from the jaxpr is tried first. Where there is none, a small trial decides.
"""

import enum
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr
from jax.interpreters.partial_eval import dce_jaxpr

from rematlab.remat.chunks import map_positionwise, sequence_length
from rematlab.remat.trees import floats, with_floats
from rematlab.spec.plan import Plan
from rematlab.train.independence import Growth, Unproven, growths
from rematlab.train.passes import first_context, outline
from rematlab.train.trial import Trial, try_split
from rematlab.workload import Block, Context, Tree, Workload


class Split(enum.Enum):
    """A way to compute the loss in parts. The value says what it needs."""

    EXAMPLES = "the examples of a batch to be independent, and the head to give plain sums"
    MLP_POSITIONS = "each Positionwise part to treat every position on its own"
    LOSS_POSITIONS = "the head to be a sum over positions, as positionwise_head says"


class Verdict(NamedTuple):
    """What is known of a split.

    Attributes:
        doubt: Why there is no proof; None if there is one.
        trial: What a trial found, if one was run and could be.
    """

    doubt: str | None = None
    trial: Trial | None = None


class _SameKey(Context):
    """A context whose key does not follow the split. Masks from any key are equally good."""

    def key(self) -> jax.Array:
        return jax.random.key(self.seed)


def _resized(tree: Tree, axis: int, old: int, new: int) -> Tree:
    def one(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        shape = [new if (i, size) == (axis, old) else size for i, size in enumerate(x.shape)]
        return jax.ShapeDtypeStruct(tuple(shape), x.dtype)

    return jax.tree.map(one, tree)


def context_for(batch: Tree) -> Context:
    """The embedding's context for a whole batch, at step 0."""
    examples = jnp.arange(len(jax.tree.leaves(batch)[0]), dtype=jnp.int32)
    return _SameKey(*first_context(jnp.int32(0), jnp.uint32(0), examples))


def _both_ways(block: Block, params: Tree, x: Tree, *rest: Tree) -> tuple[Tree, Tree]:
    """A block's output, and a gradient of its input, in which a custom derivative shows."""

    def run(varied: Tree) -> tuple[Tree, Tree]:
        y = block(params, with_floats(x, varied), *rest)  # type: ignore[call-arg]
        return floats(y), y

    _, pullback, y = jax.vjp(run, floats(x), has_aux=True)
    # What is summed over examples, such as an auxiliary loss, has a gradient of no example's own.
    seed = jax.tree.map(jnp.ones_like, floats(y))
    return y, [leaf for leaf in jax.tree.leaves(pullback(seed)) if leaf.ndim > 1]


def _trace_chunk(part: Block, inputs: Tree, length: int, size: int) -> ClosedJaxpr:
    params, x, *rest = inputs
    run = functools.partial(_both_ways, part)
    return jax.make_jaxpr(run)(params, _resized(x, 1, length, size), *rest)


def _growths(trace: Callable[[int], ClosedJaxpr], part: int, whole: int) -> list[Growth]:
    # At size 1, broadcasting leaves out operations that the other trace has.
    sizes = max(part, 2), whole if whole > max(part, 2) else 2 * whole
    try:
        traces = list(map(trace, sizes))
    except (TypeError, ValueError, IndexError, AssertionError) as error:
        raise Unproven(f"it fails at another size: {str(error)[:200]}") from error
    smaller, larger = (
        ClosedJaxpr(dce_jaxpr(one.jaxpr, True, instantiate=True)[0], one.consts) for one in traces
    )
    return growths(smaller, larger, sizes)


class Splits:
    """The verdicts for a workload that `loopable` gave, on batches of one shape.

    Args:
        params: The shapes of its parameters.
        batch: The shapes of a whole batch.
    """

    def __init__(self, workload: Workload, params: Tree, batch: Tree) -> None:
        self._workload, self._params, self._batch = workload, params, batch
        self._size = len(jax.tree.leaves(batch)[0])
        self._doubts: dict[tuple[Split, int], str | None] = {}
        self._trials: dict[tuple[Split, int, int], Trial | None] = {}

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

    def verdict(self, split: Split, parts: int, devices: int = 1) -> Verdict:
        """The proof, or else a trial. The parts are those of each of so many devices."""
        if (doubt := self.doubt(split, parts * devices)) is None:
            return Verdict()
        if (key := (split, parts, devices)) not in self._trials:
            fields = {
                Split.EXAMPLES: "microbatches",
                Split.MLP_POSITIONS: "mlp_chunks",
                Split.LOSS_POSITIONS: "loss_chunks",
            }
            plan = Plan.parse({fields[split]: parts})
            self._trials[key] = try_split(self._workload, self._batch, plan, devices)
        return Verdict(doubt, self._trials[key])

    def _prove_examples(self, parts: int) -> None:
        def run(params: Tree, batch: Tree, ctx: Context) -> Tree:
            gradients = []

            def run_layer(*arguments: Tree) -> Tree:
                y, dx = _both_ways(*arguments)
                gradients.append(dx)
                return y

            x = outline(self._workload, params, batch, ctx, run_layer)
            return self._workload.head(params["outer"], x, batch, ctx), gradients

        def trace(size: int) -> ClosedJaxpr:
            batch = _resized(self._batch, 0, self._size, size)
            return jax.make_jaxpr(run)(self._params, batch, jax.eval_shape(context_for, batch))

        loss, weight, *_ = _growths(trace, self._size // parts, self._size)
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
            if length := sequence_length(inputs[1]):
                trace = functools.partial(_trace_chunk, part, inputs, length)
                if not all(growth.is_plain for growth in _growths(trace, length // parts, length)):
                    raise Unproven("it sums over positions, or counts them")

    def _prove_head(self, parts: int) -> None:
        _, x, ctx = self._inputs()
        length = sequence_length((x, self._batch))

        def trace(size: int) -> ClosedJaxpr:
            chunk = _resized((x, self._batch), 1, length, size)
            return jax.make_jaxpr(lambda *args: self._workload.head(*args))(
                self._params["outer"], *chunk, ctx
            )

        if length and {g.power for g in _growths(trace, length // parts, length)} - {None, 1}:
            raise Unproven("its loss sum or its weight is no sum over positions")
