"""On several devices a split gathers nothing, and reduces a gradient once a step."""

import jax
import jax.numpy as jnp
import pytest
from jax import P, lax
from jax.sharding import AxisType

from rematlab.analysis.hlo import Module
from tests.split.checks import checked, normal, split

B, S, D, H = 28, 6, 8, 48


def layer(params, x):
    h = jnp.tanh(x @ params["up"])
    return x + h @ params["down"]


def embedded(params, tokens):
    spec = P("data") if jax.sharding.get_abstract_mesh().explicit_axes else None
    return params["table"].at[tokens].get(out_sharding=spec)


def unrolled(params, tokens):
    x = embedded(params, tokens)
    spec = P("data") if jax.sharding.get_abstract_mesh().explicit_axes else None
    x *= jax.random.bernoulli(jax.random.key(0), 0.9, x.shape, out_sharding=spec)
    return jnp.mean(layer(params, jax.checkpoint(layer)(params, x)) ** 2)


def scanned(params, tokens):
    x = embedded(params, tokens)
    return jnp.mean(lax.scan(lambda x, _: (layer(params, x), None), x, length=2)[0] ** 2)


def collectives(jitted, args):
    """The kinds of collectives in loops, and those of the whole program."""
    module = Module(jitted.lower(*args).compile().as_text())

    def within(name, in_loop):
        for one in module.computations[name]:
            if one.opcode.startswith(("all-", "collective-", "reduce-scatter")):
                yield one.opcode, in_loop
            for called in one.called:
                yield from within(called, in_loop or one.opcode == "while")

    found = set(within(module.entry, False))
    return {kind for kind, in_loop in found if in_loop}, {kind for kind, _ in found}


def arguments(mesh, weights=P()):  # noqa: B008
    params = {"up": normal(D, H) / 3, "down": normal(H, D) / 7, "table": normal(12, D)}
    tokens = jnp.arange(B * S).reshape(B, S) ** 2 % 12
    return (
        jax.device_put(params, jax.NamedSharding(mesh, weights)),
        jax.device_put(tokens, jax.NamedSharding(mesh, P("data"))),
    )


SEEDS = {unrolled: ("dot_general", (B, S, H), 0), scanned: ("scan", (2, B, S, H), 1)}


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(("loss", "along"), [(unrolled, 0), (unrolled, 1), (scanned, 0)])
def test_data_parallel_gradients_are_reduced_after_the_loop(kind, loss, along):
    mesh = jax.make_mesh((4,), ("data",), (kind,))
    operation, shape, axis = SEEDS[loss]
    with jax.set_mesh(mesh):
        args = arguments(mesh)
        jitted = checked(jax.value_and_grad(loss), args, split(operation, shape, axis + along, 3))
        assert collectives(jitted, args) == (set(), {"all-reduce"})


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("loss", [unrolled, scanned])
def test_in_a_shard_map(loss, check_vma):
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))

    @jax.shard_map(mesh=mesh, in_specs=(P(), P("data")), out_specs=P(), check_vma=check_vma)
    def step(params, tokens):
        return lax.pmean(jax.value_and_grad(loss)(params, tokens), "data")

    operation, shape, axis = SEEDS[loss]
    args, own = arguments(mesh), tuple(B // 4 if size == B else size for size in shape)
    jitted = checked(step, args, split(operation, own, axis, 3))
    assert collectives(jitted, args) == (set(), {"all-reduce"})


def test_sharded_weights_keep_sharded_sums_and_the_batch_is_never_gathered():
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))

    def loss(params, tokens):
        x = lax.with_sharding_constraint(params["table"][tokens], P("data"))
        h = lax.with_sharding_constraint(jnp.tanh(x @ params["up"]), P("data"))
        return jnp.mean(lax.with_sharding_constraint(h @ params["down"], P("data")) ** 2)

    with jax.set_mesh(mesh):
        args = arguments(mesh, P("data"))
        jitted = checked(jax.value_and_grad(loss), args, split("dot_general", (B, S, H), 0, 7))
        text = jitted.lower(*args).compile().as_text()
        assert f"[{B},{S},{D}]" not in text and f"[{B},{S},{H}]" not in text
        assert f"[4,{D},{H}]" not in jitted.lower(*args).as_text().replace("x", ",")


def test_a_barrier_does_not_turn_the_weights_into_shares_of_a_sum():
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))

    def rollout(up, x):
        def step(h, _):
            row, total = lax.optimization_barrier((up[0], lax.psum(h.sum(0), "data")))
            return jnp.sin(h), row * total

        return lax.scan(step, jnp.tanh(x @ up), length=2)[1]

    step = jax.shard_map(rollout, mesh=mesh, in_specs=(P(), P("data")), out_specs=P())
    checked(step, (normal(D, H) / 3, normal(B, D)), split("tanh", (B // 4, H), 0, 3))


def test_a_batch_over_two_explicit_axes_meets_a_replicated_tensor():
    mesh, rows = jax.make_mesh((2, 2), ("a", "b"), (AxisType.Explicit,) * 2), P(("b", "a"))

    def function(x, ids):
        h = jnp.tanh(x @ normal(D, H))
        sums = jnp.zeros((D, H)).at[ids].add(h, out_sharding=P())
        return sums + jnp.einsum("bd,bh->dh", x, h, out_sharding=P())

    with jax.set_mesh(mesh):
        args = jax.device_put(normal(B, D), rows), jnp.arange(B) % D
        jitted = checked(function, args, split("tanh", (B, H), 0, 3))
        assert collectives(jitted, args) == (set(), {"all-reduce"})


def test_no_piece_goes_into_a_jit_whose_shardings_cannot_divide_it():
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
    inner = jax.jit(jnp.sin, in_shardings=jax.NamedSharding(mesh, P(None, "data")))

    def function(x):
        h = lax.with_sharding_constraint(x @ normal(D, H), jax.NamedSharding(mesh, P("data")))
        return inner(jnp.tanh(h)).sum(1)

    x = jax.device_put(normal(B, D), jax.NamedSharding(mesh, P("data")))
    checked(function, (x,), split("tanh", (B, H), 1, 5))
