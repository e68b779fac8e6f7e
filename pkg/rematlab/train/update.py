"""One train step as a pure function: gradients, their mean over devices, and the update."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from rematlab.remat.store import Gradients
from rematlab.remat.trees import add, floats, with_floats, zero_gradient
from rematlab.spec.errors import Unsupported
from rematlab.spec.plan import Plan
from rematlab.train import adasum
from rematlab.train.fsdp import Shards
from rematlab.train.fused import STATE_SCOPE, Updates
from rematlab.train.passes import backpropagate, loss_and_weight
from rematlab.train.state import TrainState
from rematlab.workload import Context, Tree, Workload


def microbatch_count(plan: Plan, per_device: int) -> int:
    """How many microbatches each device runs."""
    count = per_device if plan.microbatches == "max" else plan.microbatches
    if per_device % count:
        raise Unsupported(
            f"microbatches: {count} does not divide the batch of {per_device} on each device. "
            "Use a divisor of it, or `max`"
        )
    return count


def first_context(step: Any, seed: Any, examples: Any) -> Context:
    """The embedding's context."""
    return Context(seed, step, jnp.int32(-1), examples, jnp.int32(0))


def _split(batch: Tree, ctx: Context, count: int) -> tuple[Tree, Context]:
    """A leading axis of microbatches. Each takes every count-th example, so none changes device."""

    def split(x: jax.Array) -> jax.Array:
        if x.ndim == 0:
            return jnp.broadcast_to(x, (count,))
        return x.reshape(len(x) // count, count, *x.shape[1:]).swapaxes(0, 1)

    return jax.tree.map(split, (batch, ctx))


@dataclass(frozen=True)
class Update:
    """`(state, batch, examples) -> (state, metrics)`.

    Attributes:
        optimizer: The user's own, for one layer or for `outer`. The state has it for all.
        axis: The `shard_map` axis to sum over, or None where the compiler places the sums.
        shards: Under FSDP, how `outer` and each stack are stored.
    """

    workload: Workload
    optimizer: optax.GradientTransformation
    plan: Plan
    microbatches: int
    axis: tuple[str, ...] | None
    shards: Sequence[Shards]

    def __call__(self, state: TrainState, batch: Tree, examples: jax.Array) -> Any:
        inputs = batch, first_context(state.step, state.seed, examples)
        if self.microbatches > 1:
            inputs = _split(*inputs, self.microbatches)
        if self.plan.updates_in_backward:
            state, totals = self._fused(state, *inputs)
        else:
            gradient = self._accumulated if self.microbatches > 1 else self._plain
            totals, sums = gradient(state.params, *inputs)
            totals = self._sum(totals)
            params, opt_state = self._apply(state.tx, state.params, state.opt_state, sums, totals)
            state = state.replace(step=state.step + 1, params=params, opt_state=opt_state)
        return state, {"loss": self._divide(totals[0], totals), "weight": totals[1]}

    def _plain(self, params: Tree, batch: Tree, ctx: Context) -> tuple[jax.Array, Tree]:
        # JAX's own backward pass would keep every layer's gathered weights.
        if self.shards:
            totals, d_outer, stacks = self._added(params, zero_gradient(params), batch, ctx)
            return totals, {"outer": d_outer, "stacks": stacks}

        def loss_sum(trained: Tree) -> tuple[jax.Array, jax.Array]:
            whole = with_floats(params, trained)
            totals = loss_and_weight(self.workload, self.plan, whole, batch, ctx)
            return totals[0], totals

        sums, totals = jax.grad(loss_sum, has_aux=True)(floats(params))
        return totals, sums

    def _added(self, params: Tree, sums: Tree, batch: Tree, ctx: Context) -> Any:
        """The totals, the gradient of `outer`, and those of the stacks added to `sums`."""
        stores = list(map(Gradients, params["stacks"], sums["stacks"]))
        totals, d_outer, stores = backpropagate(
            self.workload, self.plan, params["outer"], stores, batch, ctx, shards=self.shards
        )
        return totals, d_outer, tuple(store.total for store in stores)

    def _accumulated(self, params: Tree, batch: Tree, ctx: Context) -> tuple[jax.Array, Tree]:
        # Adding layer by layer needs one copy of the gradient; adding jax.grad's result needs two.
        def body(so_far: Any, one: Any) -> Any:
            totals, sums = so_far
            more, d_outer, stacks = self._added(params, sums, *one)
            return (totals + more, {"outer": add(sums["outer"], d_outer), "stacks": stacks}), None

        return lax.scan(body, (jnp.zeros(2, jnp.float32), zero_gradient(params)), (batch, ctx))[0]

    def _fused(self, state: TrainState, batch: Tree, ctx: Context) -> tuple[TrainState, jax.Array]:
        parts = zip(state.params["stacks"], state.opt_state["stacks"], strict=True)
        totals, d_outer, stores = backpropagate(
            self.workload,
            self.plan,
            state.params["outer"],
            [
                Updates(part, stack.layers, self._update_part, self.plan.streamed)
                for part, stack in zip(parts, self.workload.stacks, strict=True)
            ],
            batch,
            ctx,
            microbatched=self.microbatches > 1,
            shards=self.shards,
            prepare=lambda store, totals: store.begin(self._sum(totals)),
        )
        totals = self._sum(totals)
        outer = self._update_part(state.params["outer"], state.opt_state["outer"], d_outer, totals)
        params, opt_state = (
            {"outer": outer[i], "stacks": tuple(store.stacked[i] for store in stores)}
            for i in (0, 1)
        )
        return state.replace(step=state.step + 1, params=params, opt_state=opt_state), totals

    def _update_part(self, params: Tree, opt_state: Tree, sums: Tree, totals: jax.Array) -> Any:
        return self._apply(self.optimizer, params, opt_state, sums, totals)

    def _apply(self, tx: Any, params: Tree, opt_state: Tree, sums: Tree, totals: jax.Array) -> Any:
        with jax.named_scope(STATE_SCOPE):
            grads = self._mean(sums, totals, stacked=tx is not self.optimizer)
            updates, opt_state = tx.update(grads, opt_state, floats(params))
            return with_floats(params, optax.apply_updates(floats(params), updates)), opt_state

    def _sum(self, tree: Tree) -> Tree:
        return tree if self.axis is None else lax.psum(tree, self.axis)

    def _adasum(self, sums: Tree) -> Tree:
        # Adasum takes each device's mean, which is its sum over its share of the total weight.
        axis = self.axis or ()
        return jax.tree.map(lambda x: adasum.combined(x, axis) * lax.axis_size(axis), sums)

    def _combined(self, sums: Tree, stacked: bool) -> Tree:
        if self.axis is None or not isinstance(self.optimizer, adasum.Adasum):
            return self._sum(sums)
        if not stacked:
            return self._adasum(sums)
        pairs = zip(self.workload.stacks, sums["stacks"], strict=True)
        stacks = tuple(jax.vmap(self._adasum, axis_size=stack.layers)(one) for stack, one in pairs)
        return {"outer": self._adasum(sums["outer"]), "stacks": stacks}

    def _mean(self, sums: Tree, totals: jax.Array, stacked: bool) -> Tree:
        return jax.tree.map(lambda x: self._divide(x, totals), self._combined(sums, stacked))

    @staticmethod
    def _divide(x: jax.Array, totals: jax.Array) -> jax.Array:
        # A batch of nothing but padding has no loss and no gradient.
        scale = 1 / jnp.where(totals[1] == 0, 1, totals[1])
        return (x.astype(jnp.promote_types(x.dtype, jnp.float32)) * scale).astype(x.dtype)
