"""`rematlab.jit`: `jax.jit`, under the fastest plan with which the whole step fits."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, overload

import jax

from rematlab import ranks
from rematlab.analysis.function_step import Call
from rematlab.analysis.jittable import Arguments, Jittable
from rematlab.progress import tell
from rematlab.remat.cut.objects import without_static
from rematlab.search.candidates import checked_flag
from rematlab.search.function import Found, fastest_step
from rematlab.search.planned import Planned
from rematlab.spec.errors import InputError
from rematlab.spec.target import resolve_target
from rematlab.spec.units import budget_bytes
from rematlab.upstream.start_up import set_default_variables
from rematlab.workload import Tree


def _say(line: str) -> None:
    if ranks.is_first():
        tell(f"rematlab: {line}")


class Jitted(Jittable):
    """What `jit` returns. Call it as the step itself.

    Attributes:
        planned: What `plan` gives for the latest call, or None before the first.
    """

    def __init__(
        self, step: Callable[..., Tree], budget: int | None, options: dict[str, Any], offload: bool
    ) -> None:
        functools.update_wrapper(self, step, updated=())
        super().__init__(step, options)
        self.budget_bytes, self._offload = budget, offload
        self.planned: Planned | None = None
        self._found: dict[Hashable, Found] = {}

    def _find(self, arguments: Arguments, target: str | dict[str, Any]) -> Found:
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(arguments)):
            raise InputError(
                "rematlab.jit was called inside another JAX transformation, and so cannot see the "
                "whole step. Put it around the outermost function"
            )
        step = Call(self, arguments, resolve_target(target))
        return fastest_step(step, self.budget_bytes, _say, self._offload)

    def plan(self, *args: Tree, target: str | dict[str, Any] = "local", **kwargs: Tree) -> Planned:
        """The search alone, on arrays or `jax.ShapeDtypeStruct`. The arguments stay as they are.

        Args:
            target: As in a config. A step with a mesh of its own must use `target_devices`.

        Raises:
            NothingFits: With the least that was found, and what holds it.
        """
        return self._find(self.prepared(args, kwargs)[0], target).planned

    def __call__(self, *args: Tree, **kwargs: Tree) -> Tree:
        arguments, key = self.prepared(args, kwargs)
        if key not in self._found:
            self._found[key] = self._find(arguments, "local")
            for warning in self._found[key].planned.warnings:
                _say(f"Warning: {warning}")
        self.planned, jitted = self._found[key]
        return without_static(jitted(*arguments.args, **arguments.kwargs))

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Tree]:
        return self if instance is None else functools.partial(self, instance)


@overload
def jit(
    step: Callable[..., Tree],
    *,
    budget: str | int | None = None,
    offload: bool = True,
    **options: Any,
) -> Jitted: ...
@overload
def jit(
    *, budget: str | int | None = None, offload: bool = True, **options: Any
) -> Callable[..., Jitted]: ...
def jit(
    step: Callable[..., Tree] | None = None,
    *,
    budget: str | int | None = None,
    offload: bool = True,
    **options: Any,
) -> Jitted | Callable[..., Jitted]:
    """In place of `jax.jit`, `nnx.jit` or `eqx.filter_jit`, for a step that calls `checkpoint`.

    On the first call with new shapes it finds the fastest plan under which the whole step fits,
    and remembers it on disk. It raises NothingFits if there is none.

    Args:
        step: Wraps its loss function in `rematlab.checkpoint`, without a plan. Without `step`,
            this gives a decorator.
        budget: Per device, such as "20GiB". By default, what JAX may use of the device, less 5%
            on an accelerator.
        offload: With False, no plan keeps tensors in the host's memory.
        options: Those of `jax.jit`. Donate the state, or the old and the new one both count.
    """
    set_default_variables()
    if step is None:
        return functools.partial(jit, budget=budget, offload=offload, **options)
    jax.jit(step, **options)  # It checks the options now, and not at the first call.
    return Jitted(step, budget_bytes(budget), options, checked_flag("offload", offload))
