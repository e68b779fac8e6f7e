"""`rematlab.inspect`, for a function or for a model."""

from collections.abc import Callable
from typing import Any

from rematlab.analysis.inspection import Inspection, inspect_function
from rematlab.search.splits.advice import split_advice
from rematlab.spec.config import one_cell
from rematlab.spec.errors import InputError
from rematlab.spec.plan import Plan
from rematlab.spec.units import budget_bytes
from rematlab.upstream.start_up import set_default_variables


def inspect(
    function: Callable[..., Any] | str | dict[str, Any],
    *shapes: Any,
    target: str | dict[str, Any] = "local",
    budget: str | int | None = None,
    **settings: Any,
) -> Inspection:
    """Compile a train step, any jittable function, or a model, without running it.

    Args:
        function: If it is jitted already, by JAX, NNX, Equinox or rematlab, its donation and static
            arguments are kept. Without donation the old and the new state both count. It may also
            be a model as in a config.
        shapes: A function's arguments, as arrays or `jax.ShapeDtypeStruct`. Shardings are kept.
        target: As in a config. A function with a mesh of its own must use `target_devices`.
        budget: Per device, for the verdict. By default, what JAX may use of the device.
        settings: For a model, its `policy` and one value each for a config's settings.

    >>> import jax
    >>> import jax.numpy as jnp
    >>> loss = lambda w, x: jnp.tanh(x @ w).sum()
    >>> inspect(jax.grad(loss), jnp.ones((8, 8)), jax.ShapeDtypeStruct((100, 8), "float32")).flops
    25600.0
    """
    set_default_variables()
    limit = budget_bytes(budget)
    if callable(function):
        if settings:
            raise InputError(f"{min(settings)}: is a setting of a model. A function takes none")
        return inspect_function(function, shapes, target, limit, split_advice)
    if shapes:
        raise InputError("shapes: a model takes none. Give settings, such as batch_size=8")
    policy = settings.pop("policy", "full")
    policy = policy.to_dict() if isinstance(policy, Plan) else policy
    settings |= {"target": target} | ({"memory_limit": limit} if limit else {})
    # Only a model needs the lab.
    from rematlab.cells.facts import inspect_cell

    return inspect_cell(one_cell("inspect", function, policy, settings))
