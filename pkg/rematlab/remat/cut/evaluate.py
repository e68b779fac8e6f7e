"""Evaluates a function's graph, with a `jax.checkpoint` around each segment."""

import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, Literal, Var

from rematlab.remat.cut.choice import under_choice
from rematlab.remat.cut.graph import Graph
from rematlab.remat.cut.loops import run_loop
from rematlab.remat.cut.segments import segments_of
from rematlab.remat.effects import checkpoint_printing_once
from rematlab.remat.policy import KEEP_ALL
from rematlab.spec.plan import Choice, Plan, Segment
from rematlab.upstream.jaxprs import call_anew, in_context_of

Values = dict[Var, jax.Array]


def evaluate(graph: Graph, plan: Plan, inputs: Sequence[jax.Array]) -> list[jax.Array]:
    """The graph's results, given its constants and then its arguments."""
    values = dict(zip(graph.jaxpr.invars, inputs, strict=True))
    graph, segments = segments_of(plan, graph)
    _run(graph, plan, segments, graph.pieces, values)
    return [
        jnp.asarray(atom.val) if isinstance(atom, Literal) else values[atom]
        for atom in graph.jaxpr.outvars
    ]


def _run(graph: Graph, plan: Plan, segments: Sequence[Segment], end: int, values: Values) -> None:
    """Add to `values` what these segments make. The last of them stops at the piece `end`."""
    by_piece = [list(same) for _, same in itertools.groupby(segments, lambda one: one.piece)]
    starts, index = [*(same[0].piece for same in by_piece), end], 0
    while index < len(by_piece):
        same, first = by_piece[index], starts[index]
        is_loop = first in graph.loops and starts[index + 1] == first + 1
        after = min(index + (1 if is_loop else same[0].group), len(by_piece))
        if is_loop or first in graph.nested:
            (equation,) = graph.between(first, first + 1)
            operands = [x.val if isinstance(x, Literal) else values[x] for x in equation.invars]
            results: Sequence[jax.Array]
            with in_context_of(equation):
                if is_loop:
                    results = run_loop(equation, same, operands)
                else:
                    body = graph.nested[first]
                    results = call_anew(equation, _under(plan, body), operands)
            values.update(zip(equation.outvars, results, strict=True))
        elif after > index + 1:
            inner = [same[0].model_copy(update={"group": 1})]
            inner += itertools.chain.from_iterable(by_piece[index + 1 : after])
            _run_group(graph, plan, inner, starts[after], values)
        else:
            choice = KEEP_ALL if first in graph.fixed else Choice(same[0].save, same[0].offload)
            _run_segment(graph, graph.part(first, starts[after]), choice, values)
        index = after


def _run_segment(graph: Graph, part: Jaxpr, choice: Choice, values: Values) -> None:
    given = [var for var in part.invars if var not in graph.made_at]
    made = [var for var in part.invars if var in graph.made_at]

    def segment(arguments: list[jax.Array], activations: list[jax.Array]) -> list[jax.Array]:
        own = dict(zip([*given, *made], [*arguments, *activations], strict=True))
        return jax.core.eval_jaxpr(part, (), *(own[var] for var in part.invars))

    results = under_choice(segment, choice)([values[v] for v in given], [values[v] for v in made])
    values.update(zip(part.outvars, results, strict=True))  # type: ignore[arg-type]


def _run_group(
    graph: Graph, plan: Plan, segments: Sequence[Segment], end: int, values: Values
) -> None:
    """Run a group of segments under one more checkpoint, which keeps only the group's inputs."""
    part = graph.part(segments[0].piece, end)

    def group(*inputs: jax.Array) -> list[jax.Array]:
        own = dict(zip(part.invars, inputs, strict=True))
        _run(graph, plan, segments, end, own)
        return [own[var] for var in part.outvars]  # type: ignore[index]

    results = checkpoint_printing_once(group)(*(values[var] for var in part.invars))
    values.update(zip(part.outvars, results, strict=True))  # type: ignore[arg-type]


def _under(plan: Plan, body: Graph) -> Callable[[Sequence[jax.Array]], Sequence[jax.Array]]:
    return lambda inputs: evaluate(body, plan, [*body.constants, *inputs])
