"""Compares two gradients leaf by leaf, since one norm over all of them would hide a small leaf."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from rematlab.remat.trees import as_double
from rematlab.workload import Tree


class Difference(NamedTuple):
    """Of one leaf: the root mean squares of its error, and of what was expected."""

    name: str
    error_rms: float
    expected_rms: float


ByLeaf = list[tuple[str, list[Difference]]]
"""For each comparison: what was compared, such as "gradient", and the differences of its leaves."""


def _rms(array: np.ndarray) -> float:
    return math.sqrt(np.square(np.abs(array)).sum() / max(array.size, 1))


def differences(actual: Tree, expected: Tree) -> list[Difference]:
    """One for each leaf of two trees of the same structure."""
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves_with_path(expected), strict=True)
    return [
        Difference(
            jax.tree_util.keystr(path, simple=True, separator="/"),
            _rms(as_double(ours) - as_double(plain)),
            _rms(as_double(plain)),
        )
        for ours, (path, plain) in pairs
    ]


def same_oddity(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Where both arrays are NaN, or the same infinity."""
    return (np.isnan(a) & np.isnan(b)) | (np.isinf(a) & (a == b))


def by_layer(params: Tree) -> Tree:
    """A workload's tree on the host, with a list of layers in place of each stacked array."""
    return params | {"stacks": jax.tree.map(lambda x: list(np.asarray(x)), params["stacks"])}


def worst_leaf(leaves: Sequence[Difference], noise: float) -> tuple[str, float]:
    """The name and the relative error of the leaf that is furthest off.

    A gradient that is really zero, such as that of a key's bias, comes out as what rounding leaves
    of terms that cancel. Those are as large as the other leaves' terms.

    Args:
        noise: An error of up to this share of a typical leaf is such rounding, and does not count.
    """
    floor = noise * _rms(np.array([leaf.expected_rms for leaf in leaves]))

    def error(leaf: Difference) -> float:
        if leaf.error_rms <= floor:
            return 0
        return leaf.error_rms / leaf.expected_rms if leaf.expected_rms else math.inf

    worst = max(leaves, key=error)
    return worst.name, error(worst)
