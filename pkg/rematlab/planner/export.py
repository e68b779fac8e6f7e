"""A plan as a few lines of plain JAX."""

import textwrap

from rematlab.remat.policy import KEEP_ALL
from rematlab.remat.rewrite import DOT_NAME
from rematlab.spec.errors import Unsupported
from rematlab.spec.plan import BLOCK_INPUT, LayerRule, Plan

_SCAN = "jax.lax.scan(lambda x, layer: ({block}(layer, x), None), x, {params})[0]"
_UNROLLED = "unrolled({block}, {params}, x)"
_UNROLLING = """
def unrolled(block, stack, x):
    leaves, tree = jax.tree.flatten(stack)
    for layer in zip(*map(jnp.unstack, leaves)):
        x = block(tree.unflatten(layer), x)
    return x
"""
_CHUNKED_LOSS = '''
def summed_loss(head, x, targets):
    """head(x, targets) sums the loss over [batch, positions, ...]. It runs in {count} chunks."""
    split = lambda a: a.reshape(len(a), {count}, -1, *a.shape[2:]).swapaxes(0, 1)
    chunks = jax.tree.map(split, (x, targets))
    return jax.lax.map(lambda chunk: jax.checkpoint(head)(*chunk), chunks).sum(0)
'''
_ACCUMULATE = '''
def summed_value_and_grad(loss_sum, params, batch):
    """The loss and its gradient, each summed over {count} microbatches.

    Refs let each layer add to the total, with no second gradient.
    Keep params in float32: a total in 16 bits soon stops growing.
    """
    total = jax.tree.map(lambda p: jax.new_ref(jnp.zeros_like(p)), params)

    def add(_, one):
        loss, pullback = jax.vjp(lambda p: loss_sum(p, one), params)
        pullback.with_refs(total)(jnp.ones_like(loss))
        return None, loss

    split = lambda a: a.reshape(-1, {count}, *a.shape[1:]).swapaxes(0, 1)
    _, losses = jax.lax.scan(add, None, jax.tree.map(split, batch))
    return losses.sum(0), jax.tree.map(jax.freeze, total)
'''
_PLAN_FIELDS = (
    *("name", "layout", "save", "offload", "layers", "unroll"),
    *("microbatches", "loss_chunks"),
)
# What the built-in blocks tag with each name.
_TAGGED = {
    "qkv": "the queries, keys and values that attention gets",
    "context": "attention's output, and a fused kernel's residuals (inside its forward rule)",
    "attn_out": "the result of attention's output projection",
    "mid_attention": "the residual stream after attention",
    "mlp_in": "the results of the MLP's input projections",
    "mlp_out": "the result of the MLP's output projection",
}


def _checkpointed(part: Plan | LayerRule, is_unrolled: bool) -> str:
    """An expression for the block under one choice."""
    if part.save == KEEP_ALL.save:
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
    return f"jax.checkpoint({inner}, prevent_cse={is_unrolled}{option})"


def _tag_check(plan: Plan) -> list[str]:
    """Lines that say which tensors the block must tag, and fail if it does not."""
    asked = {name for part in (plan, *plan.layers) for name in (*part.save, *part.offload)}
    names = sorted(asked - {BLOCK_INPUT, *KEEP_ALL.save})
    if not names:
        return []
    stack = "params[0]" if plan.layers else "params"
    return [
        "# block must tag these with jax.ad_checkpoint.checkpoint_name, or JAX recomputes them:",
        *(f"#   {name}: {_TAGGED[name]}" if name in _TAGGED else f"#   {name}" for name in names),
        "forward = lambda stack, x: jax.vjp(block, jax.tree.map(lambda p: p[0], stack), x)[0]",
        f"jaxpr = str(jax.make_jaxpr(forward)({stack}, x))",
        f"for name in {names}:",
        r"    assert re.search(rf'name={re.escape(name)}\s*]', jaxpr), f'block tags no {name}'",
    ]


def plain_jax(plan: Plan) -> str:
    """Code that applies one of the planner's plans. Raises Unsupported if a few lines cannot."""
    if others := [key for key in plan.model_dump(exclude_defaults=True) if key not in _PLAN_FIELDS]:
        raise Unsupported(f"it has nothing for these fields of the plan: {', '.join(others)}")
    stacked = "params is stacked on axis 0"
    is_unrolled = bool(plan.unroll)
    loop = _UNROLLED if is_unrolled else _SCAN
    body = [
        f"run = {_checkpointed(plan, is_unrolled)}",
        f"return {loop.format(block='run', params='params')}",
    ]
    for rule in plan.layers:
        stacked = f"params is two stacks, the second {-rule.start} deep"
        body = [
            f"first = {_checkpointed(plan, is_unrolled)}",
            f"last = {_checkpointed(rule, is_unrolled)}",
            f"x = {loop.format(block='first', params='params[0]')}",
            f"return {loop.format(block='last', params='params[1]')}",
        ]
    lines = "\n".join(
        [f'"""block(layer, x) gives the next x; {stacked}."""', *_tag_check(plan), *body]
    )
    code = f"\ndef apply_layers(block, params, x):\n{textwrap.indent(lines, '    ')}\n"
    code += _UNROLLING if is_unrolled else ""
    for template, count in ((_CHUNKED_LOSS, plan.loss_chunks), (_ACCUMULATE, plan.microbatches)):
        code += template.format(count=count) if count != 1 else ""
    imports = {
        "re.search": "import re",
        "jax.": "import jax",
        "jnp.": "import jax.numpy as jnp",
        "policies.": "from jax import checkpoint_policies as policies",
        "checkpoint_name(": "from jax.ad_checkpoint import checkpoint_name",
    }
    return "".join(f"{line}\n" for word, line in imports.items() if word in code) + code
