"""A step as a graph of nodes and tensors, with its calls written out."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from jax.extend.core import JaxprEqn
from jax.extend.source_info_util import NameStack

from rematlab.ir.axis_rules import AxisMap
from rematlab.ir.primitives import Kind, Traits

if TYPE_CHECKING:
    from rematlab.split.regions import Region


# What JAX puts behind a gradient in a `shard_map`.
ALL_REDUCE = "psum_invariant"
# Beside a tensor that is so many times as large, the work on another hardly counts.
EXPANSION = 16
_CHEAP_KINDS = (Kind.ELEMENTWISE, Kind.VIEW, Kind.IDENTITY, Kind.COPY)
_CHEAP_NAMES = ("iota", "random_bits", "bitcast_convert_type")


@dataclass(eq=False, slots=True)
class Tensor:
    """One value of the step. Its shape is the whole one, also where a loop holds only a piece.

    Attributes:
        size: Its number of elements.
        can_be_cut: It is an array in a device's memory.
        constant: Its value, if it is a literal or an inner call closes over it.
        is_zero: All of its elements are known to be zero.
        source_size: If it is made by cheap operations alone, as a mask is, the size of the largest
            tensor that those start from.
    """

    aval: Any
    shape: tuple[int, ...]
    size: int
    bytes: float
    can_be_cut: bool
    constant: Any = None
    is_zero: bool = False
    source_size: int | None = None


@dataclass(eq=False, slots=True)
class Node:
    """One operation on tensors.

    Attributes:
        key: Tells it from the others, and stays the same when its bodies get loops.
        equation: Has its parameters and its place in the user's code.
        scope: The name scope of the calls that it was in.
        is_fixed: It has an effect or a tensor that cannot be cut, so it stays whole and in order.
        bodies: Those of a loop, a branch, a `shard_map` or a `jit` with shardings.
        is_changed: Its bodies are no longer those of its equation.
        counts: For a scan, how many operands every step reads whole, and how many it carries.
        tied: An optimization barrier has one node for each operand, so that each can be cut on its
            own. These are the operands of them all.
        region: Set for a loop over pieces, whose body has the node's own operands and results.
    """

    key: int
    name: str
    traits: Traits
    equation: JaxprEqn
    scope: NameStack
    operands: Sequence[Tensor]
    results: Sequence[Tensor]
    is_fixed: bool = False
    bodies: tuple["Body", ...] = ()
    is_changed: bool = False
    counts: tuple[int, int] = (0, 0)
    tied: tuple[Tensor, ...] = ()
    region: "Region | None" = None
    # These are worked out when they are first needed.
    axis_maps: list[AxisMap] | None = None
    flops: float | None = None

    @property
    def is_cheap(self) -> bool:
        """Whether a compiler fuses it into whatever reads its results."""
        return (self.traits.kind in _CHEAP_KINDS or self.name in _CHEAP_NAMES) and not self.tied

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """Its operands and then its results. An index into these is called a place."""
        return (*self.operands, *self.results)


@dataclass(eq=False)
class Body:
    """Nodes in an order in which they can run."""

    inputs: Sequence[Tensor]
    nodes: Sequence[Node]
    outputs: Sequence[Tensor]

    @functools.cached_property
    def uses(self) -> dict[Tensor, list[tuple[Node, int]]]:
        """For each tensor, the nodes that make or read it, each with the tensor's place there."""
        uses = defaultdict(list)
        for node in self.nodes:
            for place, tensor in enumerate(node.tensors):
                uses[tensor].append((node, place))
        return uses

    @functools.cached_property
    def makers(self) -> dict[Tensor, Node]:
        """The node that makes each tensor."""
        return {tensor: node for node in self.nodes for tensor in node.results}

    def origin(self, tensor: Tensor) -> Node:
        """The node that computes a tensor, which may be in a loop over pieces."""
        maker = self.makers[tensor]
        return maker.bodies[0].origin(tensor) if maker.region else maker

    def every_node(self) -> Iterator[Node]:
        """The nodes at any depth."""
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.every_node()
