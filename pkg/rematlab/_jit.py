"""`rematlab.jit`: `jax.jit`, under the fastest plan with which the whole step fits."""

import functools
import os
from collections.abc import Callable, Hashable
from typing import Any, overload

import jax

from rematlab import ranks
from rematlab.analysis.function_step import Call
from rematlab.analysis.jittable import Arguments, Jittable
from rematlab.progress import tell
from rematlab.remat.cut.checkpoint import read_plan
from rematlab.remat.cut.objects import without_static
from rematlab.search.candidates import checked_flag
from rematlab.search.function import Found, fastest_step, step_under
from rematlab.search.planned import Planned
from rematlab.spec.errors import InputError
from rematlab.spec.plan import Plan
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
        self,
        step: Callable[..., Tree],
        options: dict[str, Any],
        find: Callable[[Call], Found],
        budget: int | None,
    ) -> None:
        functools.update_wrapper(self, step, updated=())
        super().__init__(step, options)
        self.budget_bytes, self._find_for = budget, find
        self.planned: Planned | None = None
        self._found: dict[Hashable, Found] = {}

    def _find(self, arguments: Arguments, target: str | dict[str, Any]) -> Found:
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(arguments)):
            raise InputError(
                "rematlab.jit was called inside another JAX transformation, and so cannot see the "
                "whole step. Put it around the outermost function"
            )
        return self._find_for(Call(self, arguments, resolve_target(target)))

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
    plan: Plan | str | os.PathLike[str] | None = None,
    split: bool = True,
    offload: bool = True,
    **options: Any,
) -> Jitted: ...
@overload
def jit(
    *,
    budget: str | int | None = None,
    plan: Plan | str | os.PathLike[str] | None = None,
    split: bool = True,
    offload: bool = True,
    **options: Any,
) -> Callable[..., Jitted]: ...
def jit(
    step: Callable[..., Tree] | None = None,
    *,
    budget: str | int | None = None,
    plan: Plan | str | os.PathLike[str] | None = None,
    split: bool = True,
    offload: bool = True,
    **options: Any,
) -> Jitted | Callable[..., Jitted]:
    """In place of `jax.jit`, `nnx.jit` or `eqx.filter_jit`, for a step that has to fit in memory.

    On the first call with new shapes it finds the fastest plan under which the whole step fits,
    and remembers it on disk. A plan splits large tensors into pieces, and recomputes within the
    functions that the step gives to `checkpoint`. It raises NothingFits if there is none.

    Args:
        step: Any function that JAX can trace. Without it, this gives a decorator.
        budget: Per device, such as "20GiB". By default, what JAX may use of the device, less 5%
            on an accelerator.
        plan: A Plan, a plan file or a built-in policy's name, which is applied with no search.
        split: With False, the search splits no tensor.
        offload: With False, the search keeps no tensor in the host's memory.
        options: Those of `jax.jit`. Donate the state, or the old and the new one both count.
    """
    set_default_variables()
    limits = {"split": checked_flag("split", split), "offload": checked_flag("offload", offload)}
    if step is None:
        return functools.partial(jit, budget=budget, plan=plan, **limits, **options)
    jax.jit(step, **options)  # It checks the options now, and not at the first call.
    size, given = budget_bytes(budget), read_plan(plan)
    if given:
        return Jitted(step, options, lambda call: step_under(call, given, size), size)
    return Jitted(step, options, lambda call: fastest_step(call, size, _say, **limits), size)
