"""Cross-entropy that never holds the logits, after Wijmans et al., "Cut your losses", 2024.

It walks through the vocabulary a slice at a time, and the backward pass computes each slice's
logits again. That is one matmul more than the usual three. The table is viewed as
`[shards, rows, width]`, so that each tensor-parallel device walks through its own rows.
"""

import functools
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax

from rematlab.axes import parts_of
from rematlab.ir.scopes import partly_useful
from rematlab.kernels.tiles import MASKED, soft_cap

# Up to so many logits on a device are held whole, and beyond that so many at a time.
MAX_WHOLE_LOGITS = 2**28
SLICE_LOGITS = 2**26
# The logits of a smaller vocabulary are no larger than a block's own tensors.
MIN_VOCAB = 2**14
ROWS_MULTIPLE = 128


class _Walk(NamedTuple):
    """Slices of `rows`. The last one is moved back to fit, and skips what it has seen."""

    rows: int
    cap: float | None

    def indices(self, table_tnd: jax.Array) -> jax.Array:
        return jnp.arange(-(-table_tnd.shape[1] // self.rows))


class _Slice(NamedTuple):
    start: jax.Array
    table_tcd: jax.Array
    logits_bstc: jax.Array
    is_label_bstc: jax.Array


def _slice(
    walk: _Walk, index: jax.Array, x_bsd: jax.Array, table_tnd: jax.Array, labels_bs: jax.Array
) -> _Slice:
    shards, length, _ = table_tnd.shape
    start = jnp.minimum(index * walk.rows, length - walk.rows)
    table_tcd = lax.dynamic_slice_in_dim(table_tnd, start, walk.rows, 1).astype(x_bsd.dtype)
    logits = soft_cap(jnp.einsum("bsd,tcd->bstc", x_bsd, table_tcd).astype(jnp.float32), walk.cap)
    rows = (start + jnp.arange(walk.rows))[None, None, None]
    is_new = rows >= index * walk.rows
    ids = jnp.arange(shards)[None, None, :, None] * length + rows
    is_label = is_new & (ids == labels_bs[..., None, None])
    return _Slice(start, table_tcd, jnp.where(is_new, logits, MASKED), is_label)


Sums = tuple[jax.Array, jax.Array]
Kept = tuple[jax.Array, jax.Array, jax.Array, jax.Array]


def _forward(
    walk: _Walk, x_bsd: jax.Array, table_tnd: jax.Array, labels_bs: jax.Array
) -> tuple[jax.Array, Kept]:
    def step(sums: Sums, index: jax.Array) -> tuple[Sums, None]:
        # Inside another loop, JAX would otherwise make all slices and their masks ahead of it.
        index, sums = lax.optimization_barrier((index, sums))
        one = _slice(walk, index, x_bsd, table_tnd, labels_bs)
        picked = jnp.where(one.is_label_bstc, one.logits_bstc, 0).sum(-1)
        lse = jnp.logaddexp(sums[0], jax.nn.logsumexp(one.logits_bstc, -1))
        return (lse, sums[1] + picked), None

    zeros_bst = jnp.zeros((*labels_bs.shape, len(table_tnd)), jnp.float32)
    (lse_bst, picked_bst), _ = lax.scan(
        step, (zeros_bst + MASKED, zeros_bst), walk.indices(table_tnd)
    )
    lse_bs = jax.nn.logsumexp(lse_bst, -1)
    return lse_bs - picked_bst.sum(-1), (x_bsd, table_tnd, labels_bs, lse_bs)


def _backward(walk: _Walk, kept: Kept, d_loss_bs: jax.Array) -> tuple[jax.Array, jax.Array, None]:
    x_bsd, table_tnd, labels_bs, lse_bs = kept
    product = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)

    def step(sums: Sums, index: jax.Array) -> tuple[Sums, None]:
        with partly_useful(0, 1):
            one = _slice(walk, index, x_bsd, table_tnd, labels_bs)
        chances = jnp.exp(one.logits_bstc - lse_bs[..., None, None])
        slopes = jnp.where(one.is_label_bstc, chances - 1, chances) * d_loss_bs[..., None, None]
        if walk.cap:
            slopes *= 1 - jnp.square(jnp.maximum(one.logits_bstc / walk.cap, -1))
        slopes = slopes.astype(x_bsd.dtype)
        d_rows = product("bstc,bsd->tcd", slopes, x_bsd).astype(table_tnd.dtype)
        dx_tbsd = sums[0] + product("bstc,tcd->tbsd", slopes, one.table_tcd)
        return (dx_tbsd, lax.dynamic_update_slice_in_dim(sums[1], d_rows, one.start, 1)), None

    zeros = jnp.zeros((len(table_tnd), *x_bsd.shape), jnp.float32), jnp.zeros_like(table_tnd)
    # From the end, so that the rows which the last slice skips are written again.
    (dx_tbsd, d_table), _ = lax.scan(step, zeros, walk.indices(table_tnd), reverse=True)
    return dx_tbsd.sum(0).astype(x_bsd.dtype), d_table, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _losses(walk: _Walk, x_bsd: jax.Array, table_tnd: jax.Array, labels_bs: jax.Array) -> jax.Array:
    return _forward(walk, x_bsd, table_tnd, labels_bs)[0]


_losses.defvjp(_forward, _backward)


def _tokens_on_a_device(labels_bs: jax.Array) -> int:
    examples, positions = labels_bs.shape
    return labels_bs.size // (parts_of("batch", examples) * parts_of("length", positions))


def has_large_logits(labels_bs: jax.Array, vocab: int) -> bool:
    """Whether sparing the memory of these tokens' logits is worth the further matmul."""
    logits = _tokens_on_a_device(labels_bs) * vocab // parts_of("vocab", vocab)
    return vocab >= MIN_VOCAB and logits > MAX_WHOLE_LOGITS


def sliced_cross_entropy(
    x_bsd: jax.Array, table_vd: jax.Array, labels_bs: jax.Array, cap: float | None = None
) -> jax.Array:
    """Each token's loss in float32, for the logits `soft_cap(x @ table.T, cap)`."""
    shards = parts_of("vocab", len(table_vd))
    table_tnd = table_vd.reshape(shards, -1, table_vd.shape[1])
    if shards > 1:
        table_tnd = nn.with_logical_constraint(table_tnd, ("vocab", "rows", "embed"))
    length = table_tnd.shape[1]
    slices = -(-_tokens_on_a_device(labels_bs) * length // SLICE_LOGITS)
    rows = min(-(-length // (slices * ROWS_MULTIPLE)) * ROWS_MULTIPLE, length)
    return _losses(_Walk(rows, cap), x_bsd, table_tnd, labels_bs)
