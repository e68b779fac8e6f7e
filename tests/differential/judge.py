"""Holds `rematlab.jit` to `jax.jit` on a drawn program: the same results, within the budget."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np

import rematlab
from rematlab.analysis.function_step import Call
from rematlab.split.program import Program
from tests.differential.programs import program
from tests.differential.splits import drawn_splits
from tests.helpers import peak_of

TOLERANCE = 2e-4
AS_IT_IS, RECOMPUTED, SPLIT = "as it is", "recomputed", "split"
NOTHING_FITS, REFUSED = "nothing fits", "refused"


def assert_same_leaves(actual, expected):
    """Each leaf is judged by its own size, so that a large one hides no small one."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    pairs = zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True)
    for (path, ours), theirs in pairs:
        name = jax.tree_util.keystr(path)
        assert jax.typeof(ours) == jax.typeof(theirs), name
        is_rounded = jnp.issubdtype(theirs.dtype, jnp.inexact)
        allowed = TOLERANCE * np.linalg.norm(theirs) if is_rounded else 0
        assert np.linalg.norm(np.subtract(ours, theirs)) <= allowed, name


def _arguments(params, batch, call):
    """New ones, since a step may use up the parameters and change the mutable array."""
    own = jax.tree.map(jnp.copy, params)
    return own, batch, jax.random.key(call), jax.new_ref(jnp.float32(0)), 0.01


class Judge:
    """A seed's first draw that `jax.jit` can run. Its methods assert that ours agrees."""

    def __init__(self, seed):
        self._seed, self._notes = seed, []
        for attempt in range(20):
            self._drawn = drawn = program(f"{seed} {attempt}")
            self._options = {"donate_argnums": 0} if drawn.donates else {}
            self._plain = jax.jit(self._step(), **self._options)
            try:
                self._compiled = self._plain.lower(*self._first()).compile()
                # An array that leaks from the program's own checkpoint fails only now.
                self._run(self._plain, self._first())
            except Exception:
                continue
            print(f"seed {seed}: {drawn.description}")
            return
        raise AssertionError(f"JAX accepts no draw of seed {seed}")

    def _first(self):
        return _arguments(self._drawn.params, self._drawn.batches[0], 0)

    def _step(self, wrap=lambda loss: loss):
        notes = self._notes
        return self._drawn.step(wrap, lambda value: notes.append(value))

    def _run(self, step, arguments):
        """A step's results, and all that it did beside returning them."""
        self._notes.clear()
        results = jax.block_until_ready(step(*arguments))
        jax.effects_barrier()
        noted = [jnp.float32(one) for one in sorted(map(float, self._notes))]
        return results, arguments[3][...], noted

    def _compare(self, step, calls=2):
        """The second call gets the first one's results, whose types may need another compile."""
        params = self._drawn.params
        for call, batch in enumerate(self._drawn.batches[:calls]):
            actual = self._run(step, _arguments(params, batch, call))
            assert_same_leaves(actual, self._run(self._plain, _arguments(params, batch, call)))
            self._last = functools.partial(_arguments, params, batch, call)
            params = actual[0][0]

    def under_drawn_splits(self):
        """How many splits it ran under, each of which made a loop."""
        whole = Program.of(self._plain.trace(*self._first()).jaxpr)
        if splits := drawn_splits(whole, random.Random(self._seed)):
            print(*map(repr, splits), sep="\n")
            plan = rematlab.Plan.named("none").replace(splits=splits)
            self._compare(rematlab.jit(self._step(), plan=plan, **self._options), calls=1)
        return len(splits)

    def under_a_budget(self, *, has_checkpoint, split):
        """How the search fared with a drawn budget."""
        temp_bytes = self._compiled.memory_analysis().temp_size_in_bytes
        share = random.Random(self._seed).uniform(-0.02, 0.3)
        budget = int(peak_of(self._compiled) - share * temp_bytes)
        step = self._step(rematlab.checkpoint) if has_checkpoint else self._step()
        searching = rematlab.jit(step, budget=budget, split=split, **self._options)
        try:
            self._compare(searching)
        except rematlab.Unsupported as error:
            print(f"refused: {error}")
            return REFUSED
        except rematlab.NothingFits as error:
            # The smallest plan, which the error names, must give the same results too.
            assert error.peak_bytes > budget
            self._compare(rematlab.jit(step, plan=error.plan, **self._options), calls=1)
            return NOTHING_FITS
        # The judge of memory is JAX's own compile of the plan, as a file would hold it.
        plan = rematlab.Plan.from_yaml(searching.planned.plan.to_yaml())
        again = Call.of(searching, self._last(), None).under(plan).traced
        assert peak_of(again.lower().compile()) <= budget
        if plan.splits:
            return SPLIT
        return AS_IT_IS if plan.save == ("everything",) else RECOMPUTED
