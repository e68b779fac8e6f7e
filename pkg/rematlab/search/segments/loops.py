"""The ways to run a scan: one or two ranges of steps, the first perhaps in checkpointed groups."""

import math
from collections.abc import Iterator

from jax.extend.core import JaxprEqn

from rematlab.analysis.roofline import Rates
from rematlab.ir.jaxprs import bodies, variables
from rematlab.ir.sizes import size_bytes
from rematlab.remat.policy import KEEP_ALL
from rematlab.search.segments.backward import Backward
from rematlab.search.segments.costs import SegmentCosts, equation_seconds
from rematlab.search.solver import Cost, Link, in_series, pareto, pareto_with_host
from rematlab.spec.plan import Choice
from rematlab.upstream.jaxprs import scan_counts

# This bounds the work: the first range ends at one of about so many steps, evenly spread.
SPLITS = 16


def _group_size(steps: int) -> int:
    """Near the square root, and a divisor if one is near: steps left over take a loop more."""
    root = math.sqrt(steps)
    divisors = [n for n in range(2, int(2 * root) + 1) if steps % n == 0 and n >= root / 2]
    return min(divisors, key=lambda n: n + steps / n, default=round(root))


class LoopCosts:
    """The memory and time of one scan, whose steps can each have a checkpoint.

    Args:
        outer: The backward pass of the function that has the scan.
        residual_bytes: What JAX stacks for the scan's backward pass, if there is no checkpoint.

    Attributes:
        stacked_bytes: The size of the operands that it reads a slice of in each step.
    """

    def __init__(
        self, scan: JaxprEqn, outer: Backward, residual_bytes: float, rates: Rates
    ) -> None:
        body, (shared, carried) = bodies(scan)[0].jaxpr, scan_counts(scan)
        self._length: int = scan.params["length"]
        self._host_bandwidth = rates.host_bandwidth
        self._step_residual_bytes = residual_bytes / self._length
        self._backward = Backward(body, outer.differentiated_in_body(scan))
        seconds = equation_seconds(body, body.eqns, rates)
        carry = set(variables(body.outvars[:carried]))
        self._step = SegmentCosts(body.eqns, self._backward.reads, seconds, carry)
        self.stacked_bytes = sum(map(size_bytes, scan.invars[shared + carried :]))

    def workspace_bytes(self, stored_share: float) -> float:
        """The most that the backward pass of one step holds."""
        held = stored_share * self._step.still_needed_bytes + self._backward.gradient_bytes
        return held.max(initial=0)

    def _keeping_all(self, stored_share: float) -> Cost:
        return Cost(stored_share * self._step_residual_bytes, 0, KEEP_ALL)

    def _with_carry(self, choice: Cost) -> Cost:
        return choice._replace(bytes=self._step.out_bytes + choice.bytes)

    def _offloading(self) -> Iterator[Cost]:
        return self._step.offloading(self._host_bandwidth, self._step.out_bytes)

    def most_host_bytes(self) -> float:
        """What the way that offloads most keeps on the host."""
        return self._length * max((one.host_bytes for one in self._offloading()), default=0)

    def _range(self, each: Cost, first: int, steps: int, group: int = 1) -> Link:
        """So many steps at the same cost each, without the workspace of one."""
        size, seconds, (save, offload), on_host = each
        fields = ({"step": first, "group": group, "save": save, "offload": offload},)
        if group == 1:
            return Link(steps * size, steps * size, steps * seconds, fields, steps * on_host)
        kept = steps // group * self._step.out_bytes + steps % group * size
        return Link(kept, kept + group * size, steps * (seconds + self._step.forward_s), fields)

    def _ranges(self, choices: list[Cost], first: int, steps: int) -> Iterator[Link]:
        for each in choices:
            yield self._range(each, first, steps)
            if not (first or each.choice.offload) and 1 < (group := _group_size(steps)) < steps:
                yield self._range(each, first, steps, group)

    def uniform(self, keeps_all: bool, group: int, stored_share: float) -> Link:
        """The way in which every step keeps everything, or else only its carry."""
        recomputed = self._with_carry(self._step.saving(())._replace(choice=Choice((), ())))
        each = self._keeping_all(stored_share) if keeps_all else recomputed
        return self._range(each, 0, self._length, group)

    def ways(self, stored_share: float, host_share: float, split_bytes: float) -> Iterator[Link]:
        """Each way that is worth trying. Its `choice` holds the fields of its segments.

        Args:
            stored_share: Of the tensors that a backward pass reads, what the compiler stores.
            host_share: Of `most_host_bytes`, what a way may take.
            split_bytes: What two ranges take more than one: copies of slices, and their gradients.
        """
        checkpointed = [*self._step.choices(), *(self._offloading() if host_share else ())]
        choices = (pareto_with_host if host_share < 1 else pareto)(
            [self._keeping_all(stored_share), *map(self._with_carry, checkpointed)]
        )
        room_bytes = host_share * self.most_host_bytes()
        return (way for way in self._ways(choices, split_bytes) if way.host_bytes <= room_bytes)

    def _ways(self, choices: list[Cost], split_bytes: float) -> Iterator[Link]:
        length, copies = self._length, Link(split_bytes, split_bytes, 0, ())
        yield from self._ranges(choices, 0, length)
        splits = {length * part // SPLITS for part in range(SPLITS)} | {length - 1}
        for split in sorted(splits - {0}):
            for second in self._ranges(choices, split, length - split):
                for first in self._ranges(choices, 0, split):
                    # The last steps are needed first, so it is they that may keep more.
                    if first.kept_bytes / split < second.kept_bytes / (length - split):
                        yield in_series([copies, first, second])
