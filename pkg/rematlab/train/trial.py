"""Computes a loss whole and in parts, on a few examples on the CPU, and compares the two."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rematlab.jaxprs import dtypes_in
from rematlab.remat.rewrite import without_randomness
from rematlab.remat.trees import floats, relative_error, tree_bytes, with_floats
from rematlab.spec.errors import Unsupported
from rematlab.spec.plan import Plan
from rematlab.train.passes import first_context, loss_and_weight
from rematlab.workload import Tree, Workload

MAX_EXAMPLES = 4
MAX_BYTES = 2 * 2**30
FEWEST_LAYERS = 2
# Weights that start at zero would hide what passes through them.
WEIGHT_NOISE = 0.05
# What people mark padding with.
PADDINGS = (0, -1, -100)
# Of the loss and of the gradient, by whether the model rounds to 16 bits.
TOLERANCES = {False: (1e-5, 1e-4), True: (2e-3, 5e-2)}


class Trial(NamedTuple):
    """The largest relative difference in the loss or the gradient, and whether it is rounding."""

    error: float
    agrees: bool

    @property
    def outcome(self) -> str:
        """What the split did, for a message."""
        if math.isinf(self.error):
            return "could not run"
        return f"changed the loss or the gradient by {self.error:.2%}"


def _batch(workload: Workload, shapes: Tree, size: int, key: jax.Array) -> Tree:
    """The workload's own sample, if it has these shapes. Otherwise noise, with ids of 0 and 1."""
    wanted = jax.tree.map(lambda x: jax.ShapeDtypeStruct((size, *x.shape[1:]), x.dtype), shapes)
    sample = workload.sample_batch and workload.sample_batch(key, size)
    if jax.eval_shape(lambda: sample) == wanted:
        return sample
    numbers = itertools.count()

    def draw(x: jax.ShapeDtypeStruct) -> jax.Array:
        values = jax.random.uniform(jax.random.fold_in(key, next(numbers)), x.shape)
        return (values if jnp.issubdtype(x.dtype, jnp.inexact) else values > 0.5).astype(x.dtype)

    return jax.tree.map(draw, wanted)


def _inputs(workload: Workload, shapes: Tree, size: int) -> tuple[Tree, Tree]:
    params = workload.init(jax.random.key(0))
    pairs = zip(workload.stacks, params["stacks"], strict=True)
    stacks = tuple(jax.tree.map(lambda x, n=s.layers: x[:n], tree) for s, tree in pairs)
    params = {"outer": params["outer"], "stacks": stacks}

    def noisy(x: jax.Array) -> jax.Array:
        noise = jnp.sin(jnp.arange(x.size, dtype=jnp.float32) * 12.9898 + x.size).reshape(x.shape)
        return x + (WEIGHT_NOISE * noise).astype(x.dtype)

    params = with_floats(params, jax.tree.map(noisy, floats(params)))
    return params, _batch(workload, shapes, size, jax.random.key(1))


def _variants(batch: Tree) -> Iterator[Tree]:
    """The batch, and the same with the end of one example padded, since samples seldom are."""
    yield batch
    for value in PADDINGS:

        def pad(x: jax.Array, value: int = value) -> np.ndarray:
            padded = np.array(x)
            end = (0, slice(x.shape[1] // 2, None)) if x.ndim > 1 else 0
            padded[end] = value if jnp.issubdtype(x.dtype, jnp.signedinteger) else 0
            return padded

        yield jax.tree.map(pad, batch)


def _loss_and_gradient(workload: Workload, plan: Plan, params: Tree, batch: Tree) -> Tree:
    examples = jnp.arange(len(jax.tree.leaves(batch)[0]), dtype=jnp.int32)
    count = int(plan.microbatches)

    def loss(trained: Tree) -> jax.Array:
        def totals(part: tuple[Tree, jax.Array]) -> jax.Array:
            ctx = first_context(jnp.int32(0), jnp.uint32(0), part[1])
            return loss_and_weight(workload, plan, with_floats(params, trained), part[0], ctx)

        parts = jax.tree.map(
            lambda x: x.reshape(-1, count, *x.shape[1:]).swapaxes(0, 1), (batch, examples)
        )
        loss_sum, weight = jax.lax.map(totals, parts).sum(0)
        return loss_sum / jax.lax.stop_gradient(weight)

    return jax.value_and_grad(loss)(floats(params))


def _compare(workload: Workload, shapes: Tree, size: int, plan: Plan) -> Trial | None:
    make = jax.jit(lambda: _inputs(workload, shapes, size))
    inputs = make.eval_shape()
    if 3 * tree_bytes(inputs) > MAX_BYTES:
        return None

    def trace(plan: Plan) -> jax.stages.Traced:
        run = without_randomness(functools.partial(_loss_and_gradient, workload, plan))
        return jax.jit(run).trace(*inputs)

    try:
        traced = [trace(Plan()), trace(plan)]
    except Unsupported:
        raise
    except (TypeError, ValueError, IndexError, AssertionError):
        return Trial(math.inf, agrees=False)
    whole, split = (one.lower().compile() for one in traced)
    stats = whole.memory_analysis()
    if stats is None or stats.temp_size_in_bytes > MAX_BYTES:
        return None
    params, batch = make()
    errors = [
        list(map(relative_error, split(params, one), expected))
        for one in _variants(batch)
        if np.isfinite((expected := whole(params, one))[0])
    ]
    limits = TOLERANCES[bool({"bfloat16", "float16"} & dtypes_in(traced[0].jaxpr.jaxpr))]
    # A NaN comes from a gradient of zero, or from one that is not finite even when whole.
    errors = np.nan_to_num(np.array(errors), nan=0)
    return Trial(float(errors.max()), bool((errors <= limits).all())) if errors.size else None


def try_split(workload: Workload, batch: Tree, plan: Plan) -> Trial | None:
    """The plan's microbatches or chunks against one pass; None if the CPU cannot run that."""
    size = min(len(jax.tree.leaves(batch)[0]), MAX_EXAMPLES)
    if plan.microbatches != 1:
        plan = plan.replace(microbatches=2 if size % 2 == 0 else size)
    shallow = tuple(
        dataclasses.replace(stack, layers=min(stack.layers, FEWEST_LAYERS))
        for stack in workload.stacks
    )
    try:
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            return _compare(workload, batch, size, plan) or _compare(
                dataclasses.replace(workload, stacks=shallow), batch, size, plan
            )
    except (RuntimeError, NotImplementedError):  # JAX has no CPU, or a kernel needs its device.
        return None
