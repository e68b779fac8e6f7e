"""Loss, accuracy and the user's own metrics on a set, without dropout."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from rematlab.axes import on_mesh
from rematlab.cells.workload_step import WorkloadStep
from rematlab.kernels.large_loss import SLICE_LOGITS
from rematlab.loop.optimizer import averaged_params, on_device
from rematlab.remat.chunks import map_chunks, with_chunks
from rematlab.spec.cell import Cell
from rematlab.spec.errors import InputError
from rematlab.spec.model import ModelSpec
from rematlab.train.loopable import loopable
from rematlab.train.passes import first_context, in_microbatches, stack_contexts
from rematlab.train.state import TrainState
from rematlab.train.update import microbatch_count
from rematlab.workload import Tree, Workload

Metric = Callable[[jax.Array, Tree], jax.Array]
"""`metric(logits, batch)` gives a value for each target. They are averaged as the loss is."""


def _accuracy(logits: jax.Array, batch: Tree) -> jax.Array:
    return logits.argmax(-1) == batch["targets"]


def _chunks_for_logits(cell: Cell) -> int:
    """The step's loss may never hold its logits, but accuracy needs them."""
    model, length = cell.model, (cell.seq_len or 1) // cell.context_parallel
    if not isinstance(model, ModelSpec) or model.task != "causal_lm":
        return 1
    logits = cell.batch_size // cell.batch_shards * length * (model.vocab or 0)
    return min(-(-logits // SLICE_LOGITS), length)


def final_stream(workload: Workload, params: Tree, batch: Tree) -> tuple[Tree, Any]:
    """The head's input and context. Layers reach the device one at a time, and nothing is kept."""
    ctx = first_context(0, jnp.uint32(0), jnp.arange(len(jax.tree.leaves(batch)[0])))
    contexts = stack_contexts(workload, ctx)
    x, shared = workload.embed(params["outer"], batch, ctx)
    for stack, stacked, first in zip(workload.stacks, params["stacks"], contexts, strict=False):
        if stack.enter:
            x, shared = stack.enter(params["outer"], (x, shared), batch, first)

        def layer(x: Tree, one: Any, block: Any = stack.block, rest: Any = (shared, first)) -> Any:
            return block(on_device(one[1]), x, rest[0], rest[1]._replace(layer=one[0])), None

        x, _ = jax.lax.scan(layer, x, (first.layer + jnp.arange(stack.layers), stacked))
    return x, contexts[-1]


class Evaluation:
    """It runs in the plan's microbatches and chunks, so that it fits where the step does."""

    def __init__(
        self,
        step: WorkloadStep,
        workload: Workload,
        metrics: Mapping[str, Metric],
        has_ema: bool,
    ) -> None:
        if metrics and not workload.logits:
            raise InputError(
                "metrics: this workload has no `logits` to compute them from. Add that"
            )
        workload = loopable(workload)
        cell, self._mesh = step.cell, step.train_step.batch_sharding.mesh
        stacks = tuple(
            dataclasses.replace(s, block=with_chunks(s.block, cell.plan.mlp_chunks))
            for s in workload.stacks
        )
        self._workload, self._has_ema = dataclasses.replace(workload, stacks=stacks), has_ema
        self._metrics = {"accuracy": _accuracy, **metrics} if workload.logits else {}
        self.names = [
            f"{p}{n}" for p in ("", "ema_")[: 1 + has_ema] for n in ("loss", *self._metrics)
        ]
        # A user's metric may look across positions, so it gets them all.
        self._chunks = 1 if metrics else max(cell.plan.loss_chunks, _chunks_for_logits(cell))
        self._parts = microbatch_count(cell.plan, cell.batch_size // cell.batch_shards)
        self._sums = jax.jit(self._sum_all)

    def _sum_head(self, outer: Tree, x: Tree, batch: Tree, ctx: Any) -> dict[str, Any]:
        workload = self._workload
        sums = dict(zip(("loss", "weight"), workload.head(outer, x, batch, ctx), strict=True))
        if workload.logits:
            logits = workload.logits(outer, x, batch, ctx)
            sums |= {
                n: (f(logits, batch) * batch.get("weights", 1)).sum()
                for n, f in self._metrics.items()
            }
        return {name: jnp.asarray(value, jnp.float32) for name, value in sums.items()}

    def _sum(self, params: Tree, batch: Tree) -> dict[str, Any]:
        def of_chunk(inputs: Any, ctx: Any) -> dict[str, Any]:
            x, batch = inputs
            return self._sum_head(params["outer"], x, batch, ctx)

        x, ctx = final_stream(self._workload, params, batch)
        if self._chunks == 1:
            return of_chunk((x, batch), ctx)
        chunks = map_chunks(of_chunk, (x, batch), ctx, self._chunks, "loss_chunks")
        return jax.tree.map(lambda *sums: jnp.concatenate(sums).sum(), *chunks)

    def _sum_all(self, state: TrainState, batch: Tree) -> dict[str, Any]:
        parts = in_microbatches(batch, self._parts)
        versions = {"": state.params}
        if self._has_ema:
            versions["ema_"] = averaged_params(state.params, state.opt_state)
        with on_mesh(self._mesh.abstract_mesh):
            return {
                prefix + name: values.sum()
                for prefix, params in versions.items()
                for name, values in jax.lax.map(
                    lambda one, p=params: self._sum(p, one), parts
                ).items()
            }

    def __call__(self, state: TrainState, batches: Iterable[Tree]) -> dict[str, float]:
        totals: Any = collections.defaultdict(float)
        for batch in batches:
            for name, value in self._sums(state, batch).items():
                totals[name] += float(value)
        return {name: totals[name] / totals["weight"] for name in self.names if totals["weight"]}
