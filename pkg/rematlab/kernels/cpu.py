"""Forms that XLA's CPU backend runs faster in bfloat16."""

import functools

import jax
import jax.numpy as jnp

from rematlab.kernels.hardware import traced_hardware


def is_bfloat16_on_cpu(x: jax.Array) -> bool:
    """If so, do elementwise work in float32: rounding each result costs more than the work."""
    return x.dtype == jnp.bfloat16 and traced_hardware().platform == "cpu"


@jax.custom_vjp
def product(x_ri: jax.Array, matrix_io: jax.Array) -> jax.Array:
    """A matmul. Its transposes reach the bfloat16 instructions only with float32 results."""
    return x_ri @ matrix_io


def _backward(kept: tuple[jax.Array, jax.Array], d_ro: jax.Array) -> tuple[jax.Array, jax.Array]:
    (x_ri, matrix_io), wide = kept, functools.partial(jnp.einsum, preferred_element_type="float32")
    dx_ri, d_matrix_io = wide("ro,io->ri", d_ro, matrix_io), wide("ri,ro->io", x_ri, d_ro)
    return dx_ri.astype(x_ri.dtype), d_matrix_io.astype(matrix_io.dtype)


product.defvjp(lambda *inputs: (product.fun(*inputs), inputs), _backward)
