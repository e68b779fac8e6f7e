import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from rematlab import InputError, TrainState, Unsupported, ema_update, shard_batch


class Scale(nn.Module):
    def __call__(self, x):
        return self.get_variable("params", "w") * x

    def shifted(self, x):
        return self(x) + self.get_variable("stats", "shift")


def state_of(w=2.0, tx=None):
    return TrainState.create(Scale(), {"w": jnp.float32(w)}, tx)


def test_calling_with_other_params_a_method_and_extra_variables():
    state = state_of()
    assert (state(3.0), state(3.0, params={"w": 5.0})) == (6, 15)
    assert state(3.0, method="shifted", extra_variables={"stats": {"shift": 1.0}}) == 7


def test_a_loss_with_aux_makes_one_update():
    state, aux = state_of(tx=optax.sgd(0.25)).apply_loss_fn(
        lambda p: (p["w"] ** 2, 9), has_aux=True
    )
    assert (state.params["w"], state.step, aux) == (1, 1, 9)


@pytest.mark.parametrize("check_vma", [True, False])
def test_gradients_and_aux_are_averaged_over_an_axis(check_vma):
    def step(state, x):
        return state.apply_loss_fn(lambda p: (p["w"] * x[0], x[0]), has_aux=True, axis_name="d")

    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("d",))
    specs = {"in_specs": (jax.P(), jax.P("d")), "out_specs": jax.P()}
    mapped = jax.shard_map(step, mesh=mesh, check_vma=check_vma, **specs)
    state, aux = jax.jit(mapped)(state_of(tx=optax.sgd(1.0)), jnp.array([1.0, 2, 3, 6]))
    assert (state.params["w"], aux) == (2 - 3, 3)


def test_training_without_an_optimizer_is_refused():
    with pytest.raises(ValueError, match="no optimizer"):
        state_of().apply_gradients({"w": 1.0})


def test_ema_moves_a_share_of_the_way():
    assert ema_update(state_of(2), state_of(10), 0.25).params["w"] == 4


def test_a_batch_is_split_evenly_or_refused():
    assert [s.data.shape for s in shard_batch(np.ones((6, 2)), 2).addressable_shards] == [
        (3, 2)
    ] * 2
    with pytest.raises(Unsupported, match="6 does not divide among 4"):
        shard_batch(np.ones(6))
    with pytest.raises(InputError, match="no single size"):
        shard_batch((np.ones(4), np.ones(8)))
