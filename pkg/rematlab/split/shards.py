"""Which mesh axes divide each axis of each tensor of a graph."""

import itertools
from collections.abc import Sequence

import jax

from rematlab.ir.dimensions import Dimension, MeshAxes, Shape, parts, placed, tie_along
from rematlab.split.graph import Body, Node, Tensor
from rematlab.split.ports import ports_of
from rematlab.split.ways import maps_of

NO_AXES: MeshAxes = frozenset()


def is_explicit(tensor: Tensor) -> bool:
    """Whether its type says how it is sharded."""
    return tensor.can_be_cut and bool(tensor.aval.sharding.mesh.explicit_axes)


class Shards:
    """What a partitioner is likely to do. A wrong guess costs time, and changes no result.

    Args:
        shardings: Of the graph's inputs, with None where one has no mesh. For a step on one device
            there are none, and nothing is worked out.
    """

    def __init__(self, graph: Body, shardings: Sequence[jax.NamedSharding | None]) -> None:
        self._shapes: dict[Tensor, Shape] = {}
        self._axes: dict[Tensor, MeshAxes] = {}
        self._explicit_names: dict[MeshAxes, tuple[str, ...]] = {}
        if shardings:
            for tensor, sharding in zip(graph.inputs, shardings, strict=True):
                self._place(tensor, sharding)
            self._tie_all(graph)

    def of_axis(self, tensor: Tensor, axis: int) -> MeshAxes:
        """The mesh axes that divide one axis of a tensor."""
        return self._shape(tensor)[axis].split if self._shapes else NO_AXES

    def required(self, node: Node, place: int, tensor: Tensor, axis: int) -> MeshAxes:
        """The mesh axes by which JAX insists that an axis of a node's tensor can be divided."""
        if node.name == "jit":
            params = node.equation.params
            sharding = (*params["in_shardings"], *params["out_shardings"])[place]
            if isinstance(sharding, jax.NamedSharding):
                return placed(tensor.shape, sharding.spec, sharding.mesh)[axis].split
        return self.of_axis(tensor, axis) if self._shapes and is_explicit(tensor) else NO_AXES

    def explicit_names(self, axes: MeshAxes) -> tuple[str, ...]:
        """The explicit ones among some mesh axes, in the order in which the step names them."""
        return self._explicit_names.get(axes, ())

    def of(self, tensor: Tensor) -> MeshAxes:
        """The mesh axes that divide a tensor."""
        if not self._shapes:
            return NO_AXES
        if tensor not in self._axes:
            self._axes[tensor] = NO_AXES.union(*(one.split for one in self._shape(tensor)))
        return self._axes[tensor]

    def bytes_of(self, tensor: Tensor) -> float:
        """What one device holds of a tensor."""
        return tensor.bytes / parts(self.of(tensor)) if self._shapes else tensor.bytes

    def _place(self, tensor: Tensor, sharding: object) -> None:
        if isinstance(sharding, jax.NamedSharding):
            self._shapes[tensor] = placed(tensor.shape, sharding.spec, sharding.mesh)
            for one, entry in zip(self._shapes[tensor], sharding.spec, strict=False):
                if one.split:
                    names = [entry] if isinstance(entry, str) else entry
                    explicit = tuple(name for name in names if name in sharding.mesh.explicit_axes)
                    self._explicit_names.setdefault(one.split, explicit)

    def _shape(self, tensor: Tensor) -> Shape:
        if tensor not in self._shapes:
            self._shapes[tensor] = tuple(map(Dimension, tensor.shape))
            if is_explicit(tensor) and any(tensor.aval.sharding.spec):
                self._place(tensor, tensor.aval.sharding)
        return self._shapes[tensor]

    def _tie_all(self, body: Body) -> None:
        for node in body.nodes:
            params = node.equation.params
            if node.name == "sharding_constraint":
                self._place(node.results[0], params["sharding"])
            if node.name == "shard_map":
                # In its body, shapes are those of one device.
                specs = zip(node.results, params["out_specs"], strict=True)
                self._shapes |= {one: placed(one.shape, to, params["mesh"]) for one, to in specs}
                self._tie_all(node.bodies[0])
            elif node.bodies:
                self._tie_through(node)
            else:
                operands, results = (
                    list(map(self._shape, x)) for x in (node.operands, node.results)
                )
                tie_along(maps_of(node), operands, results)

    def _tie_through(self, node: Node) -> None:
        declared = node.equation.params.get("in_shardings", ())
        for tensor, sharding in zip(node.bodies[0].inputs, declared, strict=False):
            self._place(tensor, sharding)
        ports, tensors = ports_of(node), node.tensors

        def tie(outer: Sequence[int], inner: list[Tensor], stacked: int) -> None:
            for place, one in itertools.product(outer, inner):
                pairs = zip(self._shape(tensors[place])[stacked:], self._shape(one), strict=True)
                for first, second in pairs:
                    first.tie(second)

        for port in ports:
            tie(port.places, [node.bodies[b].inputs[i] for b, i in port.inputs], port.stacked)
        for body in node.bodies:
            self._tie_all(body)
        for port in ports:
            tie(port.places, [node.bodies[b].outputs[i] for b, i in port.outputs], port.stacked)


class AxisTies(Shards):
    """Which axes of a graph's tensors run along each other, however they are sharded."""

    def __init__(self, graph: Body) -> None:
        super().__init__(graph, [None] * len(graph.inputs))

    def _place(self, tensor: Tensor, sharding: object) -> None:
        """Two axes that were each placed would not be tied."""

    def are_tied(self, tensor: Tensor, axis: int, other: Tensor, other_axis: int) -> bool:
        """Whether an axis of a tensor runs along an axis of another."""
        return self._shape(tensor)[axis].is_tied_to(self._shape(other)[other_axis])
