"""Dynamic loss scaling, which keeps float16 gradients from both underflow and overflow.

Micikevicius et al., "Mixed precision training", 2018.
"""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from rematlab.workload import Tree

# A weight's mean gradient may reach 16 before this overflows.
LARGEST_START = 2**12
SMALLEST, LARGEST = 2**-14, 2**24
DOUBLES_EVERY = 200


class LossScale(NamedTuple):
    """What the mean loss is multiplied by for the backward pass.

    Attributes:
        factor: A power of two; 0 until the first batch is seen.
        good_steps: Since the factor last changed.
    """

    factor: jax.Array
    good_steps: jax.Array

    @classmethod
    def unset(cls) -> Self:
        """Before the first step."""
        return cls(jnp.float32(0), jnp.int32(0))

    def started(self, tokens: jax.Array) -> Self:
        """With a first factor for batches of so many tokens, if it has none."""
        # Above the number of tokens, a single token's gradient could overflow.
        first = jnp.minimum(jnp.ldexp(0.5, jnp.frexp(tokens)[1]), LARGEST_START)
        return self._replace(factor=jnp.where(self.factor == 0, first, self.factor))

    def after(self, overflowed: jax.Array) -> Self:
        """For the next step: half after an overflow, and double after many steps without one."""
        doubles = self.good_steps + 1 >= DOUBLES_EVERY
        change = jnp.where(overflowed, 0.5, jnp.where(doubles, 2, 1))
        return self._replace(
            factor=jnp.clip(self.factor * change, SMALLEST, LARGEST),
            good_steps=jnp.where(overflowed | doubles, 0, self.good_steps + 1),
        )


def token_count(batch: Tree) -> jax.Array:
    """Examples times positions, going by the batch's largest leaf."""
    return jnp.float32(max(math.prod(leaf.shape[:2]) for leaf in jax.tree.leaves(batch)))


def all_finite(tree: Tree) -> jax.Array:
    """Whether no leaf holds an infinity or a NaN."""
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)], bool).all()
