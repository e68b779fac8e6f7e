"""A plain stack of dense layers with dropout, on `[batch, width]` inputs."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from rematlab.kernels.dropout import dropout
from rematlab.models.parameters import of_module, stacked_parameters
from rematlab.models.stock import dense
from rematlab.spec.model import ModelSpec
from rematlab.workload import Context, Stack, Tree, Workload

DENSE_PER_BLOCK = 3


class MlpBlock(nn.Module):
    """Three times: a dense layer without bias, then dropout."""

    rate: float
    dtype: Any
    param_dtype: Any

    @nn.compact
    def __call__(self, x_bd: jax.Array, ctx: Context | None = None) -> jax.Array:
        options = {"use_bias": False, "dtype": self.dtype, "param_dtype": self.param_dtype}
        for site in range(DENSE_PER_BLOCK):
            x_bd = dense(x_bd.shape[-1], ("embed", "mlp"), **options)(x_bd)
            x_bd = dropout(x_bd, self.rate, ctx or Context(), site)
        return nn.with_logical_constraint(x_bd, ("batch", "embed"))


def mlp(spec: ModelSpec, dtype: Any, param_dtype: Any) -> Workload:
    """The workload for an MLP's spec."""
    block = MlpBlock(spec.dropout or 0, dtype, param_dtype)
    last = dense(spec.width, ("embed", "mlp"), dtype=dtype, param_dtype=param_dtype)

    def head(outer: Tree, x_bd: jax.Array, batch: Tree, _: Context) -> tuple[jax.Array, jax.Array]:
        out: Any = last.apply({"params": outer}, x_bd)
        errors = out.astype(jnp.float32) - batch["targets"].astype(jnp.float32)
        return jnp.square(errors).mean(-1).sum(), jnp.float32(len(x_bd))

    def sample_batch(key: jax.Array, batch_size: int) -> Tree:
        inputs, targets = jax.random.normal(key, (2, batch_size, spec.width), dtype)
        return {"inputs": inputs, "targets": targets}

    shape = (1, spec.width)
    drawn = stacked_parameters(of_module(last, shape), [(of_module(block, shape), spec.layers)])
    return Workload(
        init=drawn.draw,
        param_axes=drawn.axes,
        embed=lambda _, batch, __: (batch["inputs"].astype(dtype), None),
        stacks=(Stack(lambda p, x, _, ctx: block.apply({"params": p}, x, ctx), spec.layers),),
        head=head,
        sample_batch=sample_batch,
        matrix_dtype=dtype,
    )
