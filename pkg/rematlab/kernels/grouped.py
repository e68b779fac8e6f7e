"""Matmuls in which each token meets only the matrices of the experts that it chose.

The choices are sorted by expert, and each expert's rows are padded to whole blocks. A loop then
multiplies each block by its expert's matrix. There is room for the worst routing, so no token is
dropped, and the work and the memory do not depend on the routing. `lax.ragged_dot` needs no
padding, but only a TPU's compiler runs it without multiplying by every expert.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from rematlab.ir.scopes import partly_useful
from rematlab.kernels.hardware import traced_hardware

MAX_BLOCK = 1024
# A block is at most an expert's mean share over this, which bounds the padding by its inverse.
BLOCKS_PER_EXPERT = 4


class Places(NamedTuple):
    """Where each token's choices are among some rows.

    Attributes:
        rows_tk: The row of each choice; past them if it has none.
        choices_r: The choice in each row, as an index into the flat choices; past them for padding.
    """

    rows_tk: jax.Array
    choices_r: jax.Array


class Sorted(NamedTuple):
    """Rows that are sorted by expert.

    Attributes:
        experts_g: The expert of each block of rows.
        sizes_e: The rows of each expert, with its padding.
    """

    places: Places
    experts_g: jax.Array
    sizes_e: jax.Array


def _has_ragged_dot() -> bool:
    return traced_hardware().platform == "tpu"


def sort_by_expert(chosen_tk: jax.Array, experts: int) -> Sorted:
    """For the experts that each token chose, none of them twice.

    It counts, since a sort is hundreds of kernels for a GPU that is not here.
    """
    count = chosen_tk.size
    largest = 1 if _has_ragged_dot() else min(count // (BLOCKS_PER_EXPERT * experts), MAX_BLOCK)
    block = 2 ** (max(largest, 1).bit_length() - 1)
    blocks = (count + experts * (block - 1)) // block
    so_far_te = jax.nn.one_hot(chosen_tk, experts, dtype=jnp.int32).sum(1).cumsum(0)
    sizes_e = so_far_te[-1] + -so_far_te[-1] % block
    ends_e = jnp.cumsum(sizes_e)
    rows_tk = (ends_e - sizes_e)[chosen_tk] + jnp.take_along_axis(so_far_te, chosen_tk, 1) - 1
    choices_tk = jnp.arange(count, dtype=jnp.int32).reshape(chosen_tk.shape)
    choices_r = jnp.full(blocks * block, count).at[rows_tk].set(choices_tk, unique_indices=True)
    return Sorted(
        Places(rows_tk, choices_r),
        jnp.searchsorted(ends_e[:-1], jnp.arange(blocks) * block, "right", method="compare_all"),
        sizes_e,
    )


@jax.custom_vjp
def to_rows(x_td: jax.Array, places: Places) -> jax.Array:
    """A copy of each token for each of its choices, in their rows. Padding is zero."""
    return x_td.at[places.choices_r // places.rows_tk.shape[1]].get(mode="fill", fill_value=0)


@jax.custom_vjp
def to_tokens(x_rd: jax.Array, places: Places) -> jax.Array:
    """The sum of each token's rows."""
    x_tkd = x_rd.at[places.rows_tk].get(mode="fill", fill_value=0)
    return x_tkd.sum(1, dtype=jnp.float32).astype(x_rd.dtype)


# Each is the other's transpose. JAX's own would scatter, in 16 bits and in no fixed order.
to_rows.defvjp(lambda x, at: (to_rows.fun(x, at), at), lambda at, d: (to_tokens(d, at), None))
to_tokens.defvjp(lambda x, at: (to_tokens.fun(x, at), at), lambda at, d: (to_rows(d, at), None))


def _in_blocks(x_rd: jax.Array, order: Sorted) -> jax.Array:
    return x_rd.reshape(len(order.experts_g), -1, x_rd.shape[1])


def _by_blocks(subscripts: str, x_rd: jax.Array, matrices: jax.Array, order: Sorted) -> jax.Array:
    matrices = matrices.astype(x_rd.dtype)

    def one(block: tuple[jax.Array, jax.Array]) -> jax.Array:
        rows, expert = block
        return jnp.einsum(subscripts, rows, lax.dynamic_index_in_dim(matrices, expert, 0, False))

    return lax.map(one, (_in_blocks(x_rd, order), order.experts_g)).reshape(len(x_rd), -1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _looped(useful: int, x_ri: jax.Array, matrices_eio: jax.Array, order: Sorted) -> jax.Array:
    with partly_useful(useful, len(x_ri)):
        return _by_blocks("ri,io->ro", x_ri, matrices_eio, order)


def _looped_backward(
    useful: int, kept: tuple[jax.Array, jax.Array, Sorted], d_out_ro: jax.Array
) -> tuple[jax.Array, jax.Array, None]:
    """Two loops, so that the compiler can drop the second for matrices that are frozen."""
    x_ri, matrices_eio, order = kept

    def add_block(sums_eio: jax.Array, block: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
        rows, d_rows, expert = block
        more = jnp.einsum("ri,ro->io", rows, d_rows, preferred_element_type=jnp.float32)
        total = lax.dynamic_index_in_dim(sums_eio, expert, 0, False) + more
        return lax.dynamic_update_index_in_dim(sums_eio, total, expert, 0), None

    blocks = _in_blocks(x_ri, order), _in_blocks(d_out_ro, order), order.experts_g
    with partly_useful(useful, len(x_ri)):
        sums_eio, _ = lax.scan(add_block, jnp.zeros_like(matrices_eio, jnp.float32), blocks)
        dx_ri = _by_blocks("ro,io->ri", d_out_ro, matrices_eio, order)
    return dx_ri, sums_eio.astype(matrices_eio.dtype), None


_looped.defvjp(lambda useful, *inputs: (_looped.fun(useful, *inputs), inputs), _looped_backward)


def grouped_matmul(
    x_ri: jax.Array, matrices_eio: jax.Array, order: Sorted, useful: int
) -> jax.Array:
    """Each sorted row times its expert's matrix, in the dtype of the rows.

    Args:
        useful: How many of the rows are no padding, for the count of FLOPs.
    """
    if not _has_ragged_dot():
        return _looped(useful, x_ri, matrices_eio, order)
    with partly_useful(useful, len(x_ri)):
        return lax.ragged_dot(x_ri, matrices_eio.astype(x_ri.dtype), order.sizes_e)


def with_bias(x_ro: jax.Array, biases_eo: jax.Array, order: Sorted) -> jax.Array:
    """Each sorted row plus its expert's bias."""
    biases_go = biases_eo.astype(jnp.float32)[order.experts_g]
    return (_in_blocks(x_ro, order) + biases_go[:, None]).astype(x_ro.dtype).reshape(x_ro.shape)
