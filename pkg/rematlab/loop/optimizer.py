"""A run's optimizer. The gradient's norm and the EMA ride in its state, so every plan has them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from rematlab.remat.trees import with_floats
from rematlab.spec.training import Training
from rematlab.train.adasum import adasum
from rematlab.train.optimizer import stacked
from rematlab.train.state import TrainState
from rematlab.workload import Tree


class GradientNorm(NamedTuple):
    """The sum of squares of the last gradient, before clipping."""

    squares: jax.Array


class Average(NamedTuple):
    """An exponential moving average of the weights, in float32."""

    weights: Tree


def squares(tree: Tree) -> jax.Array:
    """The sum of squares of all leaves."""
    return sum(
        (jnp.square(x.astype(jnp.float32)).sum() for x in jax.tree.leaves(tree)), jnp.float32(0)
    )


def schedule(training: Training) -> optax.Schedule:
    """The learning rate after so many updates. Warm-up is linear, and starts above zero."""
    warmup = training.warmup_steps

    def rate(count: Any) -> Any:
        step = jnp.asarray(count, jnp.float32) + 1
        factor = jnp.minimum(step / max(warmup, 1), 1)
        if training.decay == "inverse_sqrt":
            factor *= jnp.sqrt(warmup / jnp.maximum(step, warmup))
        if training.decay == "cosine":
            done = (step - 1 - warmup) / ((training.decay_steps or training.steps) - warmup)
            factor *= (1 + jnp.cos(jnp.pi * jnp.clip(done, 0, 1))) / 2
        return training.learning_rate * factor

    return rate


def _named(name: str, training: Training) -> optax.GradientTransformation:
    rate = schedule(training)
    scaling = {
        "sgd": optax.identity(),
        "adamw": optax.scale_by_adam(),
        "adafactor": optax.adafactor(),
    }
    # Adafactor alone already points downhill.
    uphill = [optax.scale(-1)] * (name == "adafactor")
    decay = optax.add_decayed_weights(
        training.weight_decay, lambda params: jax.tree.map(lambda x: x.ndim > 1, params)
    )
    return optax.chain(scaling[name], *uphill, decay, optax.scale_by_learning_rate(rate))


def _averaging(decay: float) -> optax.GradientTransformation:
    def update(updates: Tree, state: Average, params: Tree = None) -> Any:
        new = optax.tree.cast(optax.apply_updates(params, updates), jnp.float32)
        return updates, Average(optax.incremental_update(new, state.weights, 1 - decay))

    return optax.GradientTransformation(
        lambda params: Average(optax.tree.cast(params, jnp.float32)), update
    )


def optimizer_for(name: str, training: Training, own: Any = None) -> optax.GradientTransformation:
    """The named optimizer, or a workload's own, with the run's clipping, EMA and combination."""
    parts = [
        optax.GradientTransformation(
            lambda _: GradientNorm(jnp.float32(0)),
            lambda grads, _, params=None: (grads, GradientNorm(squares(grads))),
        ),
        training.clip_value and optax.clip(training.clip_value),
        training.clip_norm and optax.clip_by_global_norm(training.clip_norm),
        own or _named(name, training),
        training.ema and _averaging(training.ema),
    ]
    chained = optax.chain(*filter(None, parts))
    return adasum(chained) if training.combine == "adasum" else chained


def _find(tree: Tree, kind: type) -> list[Any]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def on_device(tree: Tree) -> Tree:
    """Within `jit`: a streamed state's leaves, where they can be computed with."""
    return jax.device_put(tree, jax.memory.Space.Device)


@jax.jit
def norms(state: TrainState) -> tuple[jax.Array, jax.Array]:
    """Of the last gradient, and of the weights. A stack is read one layer at a time."""
    gradient = sum(on_device(node.squares).sum() for node in _find(state.opt_state, GradientNorm))
    stacks = (stack for stack in state.params["stacks"] if jax.tree.leaves(stack))
    weights = sum(
        jax.lax.map(lambda layer: squares(on_device(layer)), stack).sum() for stack in stacks
    )
    return jnp.sqrt(gradient), jnp.sqrt(weights + squares(state.params["outer"]))


def averaged_params(params: Tree, opt_state: Tree) -> Tree:
    """The parameters, with the EMA in place of those that are trained."""
    found = [node.weights for node in _find(opt_state, Average)]
    if len(found) > 1:
        average = {"outer": found[0], "stacks": tuple(found[1:])}
    else:  # The optimizer gets all layers at once.
        average = stacked(found[0])
    return with_floats(params, average)
