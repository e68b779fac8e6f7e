"""Checks a user's own step under a plan against the same step with `checkpoint` doing nothing.

The new state would hide a wrong gradient behind a small learning rate, or blow its rounding up
through Adam. So both sides report what the checkpointed function gives, and the gradients of its
arguments, wherever in the step that is called.
"""

import functools
import threading
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from rematlab import ranks
from rematlab.analysis.compiler import Compiled, compile_traced
from rematlab.analysis.function_step import Call, FunctionStep
from rematlab.cells.user_step import UserStep
from rematlab.measure.references.check import Check, Errors, Unchecked
from rematlab.measure.references.leaves import differences, same_oddity
from rematlab.remat.cut.arguments import trace_arguments
from rematlab.remat.trees import as_double, relative_error
from rematlab.spec.cell import Cell
from rematlab.workload import Tree

Sums = dict[str, np.ndarray]
"""By a leaf's path and shape, its sum over all calls, loop trips and shards."""


def _is_float(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.inexact)


class _Watcher:
    """A `Watch` that brings gradients and results to the host."""

    def __init__(self) -> None:
        self.gradients: Sums = {}
        self.results: Sums = {}
        self._lock = threading.Lock()

    def _report(self, sums: Sums, path: jax.tree_util.KeyPath, value: jax.Array) -> None:
        key = f"{jax.tree_util.keystr(path)} {value.shape}"

        def add(array: np.ndarray) -> None:
            with self._lock:
                sums[key] = sums.get(key, 0) + as_double(array)

        jax.debug.callback(add, value)

    def _tapped(self, path: jax.tree_util.KeyPath, leaf: Tree) -> Tree:
        def backward(_: None, gradient: jax.Array) -> tuple[jax.Array]:
            self._report(self.gradients, path, gradient)
            return (gradient,)

        same = jax.custom_vjp(lambda x: x)
        same.defvjp(lambda x: (x, None), backward)
        return same(leaf) if _is_float(leaf) else leaf

    def __call__(self, call: Callable[..., Tree], arguments: Tree) -> Tree:
        with trace_arguments(arguments) as wrapped:
            args, kwargs = wrapped.copies(functools.partial(jax.tree.map_with_path, self._tapped))
            result = call(*args, **kwargs)
            changes = wrapped.changes()
            wrapped.write_back(changes)
        for path, leaf in jax.tree.leaves_with_path((result, changes)):
            if _is_float(leaf):
                self._report(self.results, path, jax.lax.stop_gradient(leaf))
        return result

    def run(self, step: FunctionStep) -> None:
        """Take one step on new arguments."""
        args, kwargs = step.call.inputs()
        jax.block_until_ready(step.jitted(*args, **kwargs))
        jax.effects_barrier()


class _Unchanged:
    """The step as it is without rematlab. It runs once, for all plans of a scenario."""

    def __init__(self, call: Call) -> None:
        self._watcher = _Watcher()
        self._step = call.under(None, self._watcher)
        self.compiled = compile_traced(self._step.traced)

    @functools.cached_property
    def seen(self) -> _Watcher:
        """What one step gave."""
        self._watcher.run(self._step)
        return self._watcher


_unchanged = functools.cache(_Unchanged)


def _comparable(actual: Sums, expected: Sums) -> tuple[Sums, Sums]:
    """Missing values count as zero. Auxiliary results may hold NaN or infinity by design."""
    ours, plain = {}, {}
    for key in {*actual, *expected}:
        a, b = np.broadcast_arrays(actual.get(key, 0.0), expected.get(key, 0.0))
        counts = ~same_oddity(a, b)
        ours[key], plain[key] = a[counts], b[counts]
    return ours, plain


def _error(actual: Sums, expected: Sums) -> float:
    """Of the first rank, which alone is sent what a step reports."""
    is_equal = all(np.array_equal(actual[key], expected[key]) for key in expected)
    error = 0.0 if is_equal else relative_error(actual, expected)
    return float(ranks.text_of_first(repr(float(error))))


class UnchangedStepCheck(Check):
    """Both sides take one step with the same keys, so the model's randomness stays on."""

    step: UserStep

    def __init__(self, cell: Cell, call: Call) -> None:
        self._plain, self._watcher = _unchanged(call), _Watcher()
        self.step = UserStep.checked(cell, call, self._watcher)
        self.reference = self._plain.compiled

    def compile(self) -> Compiled:
        # It runs through its `jit`, which finds only an executable with the usual options.
        return self.step.compiled

    def errors(self, compiled: Compiled) -> Errors:
        expected, actual = self._plain.seen, self._watcher
        actual.run(self.step)
        has_gradient = any(np.any(np.nan_to_num(one)) for one in expected.gradients.values())
        if not ranks.largest(has_gradient):
            raise Unchecked(
                "no argument of a function under rematlab.checkpoint has a gradient that is "
                "finite and not zero"
            )
        gradients = _comparable(actual.gradients, expected.gradients)
        results = _comparable(actual.results, expected.results)
        self.by_leaf = [("gradient", differences(*gradients))]
        return Errors(_error(*gradients), _error(*results))
