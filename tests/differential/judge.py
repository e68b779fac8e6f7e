"""Holds `rematlab.jit` to `jax.jit` on a drawn program: the same results, within the budget."""

import random

import jax
import jax.numpy as jnp
import numpy as np

import rematlab
from tests.differential.programs import program
from tests.helpers import peak_of

TOLERANCE = 2e-4
AS_IT_IS, RECOMPUTED, NOTHING_FITS, REFUSED = "as it is", "recomputed", "nothing fits", "refused"


def assert_same_leaves(actual, expected):
    """Each leaf is judged by its own size, so that a large one hides no small one."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    pairs = zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True)
    for (path, ours), theirs in pairs:
        name = jax.tree_util.keystr(path)
        assert jax.typeof(ours) == jax.typeof(theirs), name
        is_rounded = jnp.issubdtype(theirs.dtype, jnp.inexact)
        allowed = TOLERANCE * np.linalg.norm(theirs) if is_rounded else 0
        assert np.linalg.norm(ours - theirs) <= allowed, name


def _arguments(params, batch, call):
    """New ones, since a step may use up the parameters and change the mutable array."""
    own = jax.tree.map(jnp.copy, params)
    return own, batch, jax.random.key(call), jax.new_ref(jnp.float32(0)), 0.01


def _run(step, notes, arguments):
    """A step's results, and all that it did beside returning them."""
    notes.clear()
    results = jax.block_until_ready(step(*arguments))
    jax.effects_barrier()
    return results, arguments[3][...], [jnp.float32(one) for one in sorted(map(float, notes))]


def _accepted_by_jax(seed, note):
    """The seed's first draw that `jax.jit` can run, its step, and that step compiled."""
    for attempt in range(20):
        drawn = program(f"{seed} {attempt}")
        options = {"donate_argnums": 0} if drawn.donates else {}
        plain = jax.jit(drawn.step(lambda loss: loss, note), **options)
        try:
            arguments = _arguments(drawn.params, drawn.batches[0], 0)
            compiled = plain.lower(*arguments).compile()
            # An array that leaks from the program's own checkpoint fails only now.
            _run(plain, [], arguments)
        except Exception:
            continue
        return drawn, options, plain, compiled
    raise AssertionError(f"JAX accepts no draw of seed {seed}")


def judge(seed):
    """How the program fared. Raises AssertionError if it ran and differed, or passed its budget."""
    notes = []

    def note(value):
        notes.append(value)

    drawn, options, plain, compiled = _accepted_by_jax(seed, note)
    print(f"seed {seed}: {drawn.description}")
    freed = random.Random(seed).uniform(-0.02, 0.3) * compiled.memory_analysis().temp_size_in_bytes
    budget, params = int(peak_of(compiled) - freed), drawn.params

    def under(plan):
        return drawn.step(lambda loss: rematlab.checkpoint(loss, plan), note)

    searching, least = rematlab.jit(under(None), budget=budget, **options), None
    for call, batch in enumerate(drawn.batches):
        try:
            actual = None if least else _run(searching, notes, _arguments(params, batch, call))
        except rematlab.Unsupported as error:
            print(f"refused: {error}")
            return REFUSED
        except rematlab.NothingFits as error:
            # The smallest plan, which the error names, must give the same results too.
            assert error.peak_bytes > budget
            least = rematlab.jit(under(error.plan), **options)
        if least:
            actual = _run(least, notes, _arguments(params, batch, call))
        assert_same_leaves(actual, _run(plain, notes, _arguments(params, batch, call)))
        last, params = params, actual[0][0]
    if least:
        return NOTHING_FITS
    # The judge of memory is JAX's own compile of the plan, as a file would hold it.
    plan = rematlab.Plan.from_yaml(searching.planned.plan.to_yaml())
    again = jax.jit(under(plan), **options).lower(*_arguments(last, batch, call)).compile()
    assert peak_of(again) <= budget
    return AS_IT_IS if plan.save == ("everything",) else RECOMPUTED
