"""How the operands and results of a loop, a branch or a call meet the tensors of its bodies."""

from typing import NamedTuple

from rematlab.split.graph import Node
from rematlab.split.ways import Cut, Part


class Port(NamedTuple):
    """Tensors inside and outside a node that must be cut alike.

    Attributes:
        places: Of the node. What a loop carries is both an operand and a result.
        inputs: Each as the number of a body, and the number of an input of that.
        outputs: Likewise.
        stacked: 1 if the outer tensor has a scan's steps as one more axis, and otherwise 0.
    """

    places: tuple[int, ...]
    inputs: tuple[tuple[int, int], ...] = ()
    outputs: tuple[tuple[int, int], ...] = ()
    stacked: int = 0

    def inside(self, part: Part) -> Part:
        """What the body holds, given what is held outside."""
        return part._replace(axis=part.axis - self.stacked) if isinstance(part, Cut) else part

    def outside(self, part: Part) -> Part:
        """The inverse of `inside`."""
        return part._replace(axis=part.axis + self.stacked) if isinstance(part, Cut) else part


def _of_scan(node: Node) -> list[Port]:
    (shared, carried), count = node.counts, len(node.operands)
    return [
        *(Port((i,), ((0, i),)) for i in range(shared)),
        *(Port((shared + i, count + i), ((0, shared + i),), ((0, i),)) for i in range(carried)),
        *(Port((i,), ((0, i),), stacked=1) for i in range(shared + carried, count)),
        *(Port((count + i,), (), ((0, i),), 1) for i in range(carried, len(node.results))),
    ]


def _of_while(node: Node) -> list[Port]:
    """The first body is the condition, whose result has no port."""
    params, count = node.equation.params, len(node.operands)
    tested, shared = params["cond_nconsts"], params["body_nconsts"]
    return [
        *(Port((i,), ((0, i),)) for i in range(tested)),
        *(Port((tested + i,), ((1, i),)) for i in range(shared)),
        *(
            Port((tested + shared + i, count + i), ((0, tested + i), (1, shared + i)), ((1, i),))
            for i in range(len(node.results))
        ),
    ]


def ports_of(node: Node) -> list[Port]:
    """The ports of a node that has bodies. The index that chooses a branch has none."""
    if node.name in ("scan", "while"):
        return _of_scan(node) if node.name == "scan" else _of_while(node)
    first, count, each = int(node.name == "cond"), len(node.operands), range(len(node.bodies))
    return [
        *(Port((i,), tuple((b, i - first) for b in each)) for i in range(first, count)),
        *(Port((count + i,), (), tuple((b, i) for b in each)) for i in range(len(node.results))),
    ]
