"""The weights with which a model's queries attend to its keys."""

from typing import Any

import jax
import jax.numpy as jnp

from rematlab.kernels.plain_attention import attention_weights
from rematlab.models.block import TransformerBlock
from rematlab.models.build import built_in
from rematlab.models.cross import CrossAttention
from rematlab.models.parts.base import Heads
from rematlab.models.stacks import stacks_of
from rematlab.spec.catalog import resolve_model
from rematlab.spec.errors import InputError
from rematlab.spec.model import ModelSpec
from rematlab.workload import Context, Tree


class _WatchedBlock(TransformerBlock):
    seen: jax.Array

    def core(self, heads: Heads, mask_bqk: jax.Array | None, ctx: Context) -> jax.Array:
        mask, cap = self.mask(heads, mask_bqk, ctx), self.spec.attention_cap
        self.seen = attention_weights(heads.q, heads.k, mask, cap, heads.sinks_h)
        return super().core(heads, mask_bqk, ctx)


class _WatchedCross(CrossAttention):
    seen: jax.Array

    def core(self, heads: Heads, mask_bts: jax.Array, ctx: Context) -> jax.Array:
        self.seen = attention_weights(heads.q, heads.k, mask_bts)
        return super().core(heads, mask_bts, ctx)


def attention_maps(model: str | dict[str, Any], params: Tree, batch: Tree) -> dict[str, jax.Array]:
    """Every layer's attention weights, in float32 and without dropout.

    Args:
        model: A built-in or `hf:` transformer, as in a config.
        params: Its parameters, such as a state's `params`.
        batch: Its inputs, as in the workload's `sample_batch`. Targets are not needed.

    Returns:
        Under `self`, an array of `[layers, batch, heads, queries, keys]`. An encoder-decoder also
        has `encoder`, and `cross` if it has cross-attention. With sinks, a row sums to under 1.

    >>> from rematlab import make_workload
    >>> params = make_workload("byte_lm").init(jax.random.key(0))
    >>> attention_maps("byte_lm", params, {"tokens": jnp.array([[7, 8, 9]])})["self"].shape
    (4, 1, 4, 3, 3)
    """
    spec = resolve_model(model)
    if not isinstance(spec, ModelSpec) or spec.family != "transformer":
        raise InputError(f"model: {spec.name} is no built-in or hf: transformer. Name one")
    spec = spec.for_evaluation()
    inputs = next(batch[key] for key in ("source", "tokens", "inputs", "images") if key in batch)
    workload = built_in(spec, inputs.shape[1], "float32", "float32", "reference")
    stacks = stacks_of(spec, jnp.float32, "reference", _WatchedBlock, _WatchedCross)
    found: dict[str, list[jax.Array]] = {}
    x, shared = workload.embed(params["outer"], batch, Context())
    first = 0
    for one, stack, stacked in zip(stacks, workload.stacks, params["stacks"], strict=True):
        if stack.enter:
            x, shared = stack.enter(params["outer"], (x, shared), batch, Context())

        def layer(x: Tree, inputs: Tree, one: Tree = one, shared: Tree = shared) -> Tree:
            block = one.block
            x = block.whole()(inputs[1], x, shared, Context(layer=inputs[0]))
            return x, {one.name: block.seen} | ({"cross": block.cross.seen} if block.cross else {})

        x, seen = jax.lax.scan(layer, x, (first + jnp.arange(one.depth), stacked))
        first += one.depth
        for name, maps in seen.items():
            found.setdefault(name, []).append(maps)
    return {name: jnp.concatenate(maps) for name, maps in found.items()}
