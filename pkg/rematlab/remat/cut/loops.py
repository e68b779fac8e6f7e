"""Runs a user's scan under a plan, which treats its steps as layers."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, jaxpr_as_fun

from rematlab.ir.jaxprs import bodies
from rematlab.remat.cut.choice import under_choice
from rematlab.remat.effects import checkpoint_printing_once
from rematlab.spec.plan import Choice, Segment
from rematlab.upstream.jaxprs import scan_counts

Arrays = list[jax.Array]
Step = Callable[[Arrays, Arrays], tuple[Arrays, Arrays]]


def _ranges(segments: Sequence[Segment], length: int) -> list[tuple[Segment, int, int]]:
    """Each loop's segment, first step and count. Steps that fill no group are one more loop."""
    ranges = []
    for segment, stop in zip(segments, [*(one.step for one in segments[1:]), length], strict=True):
        left = (stop - segment.step) % segment.group
        ranges.append((segment, segment.step, stop - segment.step - left))
        ranges.append((segment.model_copy(update={"group": 1}), stop - left, left))
    return [one for one in ranges if one[2]]


def run_loop(scan: JaxprEqn, segments: Sequence[Segment], operands: Sequence[jax.Array]) -> Arrays:
    """A scan's results, with each range of its steps under its own segment's choice."""
    shared, carried = scan_counts(scan)
    length, reverse, unroll = (scan.params[key] for key in ("length", "reverse", "unroll"))
    constants, xs = list(operands[:shared]), operands[shared + carried :]
    carry = list(operands[shared : shared + carried])
    body = jaxpr_as_fun(bodies(scan)[0])

    def run(given: tuple[Arrays, Arrays], carry: Arrays) -> tuple[Arrays, Arrays]:
        results = body(*given[0], *carry, *given[1])
        return list(results[:carried]), list(results[carried:])

    def step_under(segment: Segment, count: int) -> Step:
        choice = Choice(segment.save, segment.offload)
        kept = under_choice(run, choice, prevent_cse=count == 1 or unroll != 1)
        return lambda carry, x: kept((constants, x), carry)

    def scanned(step: Step, carry: Arrays, xs: Arrays, count: int) -> tuple[Arrays, Arrays]:
        return lax.scan(step, carry, xs, count, reverse, unroll)

    def in_groups(
        step: Step, carry: Arrays, xs: Arrays, count: int, size: int
    ) -> tuple[Arrays, Arrays]:
        group = checkpoint_printing_once(lambda carry, xs: scanned(step, carry, xs, size))
        groups = [x.reshape(count // size, size, *x.shape[1:]) for x in xs]
        carry, ys = lax.scan(group, carry, groups, count // size, reverse)
        return carry, [y.reshape(count, *y.shape[2:]) for y in ys]

    parts = []
    for segment, first, count in _ranges(segments, length):
        start = length - first - count if reverse else first
        own = [lax.slice_in_dim(x, start, start + count) if count < length else x for x in xs]
        if segment.group == 1:
            carry, ys = scanned(step_under(segment, count), carry, own, count)
        else:
            carry, ys = in_groups(step_under(segment, count), carry, own, count, segment.group)
        parts.append(ys)
    in_order = parts[::-1] if reverse else parts
    return [*carry, *(jnp.concatenate(column) for column in zip(*in_order, strict=True))]
