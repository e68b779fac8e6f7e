"""`rematlab.checkpoint` gives what the plain function gives, and keeps less."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.experimental import io_callback
from jax.experimental import pallas as pl

import rematlab
from rematlab import Plan
from tests.differential.layers import HIDDEN, WIDTH, mlp, tagged
from tests.helpers import distance, peak_of

BATCH = 64
DOT_FLOPS = 2 * BATCH * WIDTH * HIDDEN


def arguments(layers=6, batch=BATCH):
    rng = np.random.default_rng(0)
    up, down = rng.normal(0, 0.2, (2, layers, WIDTH, HIDDEN)).astype(np.float32)
    params = [{"up": a, "down": b.T} for a, b in zip(up, down, strict=True)]
    return params, rng.normal(0, 1, (batch, WIDTH)).astype(np.float32)


def chain(params, x, layer=mlp):
    for w in params:
        x = layer(w, x, None)
    return jnp.mean(x**2)


def scanned(params, x, reverse=False):
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *params)
    x, sums = lax.scan(lambda x, w: (mlp(w, x, None), x.mean()), x, stacked, reverse=reverse)
    return jnp.mean(x**2) + sums @ jnp.arange(len(params))


def same_gradient(loss, plan, *args):
    ours = jax.jit(jax.value_and_grad(rematlab.checkpoint(loss, plan)))(*args)
    return distance(ours, jax.jit(jax.value_and_grad(loss))(*args)) < 1e-5


def extra_matmuls(loss, plan, *args):
    flops = [
        rematlab.inspect(jax.value_and_grad(f), *args).flops
        for f in (rematlab.checkpoint(loss, plan), loss)
    ]
    return (flops[0] - flops[1]) / DOT_FLOPS


@pytest.mark.parametrize(
    ("plan", "expected"),
    [
        (None, 7),
        ("none", 0),
        ("dots", 0),
        (Plan(save="dot_0"), 1),
        (Plan(save="hidden"), 1),
        (Plan(layers=[{"start": -2, "save": "everything"}]), 4),
    ],
)
def test_a_plan_recomputes_the_matmuls_that_it_says(plan, expected):
    # The result of a block's second matmul is read only in the last block, by the loss.
    def loss(params, x):
        return chain(params, x, jax.jit(tagged))

    assert extra_matmuls(loss, plan, *arguments()) == expected


@pytest.mark.parametrize("loss", [chain, scanned])
def test_recomputing_lowers_the_compilers_peak(loss):
    args = arguments(12, 1024)
    plain, full = (
        peak_of(jax.jit(jax.grad(f)).lower(*args).compile())
        for f in (loss, rematlab.checkpoint(loss))
    )
    assert full < 0.5 * plain


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("plan", ["sqrt", Plan(layers=[{"start": 2, "stop": 5, "save": "dots"}])])
def test_a_scans_steps_are_layers(plan, reverse):
    assert same_gradient(lambda *args: scanned(*args, reverse), plan, *arguments(7))


def test_recomputed_convolutions_save_memory_and_stay_out_of_conditionals():
    def loss(kernels, x):
        for up, down in kernels:
            x += lax.conv(jnp.tanh(lax.conv(x, up, (1,), "SAME")), down, (1,), "SAME")
        return x.sum()

    args = [(jnp.ones((16, 2, 3)), jnp.ones((2, 16, 3)))] * 12, jnp.ones((8, 2, 256))
    plain, full = (
        jax.jit(jax.grad(f)).lower(*args).compile() for f in (loss, rematlab.checkpoint(loss))
    )
    assert peak_of(full) < 0.6 * peak_of(plain) and " conditional(" not in full.as_text()


def test_sqrt_keeps_few_of_a_long_scans_carries():
    def loss(w, x):
        return lax.scan(lambda x, _: (jnp.tanh(x @ w), None), x, length=1000)[0].sum()

    w, x = jnp.eye(16), jnp.ones((64, 16))
    found = rematlab.inspect(jax.grad(rematlab.checkpoint(loss, "sqrt")), w, x)
    assert found.temp_bytes < 3 * 1000**0.5 * x.nbytes


def test_arguments_and_results_may_be_anything():
    def loss(params, x, mode, *, scale):
        assert (mode, scale) == ("train", 2) and type(scale) is int
        return scale * chain(params, x), {"mode": mode, "count": (x > 0).sum(), "none": None}

    params, x = arguments(2)
    ours, plain = (
        jax.value_and_grad(f, has_aux=True)(params, x, "train", scale=2)
        for f in (rematlab.checkpoint(loss), loss)
    )
    assert ours[0][1] == plain[0][1] and distance(ours[1], plain[1]) < 1e-5


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: lambda p, x: jax.vmap(jax.grad(f), (None, 0))(p, x[:3]),
        lambda f: lambda p, x: jax.jvp(lambda p: f(p, x), (p,), (p,)),
        lambda f: lambda p, x: jax.jvp(lambda p: jax.grad(f)(p, x), (p,), (p,)),
        lambda f: jax.grad(lambda p, x: (jax.grad(f, 1)(p, x) ** 2).sum()),
    ],
)
def test_other_transformations_give_the_same(transform):
    ours, plain = (
        jax.jit(transform(f))(*arguments(2)) for f in (rematlab.checkpoint(chain), chain)
    )
    assert distance(ours, plain) < 1e-5


def test_what_jax_checkpoint_refuses_runs_once():
    calls = []

    def logged(w, x, key):
        io_callback(lambda x: calls.append(1), None, lax.stop_gradient(x))
        return mlp(w, x, key)

    jax.jit(jax.grad(rematlab.checkpoint(lambda p, x: chain(p, x, logged))))(*arguments(3))
    jax.effects_barrier()
    assert len(calls) == 3


def test_an_opaque_kernel_and_a_loop_without_a_gradient_are_left_alone():
    def kernel(x, out):
        out[...] = 2 * x[...]

    @jax.custom_vjp
    def doubled(x):
        return pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x)

    doubled.defvjp(lambda x: (doubled(x), None), lambda _, g: (doubled(g),))

    def loss(params, x):
        x = lax.while_loop(lambda x: abs(x).max() > 1, lambda x: x / 2, x)
        return chain(params, x, lambda w, x, key: doubled(mlp(w, x, key)))

    assert same_gradient(loss, "full", *arguments(2))


@pytest.mark.parametrize("kind", ["shard_map", "sharded jit"])
def test_it_looks_inside_sharded_calls(kind):
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "x")
    specs = (jax.P(), jax.P("x"))
    if kind == "shard_map":
        mean = lambda params, x: lax.pmean(chain(params, x), "x")  # noqa: E731
        loss = jax.shard_map(mean, mesh=mesh, in_specs=specs, out_specs=jax.P())
    else:
        loss = jax.jit(chain, in_shardings=tuple(jax.NamedSharding(mesh, s) for s in specs))
    assert same_gradient(loss, "full", *arguments(3))
    assert extra_matmuls(loss, "full", *arguments(3)) == 4


class Tied(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first = self.again = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(WIDTH, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        self.mean = nnx.Intermediate(x.mean())
        return jnp.mean(self.again(self.dropout(self.norm(self.first(x)))) ** 2)


def test_nnx_objects_are_updated_as_by_the_plain_function():
    results = []
    for wrap in (rematlab.checkpoint, lambda f: f):
        model, grad = Tied(), nnx.jit(nnx.grad(wrap(lambda model, x: model(x))))
        grads = grad(model, arguments()[1])
        assert model.first is model.again
        results.append((grads, nnx.state(model, nnx.BatchStat, nnx.RngCount, nnx.Intermediate)))
    assert jax.tree.structure(results[0]) == jax.tree.structure(results[1])
    assert distance(*results) < 1e-5


def test_an_equinox_module_is_an_argument():
    model = eqx.nn.MLP(WIDTH, "scalar", HIDDEN, 3, key=jax.random.key(0))

    def loss(model, x):
        return jnp.mean(jax.vmap(model)(x) ** 2)

    ours, plain = (
        eqx.filter_grad(f)(model, arguments()[1]) for f in (rematlab.checkpoint(loss), loss)
    )
    assert distance(ours, plain) < 1e-5


@pytest.mark.parametrize(
    ("plan", "error", "message"),
    [
        (Plan(microbatches=2), rematlab.Unsupported, "microbatches: changes the whole step"),
        ("binomial", rematlab.Unsupported, "schedule binomial"),
        ("ful", rematlab.InputError, 'Did you mean "full"'),
        ("missing.yaml", rematlab.InputError, "missing.yaml"),
        (3, rematlab.InputError, "is not a Plan"),
    ],
)
def test_a_plan_that_cannot_apply_is_refused_at_once(plan, error, message):
    with pytest.raises(error, match=message):
        rematlab.checkpoint(chain, plan)


@pytest.mark.parametrize("plan", ["full", "dots", "sqrt"])
def test_a_scans_results_may_be_auxiliary_alone(plan):
    def loss(params, x):
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *params)
        x, norms = lax.scan(lambda x, w: (mlp(w, x, None), jnp.linalg.norm(0 * x)), x, stacked)
        return x.mean(), norms

    ours, plain = (jax.grad(f, has_aux=True) for f in (rematlab.checkpoint(loss, plan), loss))
    assert distance(jax.jit(ours)(*arguments()), plain(*arguments())) < 1e-5


def test_an_empty_batch_has_a_zero_gradient():
    gradient = jax.grad(rematlab.checkpoint(lambda w, x: jnp.tanh(jnp.tanh(x @ w) @ w).sum()))
    assert not gradient(jnp.ones((4, 4)), jnp.ones((0, 4))).any()


def test_attributes_that_the_function_sets_adds_and_removes_reach_the_nnx_object():
    def loss(model, x):
        model.train()
        model.last = nnx.Cache(x.sum())
        model.sow(nnx.Intermediate, "aux", model(x).mean())
        return sum(jax.tree.leaves(nnx.pop(model, nnx.Intermediate)))

    def steps(jit, loss):
        model = nnx.Sequential(
            nnx.Linear(4, 4, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(1))
        )
        model.eval()
        model.sow(nnx.Intermediate, "aux", jnp.float32(7))
        step = jit(nnx.value_and_grad(loss))
        losses = [float(step(model, jnp.ones((2, 4)))[0]) for _ in range(3)]
        return *losses, model.layers[1].deterministic, float(model.last[...]), hasattr(model, "aux")

    assert steps(rematlab.jit, rematlab.checkpoint(loss)) == pytest.approx(steps(nnx.jit, loss))


def test_a_name_that_matches_nothing_is_warned_of():
    with pytest.warns(UserWarning, match='"hiden" matched nothing; this model has block_input'):
        jax.eval_shape(rematlab.checkpoint(chain, Plan(save="hiden")), *arguments())
