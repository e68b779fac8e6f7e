"""Computes a loss whole and in parts, on a few examples on the CPU, and compares the two."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Literal

from rematlab.jaxprs import dtypes_in, equations
from rematlab.remat.rewrite import without_randomness
from rematlab.remat.trees import floats, relative_error, tree_bytes, with_floats
from rematlab.spec.errors import Unsupported
from rematlab.spec.plan import Plan
from rematlab.train.loss_scale import all_finite
from rematlab.train.mesh import make_mesh
from rematlab.train.passes import first_context, in_microbatches, loss_and_weight
from rematlab.workload import Tree, Workload

FEWEST_EXAMPLES, MAX_EXAMPLES = 4, 64
MAX_BYTES = 2 * 2**30
FEWEST_LAYERS = 2
# Weights that start at zero would hide what passes through them.
WEIGHT_NOISE = 0.05
MAX_PADDINGS = 8
# Of the loss and of the gradient, by whether the model rounds to 16 bits.
TOLERANCES = {False: (1e-5, 1e-4), True: (5e-4, 5e-2)}


class Trial(NamedTuple):
    """The largest relative difference in the loss or the gradient, and whether it is rounding."""

    error: float
    agrees: bool

    @property
    def outcome(self) -> str:
        """What the split did, for a message."""
        if math.isinf(self.error):
            return "failed, or was not finite"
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


def _paddings(jaxpr: Jaxpr) -> list[int]:
    """The ids that may mark padding: 0, -1, and the whole numbers that the model looks for."""
    tests = (one for one in equations(jaxpr) if one.primitive.name in ("eq", "ne"))
    literals = (var.val for one in tests for var in one.invars if isinstance(var, Literal))
    ids = (int(x) for x in map(np.asarray, literals) if x.ndim == 0 and x.dtype.kind in "iu")
    return list(dict.fromkeys([0, -1, *ids]))[:MAX_PADDINGS]


def _variants(batch: Tree, paddings: list[int]) -> Iterator[Tree]:
    """The batch, and the same with the end of one example padded, since samples seldom are."""
    yield batch
    for value in paddings:

        def pad(x: jax.Array, value: int = value) -> np.ndarray:
            padded = np.array(x)
            end = (0, slice(x.shape[1] // 2, None)) if x.ndim > 1 else 0
            padded[end] = np.array(value).astype(x.dtype) if x.dtype.kind in "iu" else 0
            return padded

        yield jax.tree.map(pad, batch)


def _loss_and_gradient(
    workload: Workload, plan: Plan, devices: int, params: Tree, batch: Tree
) -> Tree:
    examples = jnp.arange(len(jax.tree.leaves(batch)[0]), dtype=jnp.int32)
    count = int(plan.microbatches)
    # As in a step, each device has a run of examples, of which a microbatch takes its share.
    parts = jax.tree.map(
        lambda x: x.reshape(count * devices, -1, *x.shape[2:]),
        in_microbatches((batch, examples), count),
    )

    def loss(trained: Tree) -> jax.Array:
        def totals(part: tuple[Tree, jax.Array]) -> jax.Array:
            ctx = first_context(jnp.int32(0), jnp.uint32(0), part[1])
            return loss_and_weight(workload, plan, with_floats(params, trained), part[0], ctx)

        loss_sum, weight = jax.lax.map(totals, parts).sum(0)
        return loss_sum / jax.lax.stop_gradient(weight)

    return jax.value_and_grad(loss)(floats(params))


def _difference(actual: Tree, expected: Tree) -> float:
    if not all_finite(actual):
        return math.inf
    error = relative_error(actual, expected)
    return 0 if math.isnan(error) else error  # Nothing is relative to a gradient of zero.


def _compare(shapes: Tree, workload: Workload, size: int, plan: Plan, devices: int) -> Trial | None:
    make = jax.jit(lambda: _inputs(workload, shapes, size))

    def trace(plan: Plan, devices: int) -> jax.stages.Traced:
        run = without_randomness(functools.partial(_loss_and_gradient, workload, plan, devices))
        return jax.jit(run).trace(*make.eval_shape())

    try:
        if 3 * tree_bytes(make.eval_shape()) > MAX_BYTES:
            return None
        traced = trace(Plan(), 1)
        whole = traced.lower().compile()
    except Exception:  # The model needs its own devices, their kernels, or its own batch size.
        return None
    stats = whole.memory_analysis()
    if stats is None or stats.temp_size_in_bytes > MAX_BYTES:
        return None
    try:
        split = trace(plan, devices).lower().compile()
    except Unsupported:
        raise
    except (TypeError, ValueError, IndexError, AssertionError):
        return Trial(math.inf, agrees=False)
    params, batch = make()
    errors = np.array(
        [
            list(map(_difference, split(params, one), expected))
            for one in _variants(batch, _paddings(traced.jaxpr.jaxpr))
            if all_finite(expected := whole(params, one))
        ]
    )
    limits = TOLERANCES[bool({"bfloat16", "float16"} & dtypes_in(traced.jaxpr.jaxpr))]
    return Trial(float(errors.max()), bool((errors <= limits).all())) if errors.size else None


def _try_on_cpu(workload: Workload, batch: Tree, plan: Plan, devices: int) -> Trial | None:
    try:
        cpu = jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return None
    size = len(jax.tree.leaves(batch)[0])
    stacks = tuple(
        dataclasses.replace(stack, layers=min(stack.layers, FEWEST_LAYERS))
        for stack in workload.stacks
    )
    shallow = dataclasses.replace(workload, stacks=stacks)
    tries = [(workload, size, plan, devices)] if size <= MAX_EXAMPLES else []
    if size > FEWEST_EXAMPLES:
        size, devices = FEWEST_EXAMPLES, min(devices, 2)
        plan = plan.replace(microbatches=min(int(plan.microbatches), 2))
        tries.append((workload, size, plan, devices))
    tries.append((shallow, size, plan, devices))
    with jax.default_device(cpu), jax.set_mesh(make_mesh([cpu])):
        return next(filter(None, (_compare(batch, *one) for one in tries)), None)


def try_split(workload: Workload, batch: Tree, plan: Plan, devices: int) -> Trial | None:
    """The plan's microbatches or chunks, on each of so many shares of a batch, against one pass.

    Returns None if the CPU cannot run that.
    """
    # A new thread is outside any `jit` or mesh that the caller is in.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_try_on_cpu, workload, batch, plan, devices).result()
