"""The ways to run a scan: one or two ranges of steps, the first perhaps in checkpointed groups."""

import math
from collections.abc import Iterator, Sequence

from jax.extend.core import JaxprEqn, Var

from rematlab.analysis.roofline import Rates
from rematlab.ir.jaxprs import bodies, scan_counts, size_bytes, variables
from rematlab.remat.policy import KEEP_ALL
from rematlab.search.segments.costs import SegmentCosts, equation_seconds
from rematlab.search.segments.reads import differentiated_in_body, reads_of
from rematlab.search.solver import Cost, Link, pareto, pareto_with_host

# The first range ends at one of about so many steps.
SPLITS = 16
MIN_GROUPED_STEPS = 4


def _group_size(steps: int) -> int:
    """Near the square root, and a divisor if one is near: steps left over take a loop more."""
    root = math.sqrt(steps)
    divisors = [n for n in range(2, int(2 * root) + 1) if steps % n == 0 and n >= root / 2]
    return min(divisors, key=lambda n: n + steps / n, default=round(root))


class LoopCosts:
    """One scan of a function, in which the tensors `active` have a gradient.

    Attributes:
        step: Its body as a segment.
        stacked_bytes: What it reads a slice of in each step.
    """

    def __init__(self, scan: JaxprEqn, active: set[Var], rates: Rates) -> None:
        body, (shared, carried) = bodies(scan)[0].jaxpr, scan_counts(scan)
        self.length: int = scan.params["length"]
        seconds = equation_seconds(body, body.eqns, rates)
        reads = reads_of(body, differentiated_in_body(scan, active))
        self.step = SegmentCosts(body, reads, seconds, set(variables(body.outvars[:carried])))
        self.stacked_bytes = sum(map(size_bytes, scan.invars[shared + carried :]))

    def keeping_all(self, scale: float) -> float:
        """The bytes that one step keeps without a checkpoint."""
        return self.step.out_bytes + scale * self.step.read_bytes

    def _ranges(self, choices: Sequence[Cost], first: int, steps: int) -> Iterator[Link]:
        """The ways to run so many steps, without the workspace of one."""
        carry_bytes = self.step.out_bytes
        for size, seconds, (save, offload), on_host in choices:
            own = {"step": first, "save": save, "offload": offload}
            yield Link(steps * size, steps * size, steps * seconds, (own,), steps * on_host)
            if not (first or offload) and steps >= MIN_GROUPED_STEPS:
                group = _group_size(steps)
                kept = steps // group * carry_bytes + steps % group * size
                grouped_s = steps * (seconds + self.step.forward_s)
                yield Link(kept, kept + group * size, grouped_s, (own | {"group": group},))

    def _offloading(self, host_bandwidth: float | None) -> list[Cost]:
        if not host_bandwidth:
            return []
        return list(self.step.offloading(host_bandwidth, self.step.out_bytes))

    def most_host_bytes(self, host_bandwidth: float | None) -> float:
        """What the way that offloads most keeps on the host."""
        return self.length * max(
            (p.host_bytes for p in self._offloading(host_bandwidth)), default=0
        )

    def ways(
        self, scale: float, host_bandwidth: float | None, split_bytes: float, host_share: float
    ) -> Iterator[Link]:
        """Each way, with the fields of its segments.

        Args:
            scale: Of the tensors that a backward pass reads, the share that the compiler keeps.
            split_bytes: What two ranges take more than one: copies of slices, and their gradients.
            host_share: Of `most_host_bytes`, the share that a way may take.
        """
        kept = [*self.step.choices(), *self._offloading(host_bandwidth)]
        choices = (pareto_with_host if host_share < 1 else pareto)(
            [Cost(self.keeping_all(scale), 0, KEEP_ALL)]
            + [point._replace(bytes=self.step.out_bytes + point.bytes) for point in kept]
        )
        room = host_share * self.most_host_bytes(host_bandwidth)
        return (way for way in self._ways(choices, split_bytes) if way.host_bytes <= room)

    def _ways(self, choices: Sequence[Cost], split_bytes: float) -> Iterator[Link]:
        yield from self._ranges(choices, 0, self.length)
        splits = {self.length * part // SPLITS for part in range(SPLITS)} | {self.length - 1}
        for split in sorted(splits - {0}):
            for second in self._ranges(choices, split, self.length - split):
                for first in self._ranges(choices, 0, split):
                    if first.kept / split < second.kept / (self.length - split):
                        yield Link(
                            first.kept + second.kept + split_bytes,
                            max(first.peak, first.kept + second.peak) + split_bytes,
                            first.seconds + second.seconds,
                            first.choice + second.choice,
                            first.host_bytes + second.host_bytes,
                        )
