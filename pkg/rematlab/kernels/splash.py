"""Attention on a TPU, by the splash kernels that come with JAX.

Arrays are `[batch, positions, heads, head_dim]`. The forward and backward kernels are called apart,
so that what is kept between them is named outside any `shard_map`, and the queries, keys and values
are kept as they were given and not as transposed copies.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from rematlab.ir.scopes import SPLASH_SCOPE, STEPS_SCOPE
from rematlab.kernels.per_device import Shares
from rematlab.kernels.tiles import Pattern
from rematlab.upstream.splash import Kernels

LANES = 128
MAX_HEAD_DIM = 256
# MaxText's default block fits the 16 MiB of fast memory that a kernel gets on any TPU. Its recipes
# for the v6e use larger ones, and these chips give a kernel twice as much.
BLOCK, LARGE_BLOCK = 512, 1024
LARGE_BLOCK_KINDS = ("TPU v6 lite", "TPU v6e", "TPU7x")


class Problem(NamedTuple):
    """What the kernels are built for. Each step of their grids takes one block of each side."""

    pattern: Pattern
    queries: int
    keys: int
    query_block: int
    key_block: int
    interpret: bool = False


def splash_takes(q: jax.Array, k: jax.Array, v: jax.Array, pattern: Pattern) -> bool:
    """Whether the kernels take this problem. They have no dropout, and a TPU has no float16."""
    return (
        q.dtype in (jnp.bfloat16, jnp.float32)
        and not pattern.rate
        and q.shape[1] % LANES == k.shape[1] % LANES == 0
        and (q.shape[1] == k.shape[1] if pattern.causal else not pattern.window)
        and all(x.shape[3] % 16 == 0 and x.shape[3] <= MAX_HEAD_DIM for x in (q, v))
    )


def splash_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    pattern: Pattern,
    device_kind: str = "",
    *,
    interpret: bool = False,
) -> jax.Array:
    """Attention on a problem that `splash_takes`. With `interpret`, it runs on any device."""
    is_large = device_kind in LARGE_BLOCK_KINDS and max(q.shape[3], v.shape[3]) <= LANES
    lengths = q.shape[1], k.shape[1]
    query_block, key_block = (_block(n, LARGE_BLOCK if is_large else BLOCK) for n in lengths)
    problem, shares = Problem(pattern, *lengths, query_block, key_block, interpret), Shares.of(q)
    return _splash(problem, shares, q, shares.with_enough_heads(k), shares.with_enough_heads(v))


def _block(length: int, largest: int) -> int:
    """The largest whole number of lanes, up to `largest`, that divides the length."""
    return next(size for size in range(largest, 0, -LANES) if length % size == 0)


class Schedule(NamedTuple):
    """For each step of a kernel's grid, the block to fetch and whether the mask leaves it."""

    fetch: np.ndarray
    is_live: np.ndarray

    def scope(self) -> str:
        """The name scope that declares how many steps run."""
        return STEPS_SCOPE.format(live=self.is_live.sum(), steps=self.is_live.size)


@functools.lru_cache(maxsize=64)
def schedules(problem: Problem) -> tuple[Schedule, Schedule]:
    """Over key blocks for each query block, and over query blocks for each key block.

    JAX finds these by evaluating the whole mask, which takes minutes for a long sequence. Ours are
    bands, so the corners of a block say whether any of it is left.
    """
    first_query = np.arange(0, problem.queries, problem.query_block)[:, None]
    first_key = np.arange(0, problem.keys, problem.key_block)[None]
    is_live = np.ones((first_query.size, first_key.size), bool)
    if problem.pattern.causal:
        is_live &= first_key < first_query + problem.query_block
    if problem.pattern.window:
        is_live &= first_query < first_key + problem.key_block - 1 + problem.pattern.window

    def along_rows(is_live: np.ndarray, idle_first: bool) -> Schedule:
        first, count = is_live.argmax(1)[:, None], is_live.sum(1)[:, None]
        step = np.arange(count.max()) - (count.max() - count) * idle_first
        # An idle step fetches the block that is needed next.
        fetch = np.where(step < count, first + np.maximum(step, 0), np.roll(first, -1))
        return Schedule(fetch, (step >= 0) & (step < count))

    by_key = along_rows(is_live.T, idle_first=True)
    return along_rows(is_live, idle_first=False), Schedule(by_key.fetch.T, by_key.is_live.T)


def _kernels(problem: Problem, schedule: Schedule) -> Kernels:
    """JAX's kernels, set up for a problem and one of its schedules."""
    window = problem.pattern.window

    def allowed(queries: jax.Array, keys: jax.Array) -> jax.Array:
        return (keys <= queries) & (queries < keys + window) if window else keys <= queries

    return Kernels(
        *schedule,
        queries=problem.queries,
        blocks=(problem.query_block, problem.key_block, _block(problem.key_block, BLOCK)),
        allowed=allowed if problem.pattern.causal else None,
        cap=problem.pattern.cap,
        interpret=problem.interpret,
    )


def _for_each_example(kernel: Callable[..., Any], schedule: Schedule, *inputs: jax.Array) -> Any:
    with jax.named_scope(schedule.scope()):
        return jax.vmap(kernel)(*inputs)


def _heads_first(x: jax.Array) -> jax.Array:
    return x.swapaxes(1, 2)


# JAX drops a `jit` whose results go unused, as when `context` is saved, but never a bare kernel.
@functools.partial(jax.jit, static_argnums=0)
def _forward_kernel(
    problem: Problem, q: jax.Array, k: jax.Array, v: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The output, and the log of each softmax's sum as `[batch, heads, positions]`."""
    by_query, _ = schedules(problem)
    kernel = _kernels(problem, by_query).forward
    with jax.named_scope(SPLASH_SCOPE):
        inputs = map(_heads_first, (q * q.shape[3] ** -0.5, k, v))
        out, lse = _for_each_example(kernel, by_query, *inputs)
        return _heads_first(out), lse


@functools.partial(jax.jit, static_argnums=0)
def _backward_kernels(
    problem: Problem,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    out: jax.Array,
    lse: jax.Array,
    d_out: jax.Array,
) -> tuple[jax.Array, ...]:
    """The gradients of q, k and v, from two kernels.

    JAX's fused backward kernel saves two matmuls of seven, but writes a copy of the queries'
    gradient for each block of keys, so that its memory grows with the square of the length.
    """
    by_query, by_key = schedules(problem)
    for_queries, for_keys = _kernels(problem, by_query).dq, _kernels(problem, by_key).dk_and_dv
    with jax.named_scope(SPLASH_SCOPE):
        scale = q.shape[3] ** -0.5
        delta = (out.astype(jnp.float32) * d_out.astype(jnp.float32)).sum(-1)
        q, k, v, d_out, delta = map(_heads_first, (q * scale, k, v, d_out, delta))
        dk, dv = _for_each_example(for_keys, by_key, q, k, v, lse, d_out, delta)
        dq = _for_each_example(for_queries, by_query, q, k, v, lse, d_out, delta)
        return tuple(map(_heads_first, (dq * scale, dk, dv)))


def _forward(
    problem: Problem, shares: Shares, q: jax.Array, k: jax.Array, v: jax.Array
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    kernel, split = functools.partial(_forward_kernel, problem), shares.spec()
    out, lse = shares.mapped(kernel, split, (split, shares.spec(heads_axis=1)))(q, k, v)
    out, lse = checkpoint_name(out, "context"), checkpoint_name(lse, "context")
    return out, (q, k, v, out, lse)


def _backward(
    problem: Problem, shares: Shares, kept: tuple[jax.Array, ...], d_out: jax.Array
) -> tuple[jax.Array, ...]:
    kernels, split = functools.partial(_backward_kernels, problem), shares.spec()
    inputs = (split, split, split, split, shares.spec(heads_axis=1), split)
    return shares.mapped(kernels, inputs, split)(*kept, d_out)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _splash(
    problem: Problem, shares: Shares, q: jax.Array, k: jax.Array, v: jax.Array
) -> jax.Array:
    return _forward(problem, shares, q, k, v)[0]


_splash.defvjp(_forward, _backward)
