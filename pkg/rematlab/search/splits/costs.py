"""The memory and time of a split program, for any numbers of pieces at once.

Each byte and each second is counted under a mask, which has a bit for each split. A buffer shrinks
with the pieces of the splits in its mask, and a time grows with them.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from rematlab.analysis.estimate.fusion import SCALAR_BYTES, STORE_ABOVE
from rematlab.analysis.roofline import Rates
from rematlab.ir.axis_rules import Combine
from rematlab.ir.dimensions import parts
from rematlab.ir.flop_rules import Uncountable
from rematlab.ir.flops import equation_flops
from rematlab.ir.primitives import Kind
from rematlab.split.graph import Body, Node, Tensor
from rematlab.split.ports import ports_of
from rematlab.split.program import Program
from rematlab.split.regions import Region
from rematlab.split.ways import Cut

_VIEWS = (Kind.VIEW, Kind.IDENTITY)
_IN_PLACE = (Kind.UPDATE, Kind.SCATTER)


@dataclass(eq=False, slots=True)
class Buffer:
    """The memory of one tensor on one device, from one node of its body to another."""

    tensor: Tensor
    bytes: float
    mask: int
    first: int = 0
    last: int = 0


@dataclass(eq=False)
class Memory:
    """The temporaries of one body.

    Attributes:
        live_bytes: At each node, under each mask. A last column has what loops over pieces
            gather, of which no compiler can spare anything.
        inner: By the index of each node that has bodies, the memory of those.
    """

    body: Body
    buffers: list[Buffer]
    live_bytes: np.ndarray
    inner: dict[int, list["Memory"]] = field(default_factory=dict)

    def curves(self, shares: np.ndarray) -> np.ndarray:
        """The bytes at each node, for each column of shares. A share is of the bytes of a mask."""
        curves = self.live_bytes @ shares
        for at, inner in self.inner.items():
            curves[at] += np.max([one.curves(shares).max(0) for one in inner], 0)
        return curves

    def at_peak(self, shares: np.ndarray) -> Iterator[tuple[Body, Buffer, float]]:
        """The buffers at the peak under one column of shares, each with its body and its bytes."""
        at = int(self.curves(shares).argmax())
        for one in self.buffers:
            if one.first <= at <= one.last:
                yield self.body, one, one.bytes * shares[one.mask, 0]
        if at in self.inner:
            yield from max(self.inner[at], key=lambda x: x.curves(shares).max()).at_peak(shares)


class _Walk:
    """Goes through one body, and fuses its nodes much as a compiler does.

    Args:
        regions: Of the loops over pieces that it is in.
        times: How often it runs in one trip of each of those.
    """

    def __init__(self, costs: "Costs", body: Body, regions: Sequence[Region], times: float) -> None:
        self._costs, self._body, self._regions, self._times = costs, body, regions, times
        self._loops = sum(1 << region.number for region in regions)
        self._readers = Counter(one for node in body.nodes for one in node.operands)
        self._readers.update(body.outputs)
        # What each tensor is computed from where it is read, and which ones are in memory as such.
        self._sources: dict[Tensor, tuple[Buffer, ...]] = {}
        self._stored: dict[Tensor, Buffer] = {}
        self._masks: dict[Tensor, int] = {}
        self._buffers: list[Buffer] = []
        self._gathered: set[Buffer] = set()
        self._inner: dict[int, list[Memory]] = {}
        self._at = 0

    def memory(self, *, is_whole_step: bool = False) -> Memory:
        body = self._body
        for at, node in enumerate(body.nodes):
            self._at = at
            self._node(node)
        if is_whole_step:
            # A step's results are counted with its arguments.
            results = set(map(self._store, body.outputs))
            self._buffers = [one for one in self._buffers if one not in results]
        else:
            self._read(body.outputs)
        changes = np.zeros((len(body.nodes) + 2, len(self._costs.seconds) + 1))
        for one in self._buffers:
            column = -1 if one in self._gathered and not one.mask else one.mask
            changes[one.first, column] += one.bytes
            changes[one.last + 1, column] -= one.bytes
        return Memory(body, self._buffers, changes.cumsum(0)[:-1], self._inner)

    def _note_masks(self, node: Node) -> int:
        """Note which splits cut each of a node's tensors. Returns those that cut any."""
        masks, tensors, every = self._masks, node.tensors, 0
        for region in self._regions:
            if way := region.ways.get(node.key):
                bit = 1 << region.number
                for tensor, part in zip(tensors, way.parts, strict=True):
                    if type(part) is Cut:
                        masks[tensor], every = masks.get(tensor, 0) | bit, every | bit
        return every

    def _buffer(self, tensor: Tensor) -> Buffer:
        buffer = Buffer(
            tensor,
            self._costs.shards.bytes_of(tensor),
            self._masks.get(tensor, 0),
            self._at,
            self._at,
        )
        self._stored[tensor], self._sources[tensor] = buffer, (buffer,)
        return buffer

    def _sources_of(self, tensor: Tensor) -> tuple[Buffer, ...]:
        if tensor.bytes <= SCALAR_BYTES:
            return ()
        # What no node here has made is in a buffer of the caller's.
        return self._sources[tensor] if tensor in self._sources else (self._buffer(tensor),)

    def _move(self, buffer: Buffer, count: float = 1) -> None:
        costs = self._costs
        seconds = count * self._times * buffer.bytes / costs.rates.memory_bandwidth
        costs.seconds[self._loops & ~buffer.mask] += seconds

    def _read(self, tensors: Sequence[Tensor]) -> None:
        """One kernel reads these tensors."""
        self._costs.seconds[self._loops] += self._times * self._costs.rates.launch_s
        for buffer in {buffer: None for one in tensors for buffer in self._sources_of(one)}:
            buffer.last = self._at
            self._move(buffer)

    def _write(self, tensor: Tensor) -> Buffer:
        buffer = self._buffer(tensor)
        self._buffers.append(buffer)
        self._move(buffer)
        return buffer

    def _store(self, tensor: Tensor) -> Buffer | None:
        """Put a tensor into memory, if it is not there yet."""
        if tensor.bytes <= SCALAR_BYTES:
            return None
        self._sources_of(tensor)
        if tensor not in self._stored:
            self._read([tensor])
            self._write(tensor)
        self._stored[tensor].last = self._at
        return self._stored[tensor]

    def _alias(self, result: Tensor, buffer: Buffer) -> None:
        self._stored[result], self._sources[result] = buffer, (buffer,)

    def _node(self, node: Node) -> None:
        kind, cut = node.traits.kind, self._note_masks(node) if self._regions else 0
        if node.bodies:
            self._control_flow(node)
        elif node.tied or kind in _IN_PLACE or kind is Kind.ALL_REDUCE:
            self._in_place(node)
        elif node.is_cheap:
            self._fuse(node, is_view=kind in _VIEWS)
        elif any(one.bytes > SCALAR_BYTES for one in node.tensors):
            if kind not in (Kind.REDUCTION, Kind.GATHER, Kind.JOIN):
                for one in node.operands:
                    self._store(one)
                seconds = self._times * self._costs.flops_s(node)
                self._costs.seconds[self._loops & ~cut] += seconds
                self._costs.arithmetic_s += seconds
            # A gather reads only the rows that it gives.
            self._read(node.operands[kind is Kind.GATHER :])
            for source in self._sources_of(node.operands[0]) if kind is Kind.GATHER else ():
                source.last = self._at
            for one in node.results:
                self._write(one)

    def _fuse(self, node: Node, *, is_view: bool) -> None:
        sources = tuple({buffer: None for one in node.operands for buffer in self._sources_of(one)})
        for tensor in node.results:
            self._sources[tensor] = sources
            stored = self._stored.get(node.operands[0]) if is_view else None
            if stored and tensor.size == node.operands[0].size:
                self._stored[tensor] = stored
            elif self._readers[tensor] > 1 and not is_view:
                own = self._costs.shards.bytes_of(tensor)
                if sum(one.bytes for one in sources) > STORE_ABOVE * own:
                    self._store(tensor)

    def _in_place(self, node: Node) -> None:
        """A barrier, an update or an all-reduce works in its operand's buffer."""
        if not node.tied:
            self._read(node.operands[1:])
        for before, after in zip(node.operands, node.results, strict=False):
            buffer = self._store(before)
            if buffer and (node.tied or self._readers[before] == 1):
                self._alias(after, buffer)
            else:
                self._write(after)

    def _control_flow(self, node: Node) -> None:
        given = list(map(self._store, node.operands))
        regions = [*self._regions, node.region] if node.region else self._regions
        times = self._times * (1 if node.region else node.equation.params.get("length", 1))
        times /= len(node.bodies) if node.name == "cond" else 1
        walks = [_Walk(self._costs, body, regions, times) for body in node.bodies]
        self._inner[self._at] = [walk.memory() for walk in walks]
        if node.region:
            self._gather(node, walks[0])
            return
        count = len(node.operands)
        carried = {p.places[1] - count: p.places[0] for p in ports_of(node) if len(p.places) > 1}
        for place, tensor in enumerate(node.results):
            first = given[carried[place]] if place in carried else None
            if first and self._readers[first.tensor] == 1 and first.first == self._at:
                self._alias(tensor, first)
            elif self._readers[tensor]:
                self._write(tensor)

    def _gather(self, loop: Node, walk: "_Walk") -> None:
        """The results of a loop over pieces. It reads and writes a sum in every trip."""
        assert loop.region
        bit = 1 << loop.region.number
        for tensor in loop.results:
            self._masks[tensor] = walk._masks.get(tensor, 0) & ~bit
            self._gathered.add(buffer := self._write(tensor))
            maker = loop.bodies[0].origin(tensor)
            if loop.region.ways[maker.key].results[maker.results.index(tensor)] is Combine.SUM:
                buffer.bytes *= max(4 / tensor.aval.dtype.itemsize, 1)
                walk._move(buffer, 2)


def _flops(node: Node) -> float:
    if node.flops is None:
        node.flops = 0
        with contextlib.suppress(Uncountable):
            node.flops = equation_flops(node.equation)
    return node.flops


class Costs:
    """The counted temporaries and time of a program on one device.

    Attributes:
        seconds: Under each mask, for one piece of each split in that.
        arithmetic_s: The part of all those that goes to FLOPs.
    """

    def __init__(self, program: Program, rates: Rates) -> None:
        self.shards, self.rates, self._splits = program.shards, rates, len(program.splits)
        self.seconds, self.arithmetic_s = [0.0] * 2**self._splits, 0.0
        self.memory = _Walk(self, program.graph, (), 1).memory(is_whole_step=True)

    def flops_s(self, node: Node) -> float:
        """The time of a node's arithmetic."""
        if not (flops := _flops(node)):
            return 0
        devices = max(parts(self.shards.of(one)) for one in node.tensors)
        width = node.operands[0].aval.dtype.itemsize
        return flops / devices / self.rates.flops[2 if width <= 2 else 4]

    def _products(self, pieces: np.ndarray) -> np.ndarray:
        """For each mask and each row of `pieces`, the product of its splits' numbers of pieces."""
        bits = np.arange(len(self.seconds))[:, None] >> np.arange(self._splits) & 1
        return np.prod(pieces[None].astype(float) ** bits[:, None], -1)

    def shares(self, pieces: np.ndarray, guessed: float = 1, gathered: float = 1) -> np.ndarray:
        """The shares for `Memory`, with a factor on what is gathered and one on all the rest."""
        return np.vstack([guessed / self._products(pieces), np.full(len(pieces), gathered)])

    def peak_bytes(self, pieces: np.ndarray, guessed: float = 1) -> np.ndarray:
        """The temporaries, for each row of numbers of pieces."""
        return self.memory.curves(self.shares(pieces, guessed)).max(0)

    def step_s(self, pieces: np.ndarray) -> np.ndarray:
        """The time, for each row of numbers of pieces."""
        return np.array(self.seconds) @ self._products(pieces)
