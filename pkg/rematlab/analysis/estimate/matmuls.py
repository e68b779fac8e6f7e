"""The shape of a matmul, a convolution or an attention kernel on one device."""

import math
from collections.abc import Iterable

from rematlab.analysis.estimate.dimensions import Dimension, Split, parts
from rematlab.analysis.estimate.graph import Operation
from rematlab.analysis.estimate.kernels import Matmul
from rematlab.kernels.attention import SPLASH_SCOPE


def _local_size(dimensions: Iterable[Dimension]) -> int:
    return math.prod(one.size // parts(one.split) for one in dimensions)


def matmul_of(operation: Operation) -> tuple[Matmul, Split]:
    """One device's part, and the axes over which its results have to be summed."""
    # A kernel may have no operands, or write all its results into them.
    tensors = [*operation.inputs, *operation.outputs]
    lhs, out = tensors[0], (operation.outputs or tensors)[0]
    if SPLASH_SCOPE in operation.scope and operation.name == "pallas_call":
        # Each of its matmuls has a head's width as its depth or as its columns.
        q = max(operation.inputs, key=lambda one: (one.element_bytes == 2, one.bytes))
        width = q.shape[-1].size
        return Matmul(operation.flops, 2, depth=width), frozenset()
    if operation.name != "dot_general":
        summed, is_cudnn = lhs.split - out.split, operation.name.startswith("dot_product_attention")
        flops = operation.flops / parts(out.split | summed)
        return Matmul(flops, lhs.element_bytes, is_cudnn=is_cudnn), summed
    (summed_axes, _), (batch_axes, _) = operation.params["dimension_numbers"]
    depth = [lhs.shape[axis] for axis in summed_axes]
    summed = frozenset().union(*(one.split for one in depth)) - out.split
    first_column = len(lhs.shape) - len(summed_axes)
    sides = out.shape[len(batch_axes) : first_column], depth, out.shape[first_column:]
    flops = operation.flops / parts(out.split | summed)
    rows, length, columns = map(_local_size, sides)
    return Matmul(flops, lhs.element_bytes, rows, length, columns), summed
