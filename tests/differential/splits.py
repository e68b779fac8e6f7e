"""Draws splits for any step: any tensor, any axis, and counts of pieces that seldom divide it."""

from rematlab.spec.plan import Split


def _axes(program):
    """Each axis that has at least two rows, with its tensor and the node that makes that."""
    nodes = (node for node in program.graph.every_node() if not node.region)
    made = ((node, one) for node in nodes for one in node.results if one.size)
    return [(*pair, axis) for pair in made for axis, n in enumerate(pair[1].shape) if n > 1]


def drawn_splits(program, draw):
    """Up to three splits, each of which adds a loop to those before it."""
    wanted = draw.randint(1, 3)
    for _ in range(30):
        if len(program.splits) == wanted or not (axes := _axes(program)):
            break
        weights = [tensor.size for _, tensor, _ in axes] if draw.random() < 0.5 else None
        ((node, tensor, axis),) = draw.choices(axes, weights)
        split = Split(
            operation=node.name,
            shape=tensor.shape,
            axis=axis,
            pieces=min(draw.choice([2, 3, 3, 5, 6, 7]), tensor.shape[axis]),
            least_size=draw.choice([1, tensor.size, draw.randint(1, tensor.size)]),
        )
        program = program.with_split(split) or program
    return program.splits
