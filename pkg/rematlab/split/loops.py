"""Puts the nodes of a region into as few loops as their dependencies allow.

Each node has a level. It is higher than an operand's if the node needs all pieces of that operand,
as a normalization needs a mean over the axis. Nodes of one level can share a loop. A loop stores
the small tensors that later levels read, and those levels compute the large ones again.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from rematlab.ir.axis_rules import Combine
from rematlab.ir.dimensions import parts
from rematlab.ir.primitives import TABLE
from rematlab.spec.plan import Split
from rematlab.split.comparisons import comparisons_in
from rematlab.split.graph import ALL_REDUCE, Body, Node, Tensor
from rematlab.split.regions import Region, Spread, WayFinder
from rematlab.split.shards import NO_AXES, Shards
from rematlab.split.ways import Cut, Part, Way, linear_way

# Each level may compute all earlier ones again. With statistics over the batch in every layer of a
# deep model, the program would grow with the square of its depth. Such a body gets no loops.
MAX_GROWTH = 8


class _Levels:
    """Gives each node of a body a level, and decides which of them run in loops.

    Attributes:
        ways: Of the nodes that run in loops, by key.
        level: Of those nodes, by key.
        held: What a trip holds of each tensor that they make, and at which level.
        cheap: Those tensors that take neither memory nor time to make outside a loop as well.
        copies: Tensors that must be computed anew if what they are compared with is.
    """

    def __init__(self, body: Body, spread: Spread, finder: WayFinder, least_size: int) -> None:
        self._spread, self._finder, self._least_size = spread, finder, least_size
        self._largest = max(tensor.size for tensor in spread.cuts)
        self.ways: dict[int, Way] = {}
        self.level: dict[int, int] = {}
        self.held: dict[Tensor, tuple[Part, int]] = {}
        self.cheap: set[Tensor] = set()
        # The first level at which each tensor exists whole.
        self._ready: dict[Tensor, int] = defaultdict(int)
        self._barriers: dict[int, tuple[int, int]] = {}
        self._last_effect = 0
        self.copies = {tensor for one in comparisons_in(body) for tensor in one.copies}
        for node in body.nodes:
            self._place(node)
        self._drop_needless(body)

    def is_direct(self, tensor: Tensor, taken: Part) -> bool:
        """Whether a node that takes this part can share a trip with the tensor's maker."""
        return tensor in self.held and self.held[tensor][0] in (None, taken)

    def _level_for(self, node: Node, way: Way) -> int:
        level = self._barrier(node)[0] if node.tied else 0
        for tensor, taken in zip(node.operands, way.operands, strict=True):
            own = self.held[tensor][1] if self.is_direct(tensor, taken) else self._ready[tensor]
            level = max(level, own)
        return level

    def _barrier(self, node: Node) -> tuple[int, int]:
        """The levels that a barrier's operands have reached: all of them, and the whole ones."""
        if id(node.tied) not in self._barriers:
            whole = max((self._ready[one] for one in node.tied if one not in self.held), default=0)
            in_loops = (self.held[one][1] for one in node.tied if one in self.held)
            self._barriers[id(node.tied)] = max([whole, *in_loops]), whole
        return self._barriers[id(node.tied)]

    def _place(self, node: Node) -> None:
        way, ready = self._spread.ways.get(node.key), self._ready
        made_in_loops = [one for one in node.operands if one in self.held and one not in self.cheap]
        if not made_in_loops and way and way.combines:
            # Such as the count of tokens under a masked mean, which would cost a level.
            way = None
        elif made_in_loops and not way:
            way = self._follower(node)
        if way and way.combines and node.results[0] in self.copies:
            way = None
        whole_at = max([0, *(ready[one] for one in node.operands)])
        if not way:
            if node.tied:
                whole_at = max(whole_at, self._barrier(node)[1])
            if node.is_fixed:
                self._last_effect = whole_at = max(whole_at, self._last_effect)
            ready.update(dict.fromkeys(node.results, whole_at))
            return
        self.ways[node.key], self.level[node.key] = way, (level := self._level_for(node, way))
        is_cheap = not made_in_loops and self._is_cheap(node)
        for tensor, part in zip(node.results, way.results, strict=True):
            self.held[tensor], ready[tensor] = (part, level), whole_at if is_cheap else level + 1
        if is_cheap:
            self.cheap.update(node.results)

    def _is_cheap(self, node: Node) -> bool:
        size, read = node.results[0].size, (one.size for one in node.operands)
        return node.is_cheap and size < self._largest and size <= max(read, default=0)

    def _follower(self, node: Node) -> Way | None:
        """A way for a node on small tensors to stay in the loop of its operands."""
        if node.is_fixed or node.region:
            return None
        given = [self.held[one][0] if one in self.held else None for one in node.operands]
        if cuts := {place: part for place, part in enumerate(given) if type(part) is Cut}:
            way = self._finder.way(node, cuts)
        elif any(part is not None for part in given):
            # It would run in every trip, so it must do no more than arrange or add sums.
            is_light = (node.is_cheap or node.name == ALL_REDUCE) and None not in given
            way = linear_way(node, given) if is_light else None
        else:
            way = Way((None,) * len(node.operands), (None,) * len(node.results))
        if not way or way.units % self._spread.units:
            return None
        for tensor, part in zip(node.results, way.results, strict=True):
            # A new region of large tensors may be better off along another axis.
            if type(part) is Cut and tensor.size >= self._least_size:
                return None
        level = self._level_for(node, way)
        for tensor, part, taken in zip(node.operands, given, way.operands, strict=True):
            is_past = isinstance(part, Combine) and self.held[tensor][1] != level
            if part not in (None, taken) or is_past:
                return None
        return way

    def _drop_needless(self, body: Body) -> None:
        """Take the followers out again that neither lead to a large tensor nor merge two sums."""
        needed: set[Tensor] = set()
        for node in reversed(body.nodes):
            if (way := self.ways.get(node.key)) is None:
                continue
            level = self.level[node.key]
            pairs = zip(node.operands, way.operands, strict=True)
            own = [t for t, taken in pairs if self.is_direct(t, taken) and self.held[t][1] == level]
            merges = len({one for one in own if self.held[one][0] is Combine.SUM}) > 1
            if node.key in self._spread.ways or merges or not needed.isdisjoint(node.results):
                needed.update(own)
            else:
                del self.ways[node.key], self.level[node.key]
                for tensor in node.results:
                    del self.held[tensor]


class _Loops:
    """Makes the loops of a body from its levels.

    Attributes:
        providers: For each tensor that is needed whole, the node that gives it.
    """

    def __init__(self, body: Body, levels: _Levels, region: Region, least_size: int) -> None:
        self._body, self._levels, self._region, self._least_size = body, levels, region, least_size
        self._position = {node: at for at, node in enumerate(body.nodes)}
        self._made_once = self._compared_across_loops()
        self._whole = self._needed_whole()
        self.providers: dict[Tensor, Node] = {}
        # The results of each level's loops. A dict keeps their order the same in every process.
        self._stored: dict[int, dict[Tensor, None]] = defaultdict(dict)
        for tensor, (_, level) in levels.held.items():
            if tensor in self._whole and tensor not in levels.cheap:
                self._stored[level][tensor] = None
        room = MAX_GROWTH * len(body.nodes)
        for level in reversed(range(max(self._stored, default=-1) + 1)):
            for nodes, results in self._connected(level):
                loop = self._loop(level, nodes, results)
                self.providers |= {one: loop or body.makers[one] for one in results}
                if (room := room - len(nodes)) < 0:
                    self.providers.clear()
                    return

    def _compared_across_loops(self) -> set[Tensor]:
        """The tensors that are compared with copies that cannot be computed again with them."""
        held, found = self._levels.held, set()
        for originals, copies in comparisons_in(self._body):
            reached = {held[one][1] if one in held else None for one in copies}
            found |= {one for one in originals & held.keys() if reached - {held[one][1]}}
        return found

    def _is_read_back(self, level: int, tensor: Tensor) -> bool:
        """Whether a loop must read a tensor even if it computes that too, perhaps with others."""
        levels = self._levels
        return tensor in self._made_once and (
            tensor in levels.cheap or levels.held[tensor][1] != level
        )

    def _needed_whole(self) -> set[Tensor]:
        levels, whole = self._levels, {*self._body.outputs, *self._made_once}
        for node in reversed(self._body.nodes):
            way = levels.ways.get(node.key)
            if way is None or (node.results[0] in levels.cheap and whole & set(node.results)):
                whole.update(node.operands)
            else:
                pairs = zip(node.operands, way.operands, strict=True)
                whole.update(one for one, taken in pairs if not levels.is_direct(one, taken))
        return whole

    def _is_computed_in(self, level: int, tensor: Tensor, taken: Part) -> bool:
        """Whether a loop of this level computes an operand. If not, it is stored for the loop."""
        levels = self._levels
        if not levels.is_direct(tensor, taken) or self._is_read_back(level, tensor):
            return False
        part, own_level = levels.held[tensor]
        if own_level == level or tensor in levels.cheap or tensor in levels.copies:
            return True
        is_large = tensor.size >= self._least_size and not isinstance(part, Combine)
        if is_large and tensor not in self._whole:
            return True
        self._stored[own_level][tensor] = None
        return False

    def _connected(self, level: int) -> list[tuple[list[Node], list[Tensor]]]:
        """The nodes and results of each loop of a level. Results that share work share a loop."""
        makers, results = self._body.makers, list(self._stored[level])
        owner: dict[Node, int] = {}
        leader = list(range(len(results)))

        def root(index: int) -> int:
            while leader[index] != index:
                leader[index] = index = leader[leader[index]]
            return index

        for index, result in enumerate(results):
            waiting = [makers[result]]
            while waiting:
                if (node := waiting.pop()) in owner:
                    leader[root(owner[node])] = root(index)
                    continue
                owner[node] = index
                pairs = zip(node.operands, self._levels.ways[node.key].operands, strict=True)
                waiting += [makers[t] for t, part in pairs if self._is_computed_in(level, t, part)]
        loops: dict[int, tuple[list[Node], list[Tensor]]] = defaultdict(lambda: ([], []))
        for node in sorted(owner, key=self._position.__getitem__):
            loops[root(owner[node])][0].append(node)
        for index, result in enumerate(results):
            loops[root(index)][1].append(result)
        return list(loops.values())

    def _loop(self, level: int, nodes: list[Node], results: list[Tensor]) -> Node | None:
        """One loop around these nodes, unless it would free nothing."""
        made, kept = {tensor for node in nodes for tensor in node.results}, set(results)
        passing = (one for one in made - kept if type(self._levels.held[one][0]) is Cut)
        frees = any(one.size >= self._least_size for one in passing)
        if not (frees or any(node.bodies for node in nodes)):
            return None
        inputs: dict[Tensor, Tensor] = {}

        def inside(tensor: Tensor, taken: Part) -> Tensor:
            is_own = tensor in made and self._levels.is_direct(tensor, taken)
            if (is_own and not self._is_read_back(level, tensor)) or tensor.constant is not None:
                return tensor
            if tensor not in inputs:
                # The loop may make a piece of a tensor that it also reads whole.
                inputs[tensor] = dataclasses.replace(tensor) if tensor in made else tensor
            return inputs[tensor]

        for at, node in enumerate(nodes):
            own = list(map(inside, node.operands, self._levels.ways[node.key].operands))
            nodes[at] = node if own == node.operands else dataclasses.replace(node, operands=own)
        operands, body, first = list(inputs), Body(list(inputs.values()), nodes, results), nodes[0]
        # Its key is negative, so that no region has a way for it.
        loop = Node(-1, "scan", TABLE["scan"], first.equation, first.scope, operands, results)
        loop.bodies, loop.region = (body,), self._region
        return loop

    def in_order(self) -> list[Node]:
        """The body's new nodes. Each keeps its place, unless an earlier loop needs it."""
        body, ordered, done = self._body, [], set()
        fixed = [node for node in body.nodes if node.is_fixed]
        earlier = dict(zip(fixed[1:], fixed, strict=False))

        def giving(tensors: Iterable[Tensor]) -> Iterator[Node]:
            return filter(None, (self.providers.get(one, body.makers.get(one)) for one in tensors))

        def add(first: Node) -> None:
            waiting = [(first, False)]
            while waiting:
                node, is_ready = waiting.pop()
                if is_ready:
                    ordered.append(node)
                elif node not in done:
                    done.add(node)
                    needs = [*giving(node.operands), *([earlier[node]] if node in earlier else [])]
                    waiting += [(node, True), *((n, False) for n in needs[::-1] if n not in done)]

        for node in body.nodes:
            stored = giving(one for one in node.results if one in self.providers)
            for one in stored if node.key in self._levels.ways else [node]:
                add(one)
        for one in giving(body.outputs):
            add(one)
        return ordered


def seeds_of(body: Body, split: Split) -> list[Tensor]:
    """The tensors that a split names, among those that a body's own nodes make."""
    named = (node for node in body.nodes if node.name == split.operation and not node.region)
    return [one for node in named for one in node.results if one.shape == split.shape]


def spread_from(
    body: Body, seeds: Sequence[Tensor], split: Split, shards: Shards, enclosing: Sequence[Region]
) -> tuple[Spread, WayFinder]:
    """Spread a split's axis through a body. If devices share that axis, each cuts its own rows."""
    finder = WayFinder(split.pieces, shards, enclosing)
    spread = Spread(body, finder, split.least_size)
    for seed in seeds:
        count = parts(shards.of_axis(seed, split.axis))
        cut = Cut(split.axis, math.gcd(count, seed.shape[split.axis]))
        spread.add(seed, cut, is_seed=True)
    spread.run()
    return spread, finder


def with_loops(
    body: Body, split: Split, number: int, shards: Shards, enclosing: Sequence[Region] = ()
) -> Body:
    """The graph with one more split, at any depth. It is `body` itself if that makes no loop.

    Args:
        number: Of the split, among those of the plan.
    """
    nodes = list(body.nodes)
    if seeds := seeds_of(body, split):
        spread, finder = spread_from(body, seeds, split, shards, enclosing)
        if spread.ways:
            levels = _Levels(body, spread, finder, split.least_size)
            inner = {key: way for one in levels.ways.values() for key, way in one.inner.items()}
            sharded = (shards.of_axis(seeds[0], axis) for axis in range(len(split.shape)))
            data_axes = next(filter(None, sharded), NO_AXES)
            region = Region(number, levels.ways | inner, spread.units, split.pieces, data_axes)
            looped = _Loops(body, levels, region, split.least_size).in_order()
            nodes = looped if any(node.region is region for node in looped) else nodes
    for at, node in enumerate(nodes):
        if node.bodies and not (node.region and node.region.number == number):
            around = [*enclosing, node.region] if node.region else enclosing
            bodies = tuple(with_loops(one, split, number, shards, around) for one in node.bodies)
            if bodies != node.bodies:
                nodes[at] = dataclasses.replace(node, bodies=bodies, is_changed=True)
    return body if nodes == list(body.nodes) else Body(body.inputs, nodes, body.outputs)
