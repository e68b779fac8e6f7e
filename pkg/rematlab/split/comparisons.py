"""Finds comparisons that hold only if both sides come from one and the same computation.

The derivative of a maximum asks where `x == max(x)`. A compiler may round `x` differently in each
loop that computes it. So a stored maximum could equal no element of a recomputed `x`, and its
gradient would be lost.
"""

import functools
import weakref
from typing import NamedTuple

import jax.numpy as jnp

from rematlab.split.graph import Body, Node, Tensor

_COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})


class Comparison(NamedTuple):
    """A comparison whose two sides both hold elements of the same tensors.

    Attributes:
        originals: Those tensors.
        copies: The tensors on the way from them to the comparison, such as a maximum.
    """

    originals: frozenset[Tensor]
    copies: frozenset[Tensor]


def _sources(body: Body, tensor: Tensor) -> set[Tensor]:
    """A tensor, and those of which it holds some elements without any rounding."""
    found, waiting = {tensor}, [tensor]
    while waiting:
        maker = body.makers.get(waiting.pop())
        if maker and not maker.bodies and (maker.traits.only_moves or maker.traits.is_exact):
            new = {one for one in maker.operands if _is_float(one)} - found
            found |= new
            waiting += new
    return found


def _is_float(tensor: Tensor) -> bool:
    is_computed = tensor.can_be_cut and tensor.constant is None and bool(tensor.size)
    return is_computed and jnp.issubdtype(tensor.aval.dtype, jnp.inexact)


def _of_node(body: Body, node: Node) -> Comparison | None:
    first, second = (_sources(body, one) for one in node.operands)
    if not (shared := first & second):
        return None

    @functools.cache
    def is_copy(tensor: Tensor) -> bool:
        read = body.makers[tensor].operands if tensor in body.makers else ()
        return any(one in shared or (one in first ^ second and is_copy(one)) for one in read)

    copies = frozenset(filter(is_copy, first ^ second))
    read = (one for copy in copies for one in body.makers[copy].operands)
    return Comparison(frozenset(shared.intersection([*read, *node.operands])), copies)


_KNOWN: weakref.WeakKeyDictionary[Body, list[Comparison]] = weakref.WeakKeyDictionary()


def comparisons_in(body: Body) -> list[Comparison]:
    """Those among a body's own nodes."""
    if body not in _KNOWN:
        named = [node for node in body.nodes if node.name in _COMPARISONS]
        # `x - max(x) == 0` asks the same.
        makers = (body.makers.get(one) for node in named for one in node.operands)
        named += [node for node in makers if node and node.name == "sub"]
        of_floats = (node for node in named if all(map(_is_float, node.operands)))
        _KNOWN[body] = list(filter(None, (_of_node(body, node) for node in of_floats)))
    return _KNOWN[body]
