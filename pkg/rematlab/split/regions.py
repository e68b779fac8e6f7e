"""Spreads an axis from some tensors through the nodes around them, and into their bodies."""

import heapq
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rematlab.ir.axis_rules import Combine
from rematlab.ir.dimensions import MeshAxes, parts
from rematlab.split.graph import Body, Node, Tensor
from rematlab.split.ports import Port, ports_of
from rematlab.split.shards import Shards
from rematlab.split.ways import Cut, Part, Way, linear_way, way_along


class Region(NamedTuple):
    """The nodes of one body that one split puts into loops.

    Attributes:
        number: Of the split, among those of the plan.
        ways: By the key of each node, at any depth.
        units: Into how many equal parts all of its cuts can be divided. A piece is some of those.
        pieces: How many were asked for.
        data_axes: The mesh axes that divide the batch.
    """

    number: int
    ways: Mapping[int, Way]
    units: int
    pieces: int
    data_axes: MeshAxes

    @property
    def piece_units(self) -> int:
        """The length of a piece. If it does not divide the axis, the last two pieces overlap."""
        return math.ceil(self.units / self.pieces)

    @property
    def trips(self) -> int:
        return math.ceil(self.units / self.piece_units)


class WayFinder:
    """Finds the ways that suit one split.

    Args:
        enclosing: The regions of earlier splits, in whose loops this one is.
    """

    def __init__(self, pieces: int, shards: Shards, enclosing: Sequence[Region]) -> None:
        self.pieces, self._shards, self._enclosing = pieces, shards, enclosing

    def way(self, node: Node, cuts: Mapping[int, Cut]) -> Way | None:
        """A way with these cuts, by their places. Of a node without bodies, the first decides."""
        if node.bodies:
            way = self._through(node, cuts)
        else:
            way = way_along(node, *next(iter(cuts.items())))
        return way if way and way.units >= self.pieces and self._is_free(node, way) else None

    def _is_free(self, node: Node, way: Way) -> bool:
        """Whether no cut runs across the devices' shards, or the pieces of an enclosing loop."""
        for place, (tensor, cut) in enumerate(zip(node.tensors, way.parts, strict=True)):
            if not isinstance(cut, Cut):
                continue
            if cut.blocks % parts(self._shards.required(node, place, tensor, cut.axis)):
                return False
            for region in self._enclosing:
                other = region.ways[node.key].parts[place] if node.key in region.ways else None
                is_same_axis = isinstance(other, Cut) and other.axis == cut.axis
                if is_same_axis and cut.blocks % (other.blocks * region.units):  # type: ignore[union-attr]
                    return False
        return True

    def _through(self, node: Node, cuts: Mapping[int, Cut]) -> Way | None:
        """The way for a loop, a branch or a call whose bodies run on one piece from end to end."""
        if node.is_fixed or node.region or node.name == "shard_map":
            return None
        ports, spreads = ports_of(node), [Spread(body, self) for body in node.bodies]
        held: dict[Port, Part] = {
            port: port.inside(cuts[at]) for port in ports for at in port.places if at in cuts
        }
        if any(isinstance(cut, Cut) and cut.axis < 0 for cut in held.values()):
            return None

        def ends(port: Port) -> list[tuple["Spread", Tensor]]:
            return [
                *((spreads[b], node.bodies[b].inputs[i]) for b, i in port.inputs),
                *((spreads[b], node.bodies[b].outputs[i]) for b, i in port.outputs),
            ]

        new = dict(held)
        while new:
            for port, cut in new.items():
                assert isinstance(cut, Cut)
                for spread, tensor in ends(port):
                    spread.add(tensor, cut)
            for spread in spreads:
                spread.run()
            others = ((port, *end) for port in ports if port not in held for end in ends(port))
            new = {port: one.cuts[tensor] for port, one, tensor in others if tensor in one.cuts}
            if node.name == "while" and (cut := spreads[0].cuts.get(node.bodies[0].outputs[0])):
                # Under `vmap` each example has its own flag, and so its own rows of all carries.
                new |= {port: cut for port in ports if port.outputs and port not in held}
            held |= new
        inner = {key: way for spread in spreads for key, way in spread.ways.items()}
        if not (inner and _runs_in_one_loop(node, ports, held, inner)):
            return None
        found: list[Part] = [None] * len(node.tensors)
        for port, part in held.items():
            for place in port.places:
                found[place] = port.outside(part)
        pairs = zip(node.tensors, found, strict=True)
        spans = (cut.span(tensor) for tensor, cut in pairs if isinstance(cut, Cut))
        units = math.gcd(*spans, *(spread.units for spread in spreads))
        inner |= {key: way for one in inner.values() for key, way in one.inner.items()}
        count = len(node.operands)
        return Way(tuple(found[:count]), tuple(found[count:]), units, inner=inner)


class Spread:
    """An axis on its way through the nodes of one body. The largest tensor decides first.

    Attributes:
        cuts: Of each tensor that it has reached.
        ways: Of each node that it has reached, by key.
        units: Into how many equal parts all those cuts can be divided.
    """

    def __init__(self, body: Body, finder: WayFinder, least_size: int = 0) -> None:
        self._body, self._finder, self._least_size = body, finder, least_size
        self.cuts: dict[Tensor, Cut] = {}
        self.ways: dict[int, Way] = {}
        self.units = 0
        self._waiting: list[tuple[int, bool, int, Tensor, Cut]] = []
        self._order = itertools.count()
        self._refused: set[int] = set()

    def add(self, tensor: Tensor, cut: Cut, *, is_seed: bool = False) -> None:
        """Start from a tensor. A seed waits until the axis has spread from the seeds before it."""
        if tensor not in self.cuts:
            heapq.heappush(self._waiting, (-tensor.size, is_seed, next(self._order), tensor, cut))

    def run(self) -> None:
        """Spread as far as tensors are large enough."""
        while self._waiting:
            _, is_seed, _, tensor, cut = heapq.heappop(self._waiting)
            if tensor in self.cuts or (is_seed and self._body.makers[tensor].key in self.ways):
                continue
            self.cuts[tensor] = cut
            for node, place in self._body.uses.get(tensor, ()):
                known = self.ways.get(node.key)
                if known is None or (node.bodies and known.parts[place] is None):
                    self._enter(node, place, cut, known)

    def _enter(self, node: Node, place: int, cut: Cut, known: Way | None) -> None:
        """Give a node a way. A loop's way may grow, if it carries tensors that never meet."""
        if node.key in self._refused:
            return
        cuts = {p: one for p, one in enumerate(known.parts if known else ()) if type(one) is Cut}
        way = self._finder.way(node, cuts | {place: cut})
        if not way or (units := math.gcd(self.units, way.units)) < self._finder.pieces:
            if node.bodies:
                # It would fail again, slowly, from each of its other tensors.
                self._refused.add(node.key)
            return
        self.ways[node.key], self.units = way, units
        for tensor, part in zip(node.tensors, way.parts, strict=True):
            if type(part) is Cut and tensor.size >= self._least_size:
                self.add(tensor, part)


def _runs_in_one_loop(
    node: Node, ports: Sequence[Port], held: dict[Port, Part], ways: dict[int, Way]
) -> bool:
    """Whether nothing in a node's bodies needs another piece. It adds the partial sums that arise.

    Args:
        held: What the bodies hold at each port.
        ways: Of the nodes that the axis has reached.
    """
    cut_ways = dict(ways)
    while True:
        inputs: list[dict[Tensor, Part]] = [{} for _ in node.bodies]
        for port, part in held.items():
            for b, i in port.inputs:
                inputs[b][node.bodies[b].inputs[i]] = part
        ways.clear()
        ways.update(cut_ways)
        if not all(map(_follow_parts, node.bodies, inputs, itertools.repeat(ways))):
            return False
        flags = inputs[0].get(node.bodies[0].outputs[0]) if node.name == "while" else None
        carried = (held.get(port) for port in ports if port.outputs)
        if isinstance(flags, Combine) or (flags and any(part != flags for part in carried)):
            return False
        sums = {}
        for port in ports:
            given = {inputs[b].get(node.bodies[b].outputs[i]) for b, i in port.outputs} - {None}
            if given == {Combine.SUM} and port not in held:
                sums[port] = Combine.SUM
            elif given - {held.get(port)}:
                return False
        held |= sums
        # A sum that a loop carries comes in again.
        if not any(port.inputs for port in sums):
            return True


def _follow_parts(body: Body, held: dict[Tensor, Part], ways: dict[int, Way]) -> bool:
    """Add what a trip holds of each tensor. False if a node needs more than that."""
    for node in body.nodes:
        given = [held.get(tensor) for tensor in node.operands]
        if node.region:
            # It may hold a copy of a node beside it, and both would get the same way.
            return False
        if node.key not in ways:
            if all(part is None for part in given):
                continue
            if node.bodies or not (linear := linear_way(node, given)):
                return False
            ways[node.key] = linear
        way = ways[node.key]
        if any(part not in (None, taken) for part, taken in zip(given, way.operands, strict=True)):
            return False
        held.update(zip(node.results, way.results, strict=True))
    return True
