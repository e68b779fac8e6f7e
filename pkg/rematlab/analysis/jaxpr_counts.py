"""What a traced step of the user's own shows without a compiler."""

import contextlib
import functools
from collections import Counter

import jax
from jax.core import ShapedArray
from jax.extend.core import Jaxpr

from rematlab.analysis.by_hand import Wrap, best_wraps
from rematlab.analysis.forward_pass import ForwardPass, Phase
from rematlab.ir.flop_rules import Uncountable
from rematlab.ir.flops import matmul_flops
from rematlab.ir.jaxprs import equations, type_of
from rematlab.ir.pruning import live
from rematlab.ir.scopes import STAND_IN_SCOPE
from rematlab.ir.sizes import size_bytes
from rematlab.spec.units import format_bytes

# This share of the state's bytes may go undonated without a warning.
UNDONATED_SHARE = 0.1


class JaxprCounts:
    """A traced function's FLOPs, saved tensors and donation. Sizes are of all devices together.

    Attributes:
        jaxpr: The function without dead code.
        flops: Of its matmuls, convolutions and linear algebra; None if they cannot be counted.
        substituted: What it has in place of a kernel that needs the device, if anything.
    """

    def __init__(self, traced: jax.stages.Traced) -> None:
        self._traced, self.jaxpr = traced, live(traced.jaxpr)
        self.substituted = substituted(self.jaxpr)
        self.flops: float | None = None
        with contextlib.suppress(Uncountable):
            self.flops = matmul_flops(self.jaxpr)

    @functools.cached_property
    def forward(self) -> ForwardPass:
        """Its forward pass, and what is kept of that."""
        return ForwardPass(self.jaxpr)

    def wraps(self, temp_bytes: int | None, devices: int) -> list[Wrap]:
        """The best places for a checkpoint by hand, given the compiler's temporaries a device."""
        return best_wraps(self.forward, self.flops, temp_bytes and temp_bytes * devices)

    def donation_warnings(self) -> list[str]:
        """A warning, if the step returns an updated state whose old arrays are not donated."""
        renewed = Counter(
            (type_of(var).shape, type_of(var).dtype, size_bytes(var))
            for var, tensor in zip(self.jaxpr.outvars, self.forward.results, strict=True)
            if tensor.phase is Phase.UPDATE and size_bytes(var) and type_of(var).shape
        )
        given: dict[bool, Counter[tuple]] = {True: Counter(), False: Counter()}
        infos, avals = map(jax.tree.leaves, (self._traced.args_info, self._traced.in_avals))
        for info, aval in zip(infos, avals, strict=True):
            if isinstance(aval, ShapedArray):
                key = next((key for key in renewed if key[:2] == (aval.shape, aval.dtype)), ())
                given[info.donated][key] += 1
        twice = (renewed - given[True]) & given[False]
        twice_bytes, state_bytes = (sum(key[2] for key in c.elements()) for c in (twice, renewed))
        if twice_bytes <= UNDONATED_SHARE * state_bytes:
            return []
        return [
            f"the state is not donated, so {format_bytes(twice_bytes)} of it is held twice; "
            "jit the step with donate_argnums"
        ]


SUBSTITUTED = "blockwise attention in plain JAX, in place of cuDNN's"


def substituted(jaxpr: Jaxpr) -> str | None:
    """What a program has in place of a kernel that needs the device, if anything."""
    scopes = (str(one.source_info.name_stack) for one in equations(jaxpr))
    return SUBSTITUTED if any(STAND_IN_SCOPE in scope for scope in scopes) else None
