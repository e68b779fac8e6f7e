"""Parameters and optimizer state, as one immutable value."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import struct

from rematlab.train.loss_scale import LossScale
from rematlab.workload import Tree


class TrainState(struct.PyTreeNode):
    """What changes from one train step to the next, with the module and optimizer that use it.

    `loss_scale` is None, unless `make_step` runs a model that computes in float16.

    >>> model = nn.Dense(1)
    >>> x = jnp.ones((4, 2))
    >>> state = TrainState.create(model, model.init(jax.random.key(0), x)["params"], optax.sgd(0.1))
    >>> state = state.apply_loss_fn(lambda params: jnp.mean(state(x, params=params) ** 2))
    >>> int(state.step)
    1
    """

    step: jax.Array
    seed: jax.Array
    params: Tree
    opt_state: Tree
    model: nn.Module | None = struct.field(pytree_node=False)
    tx: optax.GradientTransformation | None = struct.field(pytree_node=False)
    loss_scale: LossScale | None = None

    @classmethod
    def create(
        cls,
        model: nn.Module | None,
        params: Tree,
        tx: optax.GradientTransformation | None = None,
        *,
        seed: int | jax.Array = 0,
    ) -> Self:
        """A state at step 0. Without `tx` it can be called but not trained, as a target network."""
        opt_state = None if tx is None else tx.init(params)
        return cls(jnp.int32(0), jnp.uint32(seed), params, opt_state, model, tx)

    def __call__(
        self,
        *args: Any,
        params: Tree = None,
        extra_variables: Mapping[str, Tree] | None = None,
        method: str | Callable[..., Any] | None = None,
        **kwargs: Any,
    ) -> Any:
        """Apply the module, or one of its methods, with these parameters or others."""
        if self.model is None:
            raise ValueError("this state has no module to call. Pass one to TrainState.create")
        variables = {"params": self.params if params is None else params, **(extra_variables or {})}
        return self.model.apply(variables, *args, method=method, **kwargs)

    def apply_gradients(self, grads: Tree) -> Self:
        """The state after one update."""
        if self.tx is None:
            raise ValueError("this state has no optimizer. Pass tx to TrainState.create")
        updates, opt_state = self.tx.update(grads, self.opt_state, self.params)
        params = optax.apply_updates(self.params, updates)
        return self.replace(step=self.step + 1, params=params, opt_state=opt_state)

    def apply_loss_fn(
        self, loss_fn: Callable[[Tree], Any], *, has_aux: bool = False, axis_name: str | None = None
    ) -> Any:
        """The state after one update on `loss_fn(params)`; with `has_aux`, `(state, aux)`.

        With `axis_name`, gradients and aux are averaged over that axis of a `shard_map` or `vmap`.
        """

        def averaged(params: Tree) -> Any:
            out = loss_fn(params) if has_aux else (loss_fn(params), None)
            # A shard_map that tracks varying axes already sums the gradient of replicated
            # parameters, and one that does not leaves it alone. A mean of the loss, then of the
            # gradient, is right for both.
            return out if axis_name is None else jax.lax.pmean(out, axis_name)

        grads, aux = jax.grad(averaged, has_aux=True)(self.params)
        state = self.apply_gradients(
            grads if axis_name is None else jax.lax.pmean(grads, axis_name)
        )
        return (state, aux) if has_aux else state


def ema_update(target: TrainState, source: TrainState, tau: float) -> TrainState:
    """Polyak averaging: move the target's parameters a share `tau` of the way to the source's."""
    return target.replace(params=optax.incremental_update(source.params, target.params, tau))
