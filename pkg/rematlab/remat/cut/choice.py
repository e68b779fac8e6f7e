"""Puts a segment under the `jax.checkpoint` that saves or offloads what its choice names."""

from collections.abc import Callable

from rematlab.remat.policy import checkpointed
from rematlab.remat.rewrite import CONV_NAME, with_numbered_convolutions
from rematlab.spec.plan import Choice
from rematlab.workload import Context, Tree

Run = Callable[[Tree, Tree], Tree]
"""Takes what is in memory anyway, such as weights, and then what earlier segments made."""


def under_choice(run: Run, choice: Choice, *, prevent_cse: bool = True) -> Run:
    """The same function, keeping only what the choice says for its backward pass."""

    def block(params: Tree, x: Tree, shared: Tree, ctx: Context) -> Tree:
        return run(params, x)

    names_one = any(map(CONV_NAME.fullmatch, choice.save + choice.offload))
    named = with_numbered_convolutions(block) if names_one else block
    kept = checkpointed(named, choice, 1, prevent_cse=prevent_cse)
    return lambda params, x: kept(params, x, None, None)  # type: ignore[arg-type]
