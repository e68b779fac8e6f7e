"""A user's train step with its arguments, traced under one plan after another."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from rematlab.absent_platform import tracing_for
from rematlab.analysis.absent import on_target, own_shardings
from rematlab.analysis.jittable import Arguments, Jittable, as_jittable
from rematlab.analysis.program import check_sizes
from rematlab.jaxprs import equations
from rematlab.remat.cut.checkpoint import Choosing, Watch, choosing
from rematlab.remat.cut.graph import Graph
from rematlab.remat.cut.held import LEAKED
from rematlab.remat.cut.objects import NnxObjects, with_static, without_static
from rematlab.spec.errors import Unsupported
from rematlab.spec.plan import Plan
from rematlab.spec.target import Target
from rematlab.workload import Tree


class Placement(NamedTuple):
    """Where a step runs.

    Attributes:
        shardings: How its arguments and tensors are split, in words.
        platforms: Of the meshes that it names.
    """

    devices: int
    shardings: str
    platforms: tuple[str, ...]


def _placement(given: Tree, traced: jax.stages.Traced) -> Placement:
    """`given` holds the arguments and the options."""
    # A step's counter is often placed only by the first step, which should need no new search.
    leaves = (leaf for leaf in jax.tree.leaves(given) if getattr(leaf, "shape", None) != ())
    found = [getattr(leaf, "sharding", leaf) for leaf in leaves] + own_shardings(traced)
    meshes: list[AbstractMesh | Mesh | None] = [jax.sharding.get_abstract_mesh()]
    for equation in equations(traced.jaxpr.jaxpr):
        found += [equation.params.get("sharding"), *equation.params.get("in_shardings", ())]
        meshes.append(equation.params.get("mesh"))
    named = [one for one in found if isinstance(one, NamedSharding)]
    meshes += [one.mesh for one in named]
    return Placement(
        max([1, *(mesh.size for mesh in meshes if mesh is not None)]),
        " ".join(f"{dict(one.mesh.shape)} {one.spec}" for one in named if one.mesh.size > 1),
        tuple(sorted({m.devices.flat[0].platform for m in meshes if isinstance(m, Mesh)})),
    )


class Attempt(NamedTuple):
    """The step under one plan.

    Attributes:
        jitted: Takes the step's prepared arguments. It uses what was compiled of `traced`.
        has_checkpoint: Whether it gives any function to `checkpoint` without a plan.
        graphs: Of those functions, unless the plan keeps everything.
    """

    jitted: Callable[..., Tree]
    traced: jax.stages.Traced
    has_checkpoint: bool
    graphs: list[Graph]
    placement: Placement


@dataclass(frozen=True)
class UserStep:
    """A function, and arrays or shapes that `Jittable.prepared` has readied for it.

    Attributes:
        is_abstract: It is traced for the target and never compiled, so it needs no compiler.
    """

    jittable: Jittable
    arguments: Arguments
    target: Target | None = None
    is_abstract: bool = False

    @classmethod
    def of(
        cls, function: Callable[..., Tree], args: tuple[Tree, ...], target: Target | None
    ) -> "UserStep":
        """For any function that `as_jittable` takes."""
        jittable = as_jittable(function, len(args))
        return cls(jittable, jittable.prepared(args, {})[0], target)

    @functools.cached_property
    def _placed(self) -> NnxObjects:
        """The arguments; for a target, their shapes on its devices."""
        given, target = NnxObjects(self.arguments), self.target
        if target is None or self.is_abstract:
            return given
        return given.mapped(lambda arrays: on_target(arrays, target))

    def _jit(self) -> Any:
        function, options = self.jittable.function, self.jittable.options
        if options is None:
            return function

        @functools.wraps(function, updated=())
        def step(*args: Tree, **kwargs: Tree) -> Tree:
            args, kwargs = without_static((args, kwargs))
            return with_static(function(*args, **kwargs))

        if self._placed.objects:
            from flax import nnx

            return nnx.jit(step, **options)
        return jax.jit(step, **options)

    def under(self, plan: Plan | None, watch: Watch | None = None) -> Attempt:
        """Trace the step. Its arguments are left as they are.

        Args:
            plan: With None, `checkpoint` leaves its function unchanged.
            watch: See `Choosing`.
        """
        return self._traced(Choosing(plan, watch))

    @functools.cached_property
    def graphs(self) -> list[Graph]:
        """Of the functions that the step gives to `checkpoint` without a plan."""
        return self._traced(Choosing(Plan.named("none"), is_survey=True)).graphs

    def _traced(self, choice: Choosing) -> Attempt:
        jitted = self._jit()
        args, kwargs = self._placed.tree
        try:
            with tracing_for(self.target), choosing(choice):
                traced = jitted.trace(*args, **kwargs)
        except jax.errors.UnexpectedTracerError as error:
            if not choice.graphs:
                raise
            raise Unsupported(LEAKED) from error
        # NNX wraps JAX's own.
        traced = getattr(traced, "traced", traced)
        check_sizes(traced)
        placement = _placement((args, kwargs, self.jittable.options), traced)
        if self.target and "cpu" in placement.platforms:
            raise Unsupported(
                f"target: the step's mesh is of this machine's devices, not of {self.target.name}. "
                "Build it from rematlab.target_devices, or in a grid from the `devices` argument"
            )

        def call(*args: Tree, **kwargs: Tree) -> Tree:
            with choosing(choice):
                return jitted(*args, **kwargs)

        every = {one.digest: one for graph in choice.graphs for one in graph.with_nested()}
        return Attempt(call, traced, choice.calls > 0, list(every.values()), placement)
