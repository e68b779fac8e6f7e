"""Checks a user's own step under splits or microbatches against all that the unchanged step gives.

A split may reach any part of a step, so the results themselves are compared, with two precautions:

- A small learning rate would hide a wrong gradient in the new weights. So a result that updates an
  argument is judged by how much it changed.
- Adam turns the rounding in a gradient that is really zero into a whole step. So the unchanged
  step also runs on arguments whose last bits differ, which shows what rounding does to each result.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rematlab import ranks
from rematlab.analysis.compiler import Compiled, compile_traced
from rematlab.analysis.function_step import Call, FunctionStep
from rematlab.cells.user_step import UserStep
from rematlab.ir.jaxprs import dtypes_in
from rematlab.measure.references.check import Check, Errors, Unchecked
from rematlab.measure.references.leaves import Difference, same_oddity
from rematlab.remat.cut.objects import NnxObjects
from rematlab.remat.trees import as_double
from rematlab.spec.cell import Cell
from rematlab.workload import Tree

# An error counts as rounding up to so many times the largest that so many nudged runs show. For a
# result that is one number of pure noise, that fails once in a thousand checks.
NUDGED_RUNS = 3
ROUNDING_FACTOR = 10
# So many elements of a result tell which argument it updates.
SAMPLED = 256


class _Run(NamedTuple):
    """One step's arrays on the host. `results` has the NNX objects that it changed, too."""

    arguments: list[np.ndarray]
    results: dict[str, np.ndarray]


def _is_float(array: jax.Array | np.ndarray) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)


def _on_host(tree: Tree) -> dict[str, np.ndarray]:
    """The arrays of a tree, by their paths."""
    found = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        if isinstance(leaf, jax.Array):
            is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
            name = jax.tree_util.keystr(path, simple=True, separator="/")
            found[name] = ranks.whole(jax.random.key_data(leaf) if is_key else leaf)
    return found


def _nudged(leaf: Tree, share: float, random: np.random.Generator) -> Tree:
    """Each element off by up to this share. Whole numbers stay, since they may be labels."""
    if not (isinstance(leaf, jax.Array) and leaf.ndim and _is_float(leaf)):
        return leaf
    x = as_double(ranks.whole(leaf))
    factors = np.where(x == np.round(x), 1, 1 + random.uniform(-share, share, x.shape))
    x = (x * factors).astype(leaf.dtype)
    if not leaf.committed:
        return jnp.asarray(x)
    return jax.make_array_from_callback(x.shape, leaf.sharding, x.__getitem__)


def _run(step: FunctionStep, nudge: float = 0, seed: int = 0) -> _Run:
    """Take one step on new arguments."""
    given = NnxObjects(step.call.inputs())
    if nudge:
        change = functools.partial(_nudged, share=nudge, random=np.random.default_rng(seed))
        given = given.mapped(functools.partial(jax.tree.map, change))
    arguments = list(_on_host(given.split()[0]).values())
    args, kwargs = given.tree
    result = step.jitted(*args, **kwargs)
    return _Run(arguments, _on_host({"result": result, "argument": given.objects}))


def _updated_arguments(run: _Run) -> dict[str, int]:
    """For each result, the index of the nearest argument of its type, if that is nearer than 0."""

    def sample(array: np.ndarray) -> np.ndarray:
        return np.nan_to_num(
            as_double(array.ravel()[:: array.size // SAMPLED + 1]), posinf=0, neginf=0
        )

    by_type, found = defaultdict(list), {}
    for index, array in enumerate(run.arguments):
        by_type[array.shape, array.dtype].append(index)
    samples = {key: [sample(run.arguments[n]) for n in own] for key, own in by_type.items()}
    for name, array in run.results.items():
        if _is_float(array) and (key := (array.shape, array.dtype)) in samples:
            own = sample(array)
            distances = np.linalg.norm(own - np.stack(samples[key]), axis=1)
            if distances.min() < np.linalg.norm(own):
                found[name] = by_type[key][distances.argmin()]
    return found


def _norm(array: np.ndarray) -> float:
    """Of the finite elements."""
    return float(np.linalg.norm(array[np.isfinite(array)]))


class _Unchanged:
    """The step as it is without rematlab. It runs for all plans of a scenario together."""

    def __init__(self, call: Call) -> None:
        self._step = call.under(None)
        self.compiled = compile_traced(self._step.traced)

    @functools.cached_property
    def run(self) -> _Run:
        """What one step gave."""
        return _run(self._step)

    @functools.cached_property
    def _updated(self) -> dict[str, int]:
        return _updated_arguments(self.run)

    def change(self, run: _Run, name: str) -> np.ndarray:
        """A result, less the argument that it updates if there is one."""
        value = as_double(run.results[name])
        if name not in self._updated:
            return value
        before = as_double(run.arguments[self._updated[name]])
        return value - np.where(np.isfinite(before), before, 0)

    def distance(self, run: _Run, name: str) -> float:
        """How far a result of another run is off. NaN and infinity must be in the same places."""
        actual, expected = self.change(run, name), self.change(self.run, name)
        counts = ~same_oddity(actual, expected)
        difference = actual[counts] - expected[counts]
        return _norm(difference) if np.isfinite(difference).all() else math.inf

    @functools.cached_property
    def rounding(self) -> dict[str, float]:
        """For each result, the distance that rounding explains."""
        dtypes = dtypes_in(self._step.jaxpr) & {"float16", "bfloat16"} | {"float32"}
        nudge = max(float(jnp.finfo(dtype).eps) for dtype in dtypes)
        seen = dict.fromkeys(self.run.results, 0.0)
        for seed in range(NUDGED_RUNS):
            run = _run(self._step, nudge, seed)
            for name in seen:
                if math.isfinite(distance := self.distance(run, name)):
                    seen[name] = max(seen[name], distance)

        def last_bits(array: np.ndarray) -> float:
            return float(jnp.finfo(array.dtype).eps) * _norm(as_double(array))

        return {
            name: ROUNDING_FACTOR * seen[name] + (last_bits(array) if _is_float(array) else 0)
            for name, array in self.run.results.items()
        }


_unchanged = functools.cache(_Unchanged)


def _share(parts: Sequence[float], wholes: Sequence[float]) -> float:
    """One norm over another, each given by the norms of its leaves."""
    part, whole = math.hypot(*parts), math.hypot(*wholes)
    return part / whole if whole else math.inf if part else 0


class WholeResultsCheck(Check):
    """Both sides take one step with the same keys, so the model's randomness stays on."""

    step: UserStep

    def __init__(self, cell: Cell, call: Call) -> None:
        self._plain, self.step = _unchanged(call), UserStep.checked(cell, call)
        self.reference = self._plain.compiled

    def compile(self) -> Compiled:
        # It runs through its `jit`, which finds only an executable with the usual options.
        return self.step.compiled

    def errors(self, compiled: Compiled) -> Errors:
        plain, actual = self._plain, _run(self.step)
        sizes = {name: _norm(plain.change(plain.run, name)) for name in plain.run.results}
        if not any(sizes.values()):
            raise Unchecked("the step gives no result that is finite and not zero")
        distances = {name: plain.distance(actual, name) for name in sizes}
        # Results have unlike units, so each is put on its own scale.
        leaves = [
            Difference(name, _share([off], [sizes[name]]) if off > plain.rounding[name] else 0, 1)
            for name, off in distances.items()
        ]
        self.by_leaf = [("value", leaves)]
        floats = [name for name, array in plain.run.results.items() if _is_float(array)]
        error, self.rounding_error = (
            _share([norms[name] for name in floats], [sizes[name] for name in floats])
            for norms in (distances, plain.rounding)
        )
        return Errors(error, None)

    def caveat(self) -> str:
        return "; by the whole step's results"
