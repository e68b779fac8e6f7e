"""A plan in other words: as plain JAX, and as MaxText's settings."""

import textwrap
from typing import Any

from rematlab.remat.rewrite import DOT_NAME
from rematlab.spec.errors import Unsupported
from rematlab.spec.plan import BLOCK_INPUT, Plan

_SCAN = "jax.lax.scan(lambda x, layer: ({block}(layer, x), None), x, {params})[0]"
_CHUNKED_LOSS = '''
def summed_loss(head, x, targets):
    """head(x, targets) sums the loss over [batch, positions, ...]. It runs in {count} chunks."""
    split = lambda a: a.reshape(len(a), {count}, -1, *a.shape[2:]).swapaxes(0, 1)
    chunks = jax.tree.map(split, (x, targets))
    return jax.lax.map(lambda chunk: jax.checkpoint(head)(*chunk), chunks).sum(0)
'''
_ACCUMULATE = '''
def summed_gradient(loss_sum, params, batch):
    """Over {count} microbatches. Refs let each layer add to the total, with no second gradient.

    Keep params in float32: a total in 16 bits soon stops growing.
    """
    total = jax.tree.map(lambda p: jax.new_ref(jnp.zeros_like(p)), params)

    def add(_, one):
        loss, pullback = jax.vjp(lambda p: loss_sum(p, one), params)
        pullback.with_refs(total)(jnp.ones_like(loss))
        return None, None

    split = lambda a: a.reshape(-1, {count}, *a.shape[1:]).swapaxes(0, 1)
    jax.lax.scan(add, None, jax.tree.map(split, batch))
    return jax.tree.map(jax.freeze, total)
'''
_MAXTEXT_TENSORS = {
    BLOCK_INPUT: ("decoder_layer_input",),
    "qkv": ("query_proj", "key_proj", "value_proj"),
    "context": ("context",),
    "attn_out": ("out_proj",),
    # The stream after attention has the projection's size, and spares the same matmul.
    "mid_attention": ("out_proj",),
    "mlp_in": ("mlpwi_0", "mlpwi_1"),
    "mlp_out": ("mlpwo",),
}


def _refuse_all_but(plan: Plan, *allowed: str) -> None:
    known = {"name", "save", "offload", "microbatches", "loss_chunks", *allowed}
    if others := [key for key in plan.model_dump(exclude_defaults=True) if key not in known]:
        raise Unsupported(f"it has nothing for these fields of the plan: {', '.join(others)}")


def _checkpointed(part: Any) -> str:
    """An expression for the block under one choice."""
    if part.save == ("everything",):
        return "block"
    if any(map(DOT_NAME.fullmatch, part.save + part.offload)):
        raise Unsupported("it cannot choose matmuls by number; give them a checkpoint_name")
    policy = f"policies.save_only_these_names({', '.join(map(repr, part.save))})"
    if part.offload:
        policy = (
            f"policies.save_and_offload_only_these_names(\n    names_which_can_be_saved="
            f"{list(part.save)},\n    names_which_can_be_offloaded={list(part.offload)},\n"
            "    offload_src='device', offload_dst='pinned_host')"
        )
    inner = "block"
    if BLOCK_INPUT in part.offload:
        inner = f"lambda layer, x: block(layer, checkpoint_name(x, {BLOCK_INPUT!r}))"
    option = f", policy={policy}" if part.save or part.offload else ""
    return f"jax.checkpoint({inner}, prevent_cse=False{option})"


def plain_jax(plan: Plan) -> str:
    """Code that applies one of the planner's plans. Raises Unsupported if a few lines cannot."""
    _refuse_all_but(plan, "layers")
    stacked = "params is stacked on axis 0"
    body = [f"run = {_checkpointed(plan)}", f"return {_SCAN.format(block='run', params='params')}"]
    for rule in plan.layers:
        stacked = f"params is two stacks, the second {-rule.start} deep"
        body = [
            f"first = {_checkpointed(plan)}",
            f"last = {_checkpointed(rule)}",
            f"x = {_SCAN.format(block='first', params='params[0]')}",
            f"return {_SCAN.format(block='last', params='params[1]')}",
        ]
    lines = "\n".join([f'"""block(layer, x) gives the next x; {stacked}."""', *body])
    code = f"\ndef apply_layers(block, params, x):\n{textwrap.indent(lines, '    ')}\n"
    for template, count in ((_CHUNKED_LOSS, plan.loss_chunks), (_ACCUMULATE, plan.microbatches)):
        code += template.format(count=count) if count != 1 else ""
    imports = {
        "jax.": "import jax",
        "jnp.": "import jax.numpy as jnp",
        "policies.": "from jax import checkpoint_policies as policies",
        "checkpoint_name": "from jax.ad_checkpoint import checkpoint_name",
    }
    return "".join(f"{line}\n" for word, line in imports.items() if word in code) + code


def maxtext(plan: Plan, per_device_batch_size: float) -> str:
    """MaxText's flags for one of the planner's plans. Raises Unsupported if it has none."""
    _refuse_all_but(plan)
    settings: dict[str, object] = {"remat_policy": "none" if "everything" in plan.save else "full"}
    places = dict.fromkeys(plan.save, "device") | dict.fromkeys(plan.offload, "offload")
    for name in (name for name in places if name != "everything"):
        if name not in _MAXTEXT_TENSORS:
            raise Unsupported(f"it has no tensor like {name}")
        settings |= {"remat_policy": "custom"} | dict.fromkeys(_MAXTEXT_TENSORS[name], places[name])
    settings["per_device_batch_size"] = f"{per_device_batch_size / int(plan.microbatches):g}"
    counts = {
        "gradient_accumulation_steps": plan.microbatches,
        "num_vocab_tiling": plan.loss_chunks,
    }
    settings |= {key: count for key, count in counts.items() if count != 1}
    return " ".join(f"{key}={value}" for key, value in settings.items())
