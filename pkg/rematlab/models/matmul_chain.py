"""Repeated squaring of one matrix. Its memory is known on paper, so it checks the instrument."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from rematlab.spec.errors import Unsupported
from rematlab.spec.model import ModelSpec
from rematlab.workload import Context, Stack, Tree, Workload

SQUARINGS_PER_BLOCK = 5


class Matrix(nn.Module):
    """Holds a permutation matrix, whose powers are exact and never overflow."""

    width: int
    param_dtype: Any

    @nn.compact
    def __call__(self) -> jax.Array:
        def init(key: jax.Array) -> jax.Array:
            return jax.random.permutation(key, jnp.eye(self.width, dtype=self.param_dtype))

        return self.param("matrix", init)


def _block(_: Tree, x: jax.Array, __: Tree, ___: Context) -> jax.Array:
    for _ in range(SQUARINGS_PER_BLOCK):
        x = x @ x
    return x


def matmul_chain(spec: ModelSpec, dtype: Any, param_dtype: Any) -> Workload:
    """The gradient of the sum of the last power. The batch only weighs that sum."""
    squarings = spec.layers * SQUARINGS_PER_BLOCK
    # Each squaring doubles the gradient; the rest of the range is for the sum over the batch.
    if squarings + 10 > min(jnp.finfo(dtype).maxexp, jnp.finfo(param_dtype).maxexp):
        raise Unsupported(
            f"the gradient of {squarings} squarings is 2^{squarings}, too large for this dtype. "
            "Use fewer layers, or float32"
        )
    module = Matrix(spec.width, param_dtype)

    def embed(outer: Tree, _: Tree, __: Context) -> tuple[Tree, Tree]:
        matrix: Any = module.apply({"params": outer})
        return matrix.astype(dtype), None

    return Workload(
        init=lambda key: {"outer": module.init(key)["params"], "stacks": ({},)},
        embed=embed,
        stacks=(Stack(_block, spec.layers, unroll=True),),
        head=lambda _, x, batch, __: (x.sum(dtype=jnp.float32) * batch.sum(), batch.sum()),
        sample_batch=lambda _, batch_size: jnp.ones(batch_size, jnp.float32),
        param_axes={"outer": {"matrix": jax.P("embed", "mlp")}, "stacks": ({},)},
    )
