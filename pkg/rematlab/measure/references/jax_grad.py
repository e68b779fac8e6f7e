"""Checks several steps on a user's Workload against `jax.grad` and Optax on the model as it is.

The gradient comes from plain `jax.grad` of a Python loop over the layers. The update comes from the
optimizer on the model's own tree, given our gradient: Adam would turn the rounding noise in a
gradient that is really zero into a whole step, in either direction.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rematlab import ranks
from rematlab.analysis.compiler import Compiled, compile_traced
from rematlab.cells.workload_step import WorkloadStep
from rematlab.measure.references.check import MAX_TRIES, Check, Errors, is_random, refuse_random
from rematlab.measure.references.leaves import by_layer, differences
from rematlab.remat.rewrite import without_randomness
from rematlab.remat.trees import as_double, floats, relative_error, take, with_floats
from rematlab.spec.cell import Cell
from rematlab.train.loopable import loopable
from rematlab.train.optimizer import apart, optimizer_of, stacked, with_optimizer
from rematlab.train.optimizer_tree import own_tree_for
from rematlab.train.optimizer_view import updated, widened
from rematlab.train.passes import first_context, stack_contexts
from rematlab.workload import Context, Tree, Workload, map_parts, original_of

STEPS = 3


class _Seen(NamedTuple):
    """The last gradient that the optimizer got."""

    gradient: Tree


_SEE_GRADIENT = optax.GradientTransformation(
    lambda params: _Seen(jax.tree.map(jnp.zeros_like, params)),
    lambda grads, state, params=None: (grads, _Seen(grads)),
)


def _seen(opt_state: Tree) -> Tree:
    nodes = jax.tree.leaves(opt_state, is_leaf=lambda node: isinstance(node, _Seen))
    outer, *stacks = (node.gradient for node in nodes if isinstance(node, _Seen))
    return {"outer": outer, "stacks": tuple(stacks)} if stacks else stacked(outer)


def _plain_loop(workload: Workload, params: Tree, batch: Tree, ctx: Context) -> Tree:
    outer, contexts = params["outer"], stack_contexts(workload, ctx)
    x, shared = workload.embed(outer, batch, ctx)
    for stack, layers, first in zip(workload.stacks, params["stacks"], contexts, strict=False):
        if stack.enter:
            x, shared = stack.enter(outer, (x, shared), batch, first)
        for index in range(stack.layers):
            x = stack.block(
                take(layers, index), x, shared, first._replace(layer=first.layer + index)
            )
    return workload.head(outer, x, batch, contexts[-1])


def _without_randomness(workload: Workload, unroll: bool | None) -> Workload:
    looped = loopable(workload, unroll)
    stacks = tuple(
        dataclasses.replace(
            stack,
            block=map_parts(stack.block, without_randomness),
            enter=stack.enter and without_randomness(stack.enter),
        )
        for stack in looped.stacks
    )
    embed, head = without_randomness(looped.embed), without_randomness(looped.head)
    return dataclasses.replace(looped, stacks=stacks, embed=embed, head=head)


class JaxGradCheck(Check):
    """Both sides take `STEPS` steps, with the model's own randomness off."""

    step: WorkloadStep

    def __init__(self, cell: Cell, given: Workload) -> None:
        self._workload = given if given.optimizer else with_optimizer(given, optimizer_of(cell))
        self._optimizer = self._workload.optimizer
        seeing = optax.chain(_SEE_GRADIENT, self._optimizer)
        self.step = WorkloadStep(
            cell, with_optimizer(_without_randomness(self._workload, cell.plan.unroll), seeing)
        )
        shapes = (
            self.step.train_step.state_shapes.params,
            self.step.batch_shapes(cell.batch_size),
        )
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), shapes)
        self._arrange = own_tree_for(self._optimizer, self._workload, floats(shapes[0]))
        plain = jax.jit(without_randomness(self._loss_and_gradient))
        self._traced_reference = plain.trace(*shapes, np.int32(0), np.float32(1))
        self.reference = compile_traced(self._traced_reference, run_once=True)

    def _loss_and_gradient(self, params: Tree, batch: Tree, step: Tree, scale: Tree) -> Tree:
        original = original_of(self._workload)
        run = original.loss if original else functools.partial(_plain_loop, self._workload)
        examples = jnp.arange(self.step.cell.batch_size, dtype=jnp.int32)
        ctx = first_context(step, jnp.uint32(0), examples)

        def scaled_loss(trained: Tree) -> tuple[jax.Array, jax.Array]:
            loss_sum, weight = run(with_floats(params, trained), batch, ctx)
            loss = jnp.float32(loss_sum) / jax.lax.stop_gradient(jnp.float32(weight))
            return loss * scale, loss

        grads, loss = jax.grad(scaled_loss, has_aux=True)(floats(params))
        return loss, jax.tree.map(lambda x: x / scale, widened(grads))

    def _own_tree(self, trained: Tree) -> Tree:
        original = self._workload.original
        layers = apart(trained, [stack.layers for stack in self._workload.stacks])
        if original is None or self._arrange is None:
            return layers
        stack = list(trained["stacks"]) if original.is_stacked else layers["stacks"][0]
        return self._arrange(trained["outer"], stack)

    def _plain_update(self, state: Tree, params: Tree, grads: Tree, loss: jax.Array) -> Tree:
        own = self._own_tree(params)
        state = self._optimizer.init(widened(own)) if state is None else state
        updates, state = updated(self._optimizer, self._own_tree(grads), state, widened(own), loss)
        return state, own, optax.apply_updates(own, updates)

    def caveat(self) -> str:
        has_dropout = is_random(WorkloadStep(self.step.cell, self._workload).traced)
        return ", with the model's own dropout off" if has_dropout else ""

    def errors(self, compiled: Compiled) -> Errors:
        refuse_random(self._traced_reference)
        run, reference = compiled.runnable(), self.reference.runnable()
        state, batch = self.step.inputs()
        whole_batch, plain_state = ranks.whole(batch), None
        found: list[tuple[float, ...]] = []
        self.by_leaf = []
        plain_update: Callable[..., Tree] = jax.jit(self._plain_update)
        for number in range(MAX_TRIES):
            before = ranks.whole(state.params)
            state, metrics = run(state, batch)
            metrics, grads = ranks.whole((metrics, _seen(state.opt_state)))
            if metrics.get("overflowed"):
                continue
            scale = np.float32(metrics.get("loss_scale", 1))
            loss, expected = reference(before, whole_batch, np.int32(number), scale)
            if found and not np.isfinite(loss):
                break  # The model diverges by itself.
            plain_state, old, new = plain_update(
                plain_state, floats(before), grads, metrics["loss"]
            )
            ours = self._own_tree(floats(ranks.whole(state.params)))
            errors = relative_error(grads, expected), relative_error(metrics["loss"], loss)
            changes = _changes(old, ours, new)
            found.append((*errors, _update_error(*changes)))
            self.by_leaf.append(("gradient", differences(by_layer(grads), by_layer(expected))))
            self.by_leaf.append(("update", differences(*changes)))
            if len(found) == STEPS:
                break
        return Errors(*np.max(found, 0).tolist()) if found else Errors(np.nan, np.nan)


def _changes(old: Tree, ours: Tree, expected: Tree) -> tuple[Tree, Tree]:
    """Our step and the expected one. A difference in a weight's last bit does not count."""

    def own_change(old: Tree, ours: Tree, expected: Tree) -> np.ndarray:
        last_bit = float(jnp.finfo(expected.dtype).eps)
        old, ours, expected = map(as_double, (old, ours, expected))
        is_rounding = np.abs(ours - expected) <= last_bit * np.abs(expected)
        return np.where(is_rounding, expected, ours) - old

    wanted = jax.tree.map(lambda old, new: as_double(new) - as_double(old), old, expected)
    return jax.tree.map(own_change, old, ours, expected), wanted


def _update_error(ours: Tree, expected: Tree) -> float:
    is_equal = jax.tree.all(jax.tree.map(np.array_equal, ours, expected))
    return 0 if is_equal else relative_error(ours, expected)
