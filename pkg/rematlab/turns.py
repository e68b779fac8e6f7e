"""Times functions in turns, so that the machine's drift falls on all alike."""

import contextlib
import functools
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rematlab import ranks
from rematlab.remat.cut.objects import NnxObjects
from rematlab.workload import Tree

Run = Callable[[], object]
"""Does some work once, and gives what must be waited for."""
Prepare = Callable[[int], object]
"""Is called, untimed, with the index of the run that comes next."""


class Runnable(NamedTuple):
    """A step, and a function that makes new arguments for it.

    A Workload's step is compiled, and takes a state and a batch. A user's own is only jitted.
    """

    step: Callable[..., Tree]
    inputs: Callable[[], tuple[Tree, ...]]


def turns(
    runs: Sequence[Run], before_each: Prepare | None = None, seed: int | str = 0
) -> Iterator[list[float]]:
    """Each run's seconds, turn after turn. In a turn each runs once, in a random order.

    Every rank calls this with the same seed, and gets the same order and the same seconds.
    """
    order = random.Random(seed)
    while True:
        seconds = [0.0] * len(runs)
        for index in order.sample(range(len(runs)), len(runs)):
            if before_each:
                before_each(index)
            start = time.perf_counter()
            jax.block_until_ready(runs[index]())
            # Agreeing on the slowest rank's time also lines the ranks up for the next run.
            seconds[index] = ranks.largest(time.perf_counter() - start)
        yield seconds


def in_turns(
    runs: Sequence[Run],
    least_turns: int,
    least_s: float = 0,
    most_turns: int = 200,
    *,
    before_each: Prepare | None = None,
) -> np.ndarray:
    """Seconds as `[turn, run]`.

    Args:
        least_turns: It takes so many turns in any case.
        least_s: It takes more, up to `most_turns`, until they add up to so many seconds.
    """
    taken: list[list[float]] = []
    source, total_s = turns(runs, before_each), 0.0
    while len(taken) < least_turns or (total_s < least_s and len(taken) < most_turns):
        taken.append(next(source))
        total_s += sum(taken[-1])
    return np.array(taken)


def _moved(leaf: jax.Array, to: jax.sharding.Sharding) -> jax.Array:
    """An array in the kind of memory that a sharding names."""
    if leaf.sharding.memory_kind == to.memory_kind:
        return leaf
    # JAX 0.12's CPU backend cannot copy what a step left in pinned memory, but NumPy can read it.
    through_numpy = jax.default_backend() == "cpu" and leaf.is_fully_addressable
    return jax.device_put(np.array(leaf) if through_numpy else leaf, to)


class SharedState:
    """One state and batch for the compiled steps of several plans, so that all fit the device.

    Attributes:
        runs: For each step, a function that takes it once. Call `prepare` before it.
        losses: The latest loss of each step.
    """

    def __init__(self, steps: Sequence[jax.stages.Compiled], state: Tree, batch: Tree) -> None:
        self._steps, self._state, self._batch = steps, state, batch
        self._placements = [jax.tree.leaves(step.output_shardings[0]) for step in steps]
        self.runs = [functools.partial(self._run, index) for index in range(len(steps))]
        self.losses: dict[int, jax.Array] = {}

    def prepare(self, index: int) -> None:
        """Move the state to where this step keeps it, which is the host for a streamed plan."""
        leaves = jax.tree.leaves(self._state)
        moved = [_moved(leaf, to) for leaf, to in zip(leaves, self._placements[index], strict=True)]
        # A prebuilt step takes flat lists, and a traced one the state's own tree.
        inputs = jax.block_until_ready([*moved, *jax.tree.leaves(self._batch)])
        (self._state, self._batch), _ = jax.tree.unflatten(self._steps[index].in_tree, inputs)

    def _run(self, index: int) -> Tree:
        self._state, metrics = self._steps[index](self._state, self._batch)
        self.losses[index] = metrics["loss"]
        return self._state, metrics


def _is_used_up(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and leaf.is_deleted()


class SharedArguments:
    """What `SharedState` is for steps of the user's own, which may take and return anything.

    Each donated array is replaced by the next result of its shape and dtype, as JAX pairs them.
    """

    def __init__(self, steps: Sequence[Callable[..., Tree]], args: Tree, kwargs: Tree) -> None:
        self._steps, self._arguments, self._results = steps, (args, kwargs), None
        self._objects = NnxObjects(self._arguments).objects
        self.runs = [functools.partial(self._run, index) for index in range(len(steps))]
        self.losses: dict[int, jax.Array] = {}

    def prepare(self, index: int) -> None:
        """Replace what the last step used up, and drop the rest of its results."""
        spare = defaultdict(list)
        for result in reversed(jax.tree.leaves(self._results)):
            spare[result.shape, result.dtype].append(result)
        self._results = None

        def renewed(leaf: Tree) -> Tree:
            if not _is_used_up(leaf):
                return leaf
            alike = spare[leaf.shape, leaf.dtype]
            new = alike.pop() if alike else jnp.zeros(leaf.shape, leaf.dtype)
            is_in_place = new.sharding.is_equivalent_to(leaf.sharding, leaf.ndim)
            return new if is_in_place else jax.device_put(new, leaf.sharding)

        if any(map(_is_used_up, jax.tree.leaves(self._arguments))):
            self._arguments = jax.block_until_ready(jax.tree.map(renewed, self._arguments))
            self._objects = NnxObjects(self._arguments).objects

    def _run(self, index: int) -> Tree:
        args, kwargs = self._arguments
        self._results = self._steps[index](*args, **kwargs)
        # A step that only updates NNX objects returns nothing to wait for.
        return jax.tree.leaves(self._results) or self._objects


def sharing_inputs(ready: Sequence[Runnable]) -> SharedState | SharedArguments:
    """The steps of one scenario, on the inputs of the first."""
    steps = [one.step for one in ready]
    compiled = [step for step in steps if isinstance(step, jax.stages.Compiled)]
    if compiled:
        return SharedState(compiled, *ready[0].inputs())
    return SharedArguments(steps, ready[0].inputs(), {})


MIN_TURNS = 5


@contextlib.contextmanager
def own_work() -> Iterator[None]:
    """Our own copies and made-up values are not what the user's guards are there to catch."""
    with jax.transfer_guard("allow"), jax.debug_nans(False), jax.debug_infs(False):
        yield


@own_work()
def typical_seconds(
    runs: Sequence[Run], seconds: float, before_each: Prepare | None = None
) -> list[float]:
    """Each function's time, from about so many seconds of turns. Shares of a turn cancel drift."""
    in_turns(runs, 1, before_each=before_each)
    times = in_turns(runs, MIN_TURNS, seconds, before_each=before_each)
    shares = np.median(times / times.sum(1, keepdims=True), 0)
    return (shares * np.median(times.sum(1))).tolist()
