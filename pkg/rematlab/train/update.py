"""One train step as a pure function: gradients, their mean over devices, and the update."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from rematlab.ir.scopes import STATE_SCOPE
from rematlab.remat.store import Gradients
from rematlab.remat.trees import add, floats, sum_dtype, with_floats, zero_gradient, zero_sum
from rematlab.spec.errors import Unsupported
from rematlab.spec.plan import Plan
from rematlab.train import adasum
from rematlab.train.fsdp import Shards
from rematlab.train.fused import Updates
from rematlab.train.loss_scale import LossScale, all_finite, token_count
from rematlab.train.optimizer import Arranged
from rematlab.train.optimizer_view import optimizer_dtype
from rematlab.train.passes import (
    backpropagate,
    expected_weight,
    first_context,
    in_microbatches,
    loss_and_weight,
)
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


def _inverse(weight: jax.Array) -> jax.Array:
    # A batch of nothing but padding has no loss and no gradient.
    return 1 / jnp.where(weight == 0, 1, weight)


@dataclass(frozen=True)
class Update:
    """`(state, batch, examples) -> (state, metrics)`.

    Attributes:
        axis: The `shard_map` axis to sum over, or None where the compiler places the sums.
        shards: Under FSDP, how `outer` and each stack are stored.
        uses_adasum: Whether the devices' gradients are combined by Adasum.
        scales_loss: Whether the model computes in float16. A step that overflows is then left out.
        has_custom_vjp: Whether the model has a derivative that may not be linear, as clipping is.
    """

    workload: Workload
    optimizer: Arranged
    plan: Plan
    microbatches: int
    axis: tuple[str, ...] | None
    shards: Sequence[Shards]
    uses_adasum: bool
    scales_loss: bool
    has_custom_vjp: bool

    def __call__(self, state: TrainState, batch: Tree, examples: jax.Array) -> Any:
        inputs = batch, first_context(state.step, state.seed, examples)
        weight = self._weight(state.params, inputs)
        weight, tokens = self._sum(jnp.stack([weight, token_count(batch)]))
        seed = _inverse(weight)
        if self.scales_loss:
            scale = (state.loss_scale or LossScale.unset()).started(tokens)
            seed *= scale.factor
        if self.microbatches > 1:
            inputs = in_microbatches(inputs, self.microbatches)
        update = self._fused if self.plan.updates_in_backward else self._after_backward
        totals, params, opt_state, overflowed = update(state, *inputs, seed)
        state = state.replace(step=state.step + 1, params=params, opt_state=opt_state)
        metrics = {"loss": totals[0] * _inverse(totals[1]), "weight": totals[1]}
        if self.scales_loss:
            state = state.replace(loss_scale=state.loss_scale and scale.after(overflowed))
            metrics |= {"loss_scale": scale.factor, "overflowed": overflowed}
        return state, metrics

    def _weight(self, params: Tree, inputs: tuple[Tree, Context]) -> jax.Array:
        """What the backward pass starts from. JAX's own derivatives are linear, so any would do."""
        if not self.has_custom_vjp:
            return expected_weight(self.workload, params, *inputs)
        weight = functools.partial(expected_weight, self.workload, params, plan=self.plan)
        return lax.map(lambda one: weight(*one), in_microbatches(inputs, self.microbatches)).sum()

    def _after_backward(self, state: TrainState, batch: Tree, ctx: Context, seed: jax.Array) -> Any:
        gradient = self._accumulated if self.microbatches > 1 else self._plain
        totals, sums = gradient(state.params, batch, ctx, seed)
        totals, whole = self._sum(totals), self.optimizer.whole
        return totals, *self._apply(whole, seed, state.params, state.opt_state, sums, totals)

    def _plain(
        self, params: Tree, batch: Tree, ctx: Context, seed: jax.Array
    ) -> tuple[jax.Array, Tree]:
        # JAX's own backward pass would keep every layer's gathered weights.
        if self.shards:
            totals, d_outer, stacks = self._added(params, zero_gradient(params), batch, ctx, seed)
            return totals, {"outer": d_outer, "stacks": stacks}

        def loss(trained: Tree) -> tuple[jax.Array, jax.Array]:
            whole = with_floats(params, trained)
            totals = loss_and_weight(self.workload, self.plan, whole, batch, ctx)
            return totals[0] * seed, totals

        sums, totals = jax.grad(loss, has_aux=True)(floats(params))
        return totals, sums

    def _added(self, params: Tree, sums: Tree, batch: Tree, ctx: Context, seed: jax.Array) -> Any:
        """The totals, the gradient of `outer`, and those of the stacks added to `sums`."""
        stores = list(map(Gradients, params["stacks"], sums["stacks"]))
        totals, d_outer, stores = backpropagate(
            self.workload, self.plan, params["outer"], stores, batch, ctx, seed, shards=self.shards
        )
        return totals, d_outer, tuple(store.total for store in stores)

    def _accumulated(
        self, params: Tree, batch: Tree, ctx: Context, seed: jax.Array
    ) -> tuple[jax.Array, Tree]:
        # Adding layer by layer needs one copy of the gradient; adding jax.grad's result needs two.
        def body(so_far: Any, one: tuple[Tree, Context]) -> Any:
            totals, sums = so_far
            more, d_outer, stacks = self._added(params, sums, *one, seed)
            return (totals + more, {"outer": add(sums["outer"], d_outer), "stacks": stacks}), None

        return lax.scan(body, (jnp.zeros(2, jnp.float32), zero_sum(params)), (batch, ctx))[0]

    def _fused(self, state: TrainState, batch: Tree, ctx: Context, seed: jax.Array) -> Any:
        def update(optimizer: optax.GradientTransformationExtraArgs, *inputs: Tree) -> Any:
            # Nothing overflows, since a fused update is refused in float16.
            return self._apply(optimizer, seed, *inputs)[:2]

        of_outer, *of_layers = (functools.partial(update, part) for part in self.optimizer.parts)
        parts = zip(state.params["stacks"], state.opt_state["stacks"], strict=True)
        totals, d_outer, stores = backpropagate(
            self.workload,
            self.plan,
            state.params["outer"],
            [
                Updates(part, stack.layers, own, self.plan.streamed)
                for part, stack, own in zip(parts, self.workload.stacks, of_layers, strict=True)
            ],
            batch,
            ctx,
            seed,
            microbatched=self.microbatches > 1,
            shards=self.shards,
            prepare=lambda store, totals: store.begin(self._sum(totals)),
        )
        totals = self._sum(totals)
        outer = of_outer(state.params["outer"], state.opt_state["outer"], d_outer, totals)
        params, opt_state = (
            {"outer": outer[i], "stacks": tuple(store.stacked[i] for store in stores)}
            for i in (0, 1)
        )
        return totals, params, opt_state, False

    def _apply(
        self,
        optimizer: optax.GradientTransformationExtraArgs,
        seed: jax.Array,
        params: Tree,
        opt_state: Tree,
        sums: Tree,
        totals: jax.Array,
    ) -> tuple[Tree, Tree, jax.Array]:
        """The new parameters and optimizer state, and whether the gradient overflowed."""
        trained, inverse = floats(params), _inverse(totals[1])

        def mean(total: jax.Array, param: jax.Array) -> jax.Array:
            wide = total.astype(sum_dtype(total.dtype)) * (inverse / seed)
            return wide.astype(optimizer_dtype(param.dtype))

        with jax.named_scope(STATE_SCOPE):
            combined = self._combined(sums, stacked=optimizer is self.optimizer.whole)
            grads = jax.tree.map(mean, combined, trained)
            updates, new_state = optimizer.update(
                grads, opt_state, trained, value=totals[0] * inverse
            )
            new, overflowed = (optax.apply_updates(trained, updates), new_state), jnp.bool(False)
            if self.scales_loss:
                overflowed = ~all_finite(grads)
                new = optax.tree.where(overflowed, (trained, opt_state), new)
            return with_floats(params, new[0]), new[1], overflowed

    def _sum(self, tree: Tree) -> Tree:
        return tree if self.axis is None else lax.psum(tree, self.axis)

    def _adasum(self, sums: Tree) -> Tree:
        # Adasum takes each device's mean, which is its sum over its share of the total weight.
        axis = self.axis or ()
        return jax.tree.map(lambda x: adasum.combined(x, axis) * lax.axis_size(axis), sums)

    def _combined(self, sums: Tree, stacked: bool) -> Tree:
        if self.axis is None or not self.uses_adasum:
            return self._sum(sums)
        if not stacked:
            return self._adasum(sums)
        pairs = zip(self.workload.stacks, sums["stacks"], strict=True)
        stacks = tuple(jax.vmap(self._adasum, axis_size=stack.layers)(one) for stack, one in pairs)
        return {"outer": self._adasum(sums["outer"]), "stacks": stacks}
