"""Checks, for each shape of batch, that a plan leaves a workload's maths alone."""

import jax
import jax.numpy as jnp

from rematlab.ir.jaxprs import dtypes_in, equations
from rematlab.ir.pruning import without_dead_code
from rematlab.remat.chunks import AUTO_CHUNKS
from rematlab.remat.trees import floats
from rematlab.spec.errors import Unsupported
from rematlab.spec.plan import Plan
from rematlab.train.passes import outline
from rematlab.train.splits import Split, Splits, context_for
from rematlab.workload import Tree, Workload, original_of


class Conditions:
    """What holds of a workload on batches of one shape. Making it examines a user's model.

    Args:
        workload: As the user gave it.
        looped: What `loopable` made of it.
        params: The shapes of its parameters.
        batch: The shapes of a whole batch.

    Attributes:
        dtypes: The names of those that it computes in.
        has_custom_vjp: Whether a user's model has a backward rule of its own.
    """

    def __init__(self, workload: Workload, looped: Workload, params: Tree, batch: Tree) -> None:
        self._splits = None if workload.checks.built_in else Splits(looped, params, batch)
        self.dtypes = {str(leaf.dtype) for leaf in jax.tree.leaves(floats(params))}
        self.has_custom_vjp = False
        if workload.checks.built_in and workload.matrix_dtype:
            self.dtypes.add(str(jnp.dtype(workload.matrix_dtype)))
            return

        def forward(params: Tree, batch: Tree) -> Tree:
            ctx = context_for(batch)
            x = outline(looped, params, batch, ctx, lambda block, *inputs: block(*inputs))
            return looped.head(params["outer"], x, batch, ctx)

        closed = jax.make_jaxpr(forward)(params, batch)
        self.dtypes |= dtypes_in(closed.jaxpr)
        names = (one.primitive.name for one in equations(without_dead_code(closed).jaxpr))
        self.has_custom_vjp = not workload.checks.built_in and "custom_vjp_call" in names
        if original := original_of(workload):
            original.examine(batch)

    @property
    def rounds_to_16_bits(self) -> bool:
        """Whether `reversible` may be refused."""
        return bool({"bfloat16", "float16"} & self.dtypes)

    def doubt(self, split: Split, parts: int) -> str | None:
        """Why a split into so many parts is not proven exact; None if it is."""
        return self._splits.doubt(split, parts) if self._splits and parts > 1 else None

    def check(self, plan: Plan, microbatches: int, mapped_devices: int) -> None:
        """Raises Unsupported if the plan, under `shard_map` on so many devices, may be inexact."""
        if plan.updates_in_backward and "float16" in self.dtypes:
            raise Unsupported(
                f"{'streamed' if plan.streamed else 'fused_update'}: updates a layer before it is "
                "known whether another's float16 gradient overflows, and so would take part of "
                "such a step. Remove it, or use bfloat16 or float32"
            )
        chunks = AUTO_CHUNKS if plan.mlp_chunks == "auto" else plan.mlp_chunks
        splits = [
            ("sharding: shard_map", Split.EXAMPLES, mapped_devices, "Use `sharding: dp`"),
            ("mlp_chunks", Split.MLP_POSITIONS, chunks, "Remove it"),
            ("loss_chunks", Split.LOSS_POSITIONS, plan.loss_chunks, "Remove it"),
        ]
        if microbatches > 1:
            splits[0] = "microbatches", Split.EXAMPLES, microbatches * mapped_devices, "Remove it"
        for setting, split, parts, remedy in splits:
            if doubt := self.doubt(split, parts):
                raise Unsupported(
                    f"{setting}: needs {split.value}. That cannot be proved of this model: "
                    f"{doubt}. {remedy}, or change the model"
                )
