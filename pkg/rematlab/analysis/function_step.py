"""Any function of the user's as a Step, and the call from which each plan's step is traced."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from rematlab.analysis.absent import on_target, tracing_for
from rematlab.analysis.compiler import Compiled, check_sizes
from rematlab.analysis.jittable import Arguments, Jittable, as_jittable
from rematlab.analysis.rates import device_rates
from rematlab.analysis.roofline import resource_times
from rematlab.analysis.step import Step
from rematlab.ir.flop_rules import Uncountable
from rematlab.ir.jaxprs import equations, narrowest_dtype
from rematlab.remat.cut.checkpoint import Choosing, Watch, choosing
from rematlab.remat.cut.graph import Graph
from rematlab.remat.cut.held import LEAKED
from rematlab.remat.cut.objects import NnxObjects, with_static, without_static
from rematlab.spec.errors import Unsupported
from rematlab.spec.plan import Plan
from rematlab.spec.target import Target
from rematlab.turns import Runnable
from rematlab.upstream.jitted import own_shardings
from rematlab.workload import Tree


class Placement(NamedTuple):
    """Where a step runs.

    Attributes:
        shardings: How its arguments and tensors are split, in words.
        platforms: Those of the meshes that it names, such as cpu.
    """

    devices: int
    shardings: str
    platforms: tuple[str, ...]


def _placement(given: Tree, traced: jax.stages.Traced) -> Placement:
    """Where a step runs, from `given`, which is its arguments and options, and from its trace."""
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


class FunctionStep(Step):
    """A call of the user's own function, traced under one plan.

    Attributes:
        jitted: Takes the call's prepared arguments. It uses what was compiled of `traced`.
        has_checkpoint: Whether it gives any function to `checkpoint` without a plan.
        graphs: The graphs of those functions. There are none if the plan keeps everything.
    """

    def __init__(self, call: "Call", choice: Choosing) -> None:
        self.call, self.target = call, call.target
        jitted, (args, kwargs) = call.new_jit(), call.placed.tree
        try:
            with tracing_for(self.target), choosing(choice):
                traced = jitted.trace(*args, **kwargs)
        except jax.errors.UnexpectedTracerError as error:
            if not choice.graphs:
                raise
            raise Unsupported(LEAKED) from error
        # NNX wraps JAX's own.
        self.traced = getattr(traced, "traced", traced)
        check_sizes(self.traced)
        self.placement = _placement((args, kwargs, call.jittable.options), self.traced)
        if self.target and "cpu" in self.placement.platforms:
            raise Unsupported(
                f"target: the step's mesh is of this machine's devices, not of {self.target.name}. "
                "Build it from rematlab.target_devices, or in a grid from the `devices` argument"
            )
        self.plan, self.devices = choice.plan or Plan.named("none"), self.placement.devices
        self.has_checkpoint = choice.calls > 0
        every = {one.digest: one for graph in choice.graphs for one in graph.with_nested()}
        self.graphs = list(every.values())

        # This outlives the step, so it must not hold `self`, and with it the user's arrays.
        def run(*args: Tree, **kwargs: Tree) -> Tree:
            with choosing(choice):
                return jitted(*args, **kwargs)

        self.jitted = run

    def under(self, plan: Plan) -> "FunctionStep":
        return self if plan == self.plan else self.call.under(plan)

    def runnable(self, compiled: Compiled) -> Runnable:
        return Runnable(lambda args, kwargs: self.jitted(*args, **kwargs), self.call.inputs)

    def estimated_s(self, compiled: Compiled) -> float | None:
        """Its time by the roofline. None on several devices: nothing tells how they share work."""
        if self.devices > 1:
            return None
        rates = device_rates(self.target, narrowest_dtype(self.jaxpr))
        try:
            return resource_times(self.jaxpr, rates).step_s
        except Uncountable:
            return None


@dataclass(frozen=True, eq=False)
class Call:
    """A function, and arrays or shapes that `Jittable.prepared` has readied for it.

    Attributes:
        is_abstract: It is traced for the target and never compiled, so it needs no compiler.
        make_inputs: Makes arguments to run it on, if `arguments` are only shapes.
    """

    jittable: Jittable
    arguments: Arguments
    target: Target | None = None
    is_abstract: bool = False
    make_inputs: Callable[[], Arguments] | None = None

    @classmethod
    def of(
        cls, function: Callable[..., Tree], args: tuple[Tree, ...], target: Target | None
    ) -> "Call":
        """The call of a plain or a jitted function on these arguments."""
        jittable = as_jittable(function, len(args))
        return cls(jittable, jittable.prepared(args, {})[0], target)

    def inputs(self) -> Arguments:
        """New arguments, which a step may use up: `make_inputs`, or copies of `arguments`."""
        if self.make_inputs:
            return self.make_inputs()

        def copy(leaf: Tree) -> Tree:
            return jnp.copy(leaf) if isinstance(leaf, jax.Array) else leaf

        return NnxObjects(self.arguments).mapped(lambda tree: jax.tree.map(copy, tree)).tree

    @functools.cached_property
    def placed(self) -> NnxObjects:
        """The arguments; for a target, their shapes on its devices."""
        given, target = NnxObjects(self.arguments), self.target
        if target is None or self.is_abstract:
            return given
        return given.mapped(lambda arrays: on_target(arrays, target))

    def new_jit(self) -> Any:
        """The function under `jax.jit`, or under `nnx.jit` if it takes NNX objects."""
        function, options = self.jittable.function, self.jittable.options
        if options is None:
            return function

        @functools.wraps(function, updated=())
        def step(*args: Tree, **kwargs: Tree) -> Tree:
            args, kwargs = without_static((args, kwargs))
            return with_static(function(*args, **kwargs))

        if self.placed.objects:
            from flax import nnx

            return nnx.jit(step, **options)
        return jax.jit(step, **options)

    def under(self, plan: Plan | None, watch: Watch | None = None) -> FunctionStep:
        """Trace the step. Its arguments are left as they are.

        Args:
            plan: With None, `checkpoint` leaves its function unchanged.
            watch: See `Choosing`.
        """
        return FunctionStep(self, Choosing(plan, watch))

    @functools.cached_property
    def graphs(self) -> list[Graph]:
        """The graphs of the functions that the step gives to `checkpoint` without a plan."""
        return FunctionStep(self, Choosing(Plan.named("none"), is_survey=True)).graphs
