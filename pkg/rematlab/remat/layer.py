"""One block's forward and backward passes as separate operations, for schedules to arrange."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend.core import Var, jaxpr_as_fun

from rematlab.ir.checkpoint_names import names_on
from rematlab.ir.pruning import needed_inputs, pruned
from rematlab.remat.effects import print_count
from rematlab.remat.rewrite import evaluated
from rematlab.remat.trees import add, floats, with_floats, zero_sum
from rematlab.spec.errors import Unsupported
from rematlab.spec.plan import BLOCK_INPUT
from rematlab.workload import Block, Context, Reversible, Tree


def linearized(block: Block, params: Tree, x: Tree, shared: Tree, ctx: Context) -> tuple[Tree, Any]:
    """The block's output, and its pullback to the float leaves of params, x and shared."""
    inputs = (params, x, shared)

    def run(*varied: Tree) -> tuple[Tree, Tree]:
        y = block(*with_floats(inputs, varied), ctx)  # type: ignore[call-arg]
        return floats(y), y

    _, pullback, y = jax.vjp(run, *floats(inputs), has_aux=True)
    return y, pullback


class Recording:
    """A traced forward pass, and what its backward pass needs.

    Attributes:
        jaxpr: Takes the leaves of `(x, params, shared, ctx)`; returns those of `(y, pullback)`.
        residuals: The variables that the pullback holds.
        given: For each of them, its place among the leaves of `(params, shared, ctx)`, or None.
            The backward pass is handed those again, so only the others are kept. With `rederive`,
            what follows from the parameters alone is worked out again, and has a later place.
    """

    def __init__(
        self,
        block: Block,
        params: Tree,
        x: Tree,
        shared: Tree,
        ctx: Context,
        rederive: bool = False,
    ) -> None:
        trace = jax.make_jaxpr(
            lambda x, params, shared, ctx: linearized(block, params, x, shared, ctx),
            return_shape=True,
        )
        self.jaxpr, shapes = trace(x, params, shared, ctx)
        structures: list[Any] = list(map(jax.tree.structure, shapes))
        self.output, self.pullback = structures
        self.residuals = self.jaxpr.jaxpr.outvars[self.output.num_leaves :]
        handed = self.jaxpr.jaxpr.invars[len(jax.tree.leaves(x)) :]
        self._stream = self.jaxpr.jaxpr.invars[: len(jax.tree.leaves(x))]
        places = {var: place for place, var in enumerate(handed)}
        own = handed[: len(jax.tree.leaves(params))]
        derived = self._derived(own) if rederive else []
        places |= {var: len(handed) + place for place, var in enumerate(derived)}
        self._derive = pruned(self.jaxpr, own, derived)
        self.given = [places.get(var) if isinstance(var, Var) else None for var in self.residuals]

    def _derived(self, params: list[Any]) -> list[Any]:
        inputs = self.jaxpr.jaxpr.invars
        made = dict.fromkeys(v for v in self.residuals if isinstance(v, Var) and v not in inputs)
        return [var for var in made if set() < needed_inputs(self.jaxpr, var) <= set(params)]

    def kept_names(self) -> list[set[str]]:
        """The checkpoint names of each residual that `forward` returns."""
        kept = (var for var, place in zip(self.residuals, self.given, strict=True) if place is None)
        jaxpr = self.jaxpr.jaxpr
        return [{BLOCK_INPUT} if var in self._stream else names_on(var, jaxpr) for var in kept]

    def forward(self, params: Tree, x: Tree, shared: Tree, ctx: Context) -> tuple[Tree, list[Any]]:
        """The output, and the residuals to keep."""
        outs = jaxpr_as_fun(self.jaxpr)(*jax.tree.leaves((x, params, shared, ctx)))
        y, residuals = outs[: self.output.num_leaves], outs[self.output.num_leaves :]
        kept = [leaf for leaf, place in zip(residuals, self.given, strict=True) if place is None]
        return self.output.unflatten(y), kept

    def backward(self, params: Tree, kept: list[Any], shared: Tree, ctx: Context, dy: Tree) -> Any:
        """The gradients of params, x and shared."""
        handed, own = jax.tree.leaves((params, shared, ctx)), iter(kept)
        handed += jaxpr_as_fun(self._derive)(*jax.tree.leaves(params))
        residuals = [next(own) if place is None else handed[place] for place in self.given]
        return self.pullback.unflatten(residuals)(dy)


class Layer:
    """A block, run whole or one microbatch at a time.

    When microbatched, everything but the parameters has a leading axis of microbatches, and the
    gradient of the parameters is summed over it. `gathered` says that the parameters are a copy
    from other devices, which must not be kept in any form. Of what the block keeps, those named in
    `offload` go to the host once all microbatches are done.
    """

    def __init__(
        self,
        block: Block,
        offload: tuple[str, ...] = (),
        /,
        microbatched: bool = False,
        gathered: bool = False,
    ) -> None:
        self.offload = offload
        self.block = block
        self.microbatched = microbatched
        self.gathered = gathered
        self._recording: Recording | None = None

    def apply(self, params: Tree, x: Tree, shared: Tree, ctx: Context) -> Tree:
        """The output alone, for a schedule that will run the block again."""

        def run(*inputs: Tree) -> Tree:
            trace = jax.make_jaxpr(lambda: self.block(params, *inputs), return_shape=True)
            closed, shapes = trace()
            if print_count(closed.jaxpr):
                raise Unsupported(
                    "schedule: runs a block more than once, and would repeat its prints and "
                    "callbacks. Remove them, or use the schedule layerwise"
                )
            return evaluated(closed, shapes)

        return self._map(run, x, shared, ctx)

    def record(self, params: Tree, x: Tree, shared: Tree, ctx: Context) -> tuple[Tree, Tree]:
        """The output, and what `pull` needs."""

        def run(x: Tree, shared: Tree, ctx: Context) -> Any:
            if self._recording is None:
                self._recording = Recording(self.block, params, x, shared, ctx, self.gathered)
            return self._recording.forward(params, x, shared, ctx)

        y, kept = self._map(run, x, shared, ctx)
        return y, self._moved(kept, jax.memory.Space.Host)

    def pull(self, params: Tree, kept: Tree, shared: Tree, ctx: Context, dy: Tree) -> Any:
        """From what `record` kept: `d_params, (dx, d_shared)`."""

        def run(*inputs: Any) -> Any:
            assert self._recording is not None
            d_params, dx, d_shared = self._recording.backward(params, *inputs)
            return d_params, (dx, d_shared)

        return self._sum(run, params, self._moved(kept, jax.memory.Space.Device), shared, ctx, dy)

    def through(self, params: Tree, x: Tree, shared: Tree, ctx: Context, dy: Tree) -> Any:
        """Forward and straight back: `d_params, (y, dx, d_shared)`."""

        def run(x: Tree, shared: Tree, ctx: Context, dy: Tree) -> Any:
            y, pullback = linearized(self.block, params, x, shared, ctx)
            d_params, dx, d_shared = pullback(dy)
            return d_params, (y, dx, d_shared)

        return self._sum(run, params, x, shared, ctx, dy)

    def advance(self, params: Tree, x: tuple[Tree, Tree], shared: Tree, ctx: Context) -> Tree:
        """A reversible block, on streams that are each a `Compensated` sum."""
        assert isinstance(self.block, Reversible)
        f, g = Layer(self.block.f), Layer(self.block.g)

        def run(x: Tree, shared: Tree, ctx: Context) -> Tree:
            x1, x2 = x
            y1 = x1.plus(f.apply(params, x2.value, shared, ctx))
            return y1, x2.plus(g.apply(params, y1.value, shared, ctx))

        return self._map(run, x, shared, ctx)

    def reverse(self, params: Tree, y: Tree, shared: Tree, ctx: Context, dy: Tree) -> Any:
        """From what `advance` gave: `d_params, (x, dx, d_shared)`."""
        assert isinstance(self.block, Reversible)
        f, g = Layer(self.block.f), Layer(self.block.g)

        def run(y: Tree, shared: Tree, ctx: Context, dy: Tree) -> Any:
            (y1, y2), (dy1, dy2) = y, dy
            g_params, (g_out, g_dx, g_shared) = g.through(params, y1.value, shared, ctx, dy2)
            x2, dx1 = y2.minus(g_out), add(dy1, g_dx)
            f_params, (f_out, f_dx, f_shared) = f.through(params, x2.value, shared, ctx, dx1)
            x1, dx2 = y1.minus(f_out), add(dy2, f_dx)
            return add(f_params, g_params), ((x1, x2), (dx1, dx2), add(f_shared, g_shared))

        return self._sum(run, params, y, shared, ctx, dy)

    def _moved(self, kept: list[jax.Array], space: Any) -> list[jax.Array]:
        if not (self.offload and self._recording):
            return kept
        return [
            jax.device_put(leaf, space) if names.intersection(self.offload) else leaf
            for leaf, names in zip(kept, self._recording.kept_names(), strict=True)
        ]

    def _map(self, function: Callable[..., Any], *inputs: Any) -> Any:
        if not self.microbatched:
            return function(*inputs)
        return lax.map(lambda one: function(*one), inputs)

    def _sum(self, function: Callable[..., Any], params: Tree, *inputs: Any) -> Any:
        if not self.microbatched:
            return function(*inputs)

        def body(total: Tree, one: Any) -> Any:
            d_params, rest = function(*one)
            return add(total, d_params), rest

        return lax.scan(body, zero_sum(params), inputs)
