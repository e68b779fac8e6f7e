"""Runs a script of examples/any_step beside its plain version."""

import re

import jax
from flax import nnx

import rematlab
from tests.helpers import ROOT, distance, peak_of

EXAMPLES = ROOT / "examples/any_step"


def plain_text(text):
    jit = "nnx.jit" if "import nnx" in text else "jax.jit"
    text = re.sub(r"rematlab\.checkpoint\((\w+)\)", r"\1", text)
    return re.sub(r'rematlab\.jit\((\w+), budget="\w+"', rf"{jit}(\1", text)


def loaded(text, sizes):
    names = {"__name__": "example"}
    exec(text, names)
    names.update(sizes)
    return names


def numbers(tree):
    leaves = jax.tree.leaves(tree)
    return [x for x in leaves if not jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)]


def check_example(name, share, **sizes):
    """Two steps within this share of the plain step's temporaries. Returns the largest error."""
    text = (EXAMPLES / f"{name}.py").read_text()
    pairs = zip(text.splitlines(), plain_text(text).splitlines(), strict=True)
    assert (
        sum(a != b for a, b in pairs) == 2 and "rematlab." not in plain_text(text).split('"""')[2]
    )
    ours, plain = loaded(text, sizes), loaded(plain_text(text), sizes)
    jit = nnx.jit if "nnx" in plain else jax.jit
    make_args = jit(plain["make_args"], static_argnums=1)

    def two_steps(step):
        args = make_args(jax.random.key(0), plain["BATCH"])
        for _ in range(2):
            result = step(*args)
            args, loss = (args, result) if "nnx" in plain else ((result[0], args[1]), result[1])
        return loss, args[:-1]

    plain_step = jit(plain["train_step"])
    compiled = plain_step.lower(*make_args(jax.random.key(0), plain["BATCH"])).compile()
    budget = peak_of(compiled) - (1 - share) * compiled.memory_analysis().temp_size_in_bytes
    actual = two_steps(rematlab.jit(ours["train_step"], budget=int(budget)))
    expected = two_steps(plain_step)
    # The state holds the momentum, which is the sum of the gradients.
    return max(distance(numbers(a), numbers(b)) for a, b in zip(actual, expected, strict=True))
