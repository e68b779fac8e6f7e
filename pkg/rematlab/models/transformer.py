"""A pre-norm transformer encoder that regresses its float inputs onto random targets."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from rematlab.models.parameters import flax_parameters
from rematlab.models.reference import ReferenceBlock, layer_norm
from rematlab.models.tuned import TunedBlock
from rematlab.spec.model import ModelSpec
from rematlab.workload import Block, Chain, Context, Positionwise, Reversible, Stack, Tree, Workload

# The sample for `mask: given` packs this many causal documents into each sequence.
DOCUMENTS = 4


def _constrain(x_bsd: jax.Array) -> jax.Array:
    return nn.with_logical_constraint(x_bsd, ("batch", "length", "embed"))


def _branches(module: ReferenceBlock, kernels: str) -> tuple[Block, Block]:
    if kernels == "tuned":
        tuned = TunedBlock(module.heads, module.rate, module.causal)
        return tuned.attend, tuned.feed_forward
    return (
        lambda p, x, mask, ctx: module.apply({"params": p}, x, mask, ctx, method="attend"),
        lambda p, x, _, ctx: module.apply({"params": p}, x, ctx, method="feed_forward"),
    )


def _block(attend: Block, feed_forward: Block, reversible: bool) -> Block:
    if reversible:

        def named(params: Tree, x: jax.Array, mask: Any, ctx: Context) -> jax.Array:
            return feed_forward(params, checkpoint_name(_constrain(x), "mid_attention"), mask, ctx)

        return Reversible(attend, Positionwise(named))

    def first(params: Tree, x: jax.Array, mask: Any, ctx: Context) -> jax.Array:
        return checkpoint_name(_constrain(x + attend(params, x, mask, ctx)), "mid_attention")

    def second(params: Tree, x: jax.Array, mask: Any, ctx: Context) -> jax.Array:
        return _constrain(x + feed_forward(params, x, mask, ctx))

    return Chain(first, Positionwise(second))


def transformer(
    spec: ModelSpec, seq_len: int, dtype: Any, param_dtype: Any, kernels: str
) -> Workload:
    """The workload for a transformer's spec."""
    assert spec.mlp and spec.heads and spec.dropout is not None
    module = ReferenceBlock(
        spec.width, spec.mlp, spec.heads, spec.dropout, spec.mask == "causal", dtype, param_dtype
    )
    last_norm = layer_norm(dtype=jnp.float32, param_dtype=param_dtype)
    reversible = spec.residual == "reversible"

    def embed(_: Tree, batch: Tree, __: Context) -> tuple[Tree, Tree]:
        x = _constrain(batch["inputs"].astype(dtype))
        return (x, x) if reversible else x, batch.get("mask")

    def head(outer: Tree, x: Tree, batch: Tree, _: Context) -> tuple[jax.Array, jax.Array]:
        out: Any = last_norm.apply({"params": outer}, (x[0] + x[1]) / 2 if reversible else x)
        errors_bs = jnp.square(out - batch["targets"].astype(jnp.float32)).mean(-1)
        return (errors_bs * batch["weights"]).sum(), batch["weights"].sum()

    def sample_batch(key: jax.Array, batch_size: int) -> Tree:
        keys, shape = jax.random.split(key, 3), (batch_size, seq_len, spec.width)
        batch = {
            "inputs": jax.random.normal(keys[0], shape, dtype),
            "targets": jax.random.normal(keys[1], shape, dtype),
            "weights": jnp.ones(shape[:2], jnp.float32),
        }
        if spec.mask == "given":
            ids_bs = jnp.sort(jax.random.randint(keys[2], shape[:2], 0, DOCUMENTS))
            batch["mask"] = jnp.tril(ids_bs[:, :, None] == ids_bs[:, None])
        return batch

    return Workload(
        embed=embed,
        stacks=(Stack(_block(*_branches(module, kernels), reversible), spec.layers),),
        head=head,
        sample_batch=sample_batch,
        positionwise_head=True,
        **flax_parameters(last_norm, module, spec.layers, (1, 1, spec.width)),
    )
