"""Rule 1 as a property: a drawn user's model trains as it does without rematlab, or is refused.

The plain side uses nothing of rematlab: each framework's own way to split off what is trained, a
Python loop over the layers, `jax.grad` and Optax.
"""

import random
from typing import NamedTuple

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import rematlab
from tests.helpers import distance

WIDTH, VOCAB, DEPTH, STEPS = 6, 11, 3, 4


def normal(key, *shape):
    return 0.4 * jax.random.normal(key, shape)


def scaling(factor):
    return lambda x: factor * x


def factors(trait):
    return [scaling(0.5 + index / 4 * (trait == "constants")) for index in range(DEPTH)]


class Framework(NamedTuple):
    """`split(model) -> (trained, rebuild)` is how its users call `jax.grad`."""

    init: object
    layers: object
    table: object
    readout: object
    apply: object
    split: object
    options: dict = {}  # noqa: RUF012


def split_arrays(model, is_trained=eqx.is_inexact_array):
    trained, rest = eqx.partition(model, is_trained)
    return trained, lambda trained: eqx.combine(trained, rest)


def plain_jax(trait):
    def init(key):
        keys = jax.random.split(key, DEPTH + 1)
        # One array at several paths is several weights.
        bias = normal(key, WIDTH)
        layers = [
            {"kernel": normal(k, WIDTH, WIDTH), "bias": bias, "act": f, "gain": 1 + normal(k)}
            for k, f in zip(keys[1:], factors(trait), strict=True)
        ]
        if trait == "stacked":
            layers = jax.tree.map(lambda *x: jnp.stack(x), *eqx.filter(layers, eqx.is_array))
            layers["act"] = scaling(0.5)
        return {"table": normal(keys[0], VOCAB, WIDTH), "layers": layers}

    def layers(model):
        return [model["layers"][0]] * DEPTH if trait == "sharing" else model["layers"]

    def split(model):
        if trait != "buffers":
            return split_arrays(model)
        is_trained = jax.tree.map_with_path(
            lambda path, x: eqx.is_array(x) and "gain" not in jax.tree_util.keystr(path), model
        )
        return split_arrays(model, is_trained)

    return Framework(
        init,
        layers,
        lambda model: model["table"],
        lambda model: model["table"],
        lambda p, x: p["gain"] * p["act"](jnp.tanh(x @ p["kernel"] + p["bias"])),
        split,
        {"trainable": lambda path: trait != "buffers" or "gain" not in path},
    )


class LinenBlock(nn.Module):
    has_buffer: bool

    @nn.compact
    def __call__(self, x):
        x = nn.Dense(WIDTH, bias_init=nn.initializers.normal(0.3))(nn.LayerNorm()(x))
        if self.has_buffer:
            x *= self.variable("tables", "gain", lambda: 1 + normal(self.make_rng(), WIDTH)).value
        return jnp.tanh(x)


def linen(trait):
    block = LinenBlock(trait == "buffers")

    def init(key):
        keys = jax.random.split(key, DEPTH + 1)
        made = [block.init(k, jnp.ones((1, 1, WIDTH))) for k in keys[1:]]
        model = {c: {f"blocks_{i}": one[c] for i, one in enumerate(made)} for c in made[0]}
        model["params"]["table"] = normal(keys[0], VOCAB, WIDTH)
        return model

    def layers(model):
        names = [f"blocks_{i // 2 if trait == 'sharing' else i}" for i in range(DEPTH)]
        return [{collection: model[collection][name] for collection in model} for name in names]

    def split(model):
        trained = {
            c: v if c == "params" else jax.tree.map(lambda _: None, v) for c, v in model.items()
        }
        return trained, lambda trained: model | {"params": trained["params"]}

    def table(model):
        return model["params"]["table"]

    return Framework(init, layers, table, table, block.apply, split)


class Gain(nnx.Variable):
    pass


class NnxBlock(nnx.Module):
    def __init__(self, trait, index, common, rngs):
        self.mix = nnx.Linear(WIDTH, WIDTH, bias_init=nnx.initializers.normal(0.3), rngs=rngs)
        self.norm = common if trait == "sharing" else nnx.LayerNorm(WIDTH, rngs=rngs)
        self.gain = (Gain if trait == "buffers" else nnx.Param)(1 + normal(rngs(), WIDTH))
        self.factor = 0.5 + index / 4 * (trait == "constants")
        self.name = f"block {index}"

    def __call__(self, x):
        return self.factor * self.gain[...] * jnp.tanh(self.mix(self.norm(x)))


class NnxModel(nnx.Module):
    def __init__(self, trait, rngs):
        self.table = nnx.Param(normal(rngs(), VOCAB, WIDTH))
        self.readout = self.table if trait == "sharing" else nnx.Param(normal(rngs(), VOCAB, WIDTH))
        common = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.blocks = nnx.List([NnxBlock(trait, i, common, rngs) for i in range(DEPTH)])


def flax_nnx(trait):
    def split(model):
        graph, trained, rest = nnx.split(model, nnx.Param, ...)
        return nnx.as_pure(trained), lambda trained: nnx.merge(graph, trained, rest, copy=True)

    def read(variable):
        return variable[...]

    return Framework(
        lambda key: NnxModel(trait, nnx.Rngs(key)),
        lambda model: model.blocks,
        lambda model: read(model.table),
        lambda model: read(model.readout),
        lambda layer, x: layer(x),
        split,
    )


class EqxBlock(eqx.Module):
    mix: eqx.nn.Linear
    act: object
    order: jax.Array
    key: jax.Array

    def __call__(self, x):
        gain = 1 + normal(self.key, WIDTH)
        return gain * self.act(jnp.tanh(jax.vmap(jax.vmap(self.mix))(x[..., self.order])))


class EqxModel(eqx.Module):
    table: jax.Array
    blocks: list


def equinox(trait):
    def init(key):
        keys = jax.random.split(key, DEPTH + 1)
        blocks = [
            EqxBlock(eqx.nn.Linear(WIDTH, WIDTH, key=k), f, jax.random.permutation(k, WIDTH), k)
            for k, f in zip(keys[1:], factors(trait), strict=True)
        ]
        return EqxModel(normal(keys[0], VOCAB, WIDTH), blocks)

    def table(model):
        return model.table

    return Framework(
        init, lambda model: model.blocks, table, table, lambda layer, x: layer(x), split_arrays
    )


FRAMEWORKS = [plain_jax, linen, flax_nnx, equinox]
TRAITS = ["plain", "sharing", "buffers", "constants", "stacked"]

# From the embedding to x; one layer, given its branch `f`; and from x to the stream and a penalty.
CARRIES = {
    "array": (lambda h: h, lambda f, h: h + f(h), lambda h: (h, 0)),
    "words": (
        lambda h: {"h": h, "mode": "train", "act": jnp.sin, "length": h.shape[1], "cache": None},
        lambda f, x: x | {"h": x["h"] + x["act"](f(x["h"])).reshape(len(x["h"]), x["length"], -1)},
        lambda x: (x["h"], 0),
    ),
    "auxiliary loss": (
        lambda h: (h, 0.0),
        lambda f, x: (x[0] + f(x[0]), x[1] + 0.01 * (f(x[0]) ** 2).sum()),
        lambda x: x,
    ),
    "counter": (
        lambda h: (h, 1),
        lambda f, x: (x[0] + f(x[0]) / x[1], x[1] + 1),
        lambda x: (x[0], 0),
    ),
    "counter in an if": (
        lambda h: (h, 0),
        lambda f, x: (x[0] + f(x[0]) if x[1] % 2 else f(x[0]), x[1] + 1),
        lambda x: (x[0], 0),
    ),
    "widened": (
        lambda h: jax.lax.stop_gradient(h).astype("bfloat16"),
        lambda f, h: h + f(h.astype("float32")),
        lambda h: (h, 0),
    ),
    "rounded first": (
        lambda h: h.astype("bfloat16"),
        lambda f, h: h + f(jnp.sin(h).astype("float32")),
        lambda h: (h, 0),
    ),
    "late entry": (
        lambda h: (h, None),
        lambda f, x: (x[0] + f(x[0] if x[1] is None else x[1]), x[0]),
        lambda x: (x[0], 0),
    ),
    "batch statistics": (lambda h: h, lambda f, h: h + f(h - h.mean(0)), lambda h: (h, 0)),
}


def token_losses(logits, batch):
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])


def masked_sum(logits, batch):
    return (token_losses(logits, batch) * batch["mask"]).sum(), batch["mask"].sum()


def contrastive(logits, batch):
    pooled = logits.mean(1)
    return -jnp.trace(jax.nn.log_softmax(pooled @ jnp.sin(pooled).T)), len(pooled)


def by_index(logits, batch):
    chances = jax.nn.log_softmax(logits[:, 0])
    return -chances[jnp.arange(len(chances)), batch["targets"][:, 0]].sum(), len(chances)


LOSSES = {
    "masked sum": masked_sum,
    "mean": lambda logits, batch: (token_losses(logits, batch).mean(), 1),
    "masked mean": lambda logits, batch: (jnp.divide(*masked_sum(logits, batch)), 1),
    "sum": lambda logits, batch: (0.05 * token_losses(logits, batch).sum(), 1),
    "contrastive": contrastive,
    "by index": by_index,
}


def by_name(choose):
    return lambda tree: jax.tree.map_with_path(lambda p, _: choose(jax.tree_util.keystr(p)), tree)


def late_global_scale():
    """Couples the layers through its state: the first update does not show it."""

    def update(grads, state, params=None):
        return jax.tree.map(lambda g: g / state[0], grads), (state[1], optax.tree.norm(grads) + 0.5)

    return optax.GradientTransformation(lambda _: (jnp.float32(1), jnp.float32(1)), update)


def sgd_after(*first):
    return optax.chain(*first, optax.sgd(0.1))


contrib = optax.contrib
# Adam and its kin get a large epsilon, so that rounding in a tiny gradient is not a whole step.
OPTIMIZERS = {
    "momentum": lambda: optax.sgd(0.1, 0.9),
    "adamw by name": lambda: optax.adamw(
        0.02, eps=1e-3, weight_decay=1, mask=by_name(lambda name: "bias" not in name)
    ),
    "rates by layer": lambda: optax.multi_transform(
        {True: optax.sgd(0.01), False: optax.adam(0.02, eps=1e-3)}, by_name(lambda n: "1" in n)
    ),
    "decay by rank": lambda: sgd_after(
        optax.add_decayed_weights(1, lambda tree: jax.tree.map(lambda x: x.ndim > 1, tree))
    ),
    "clipped": lambda: sgd_after(optax.clip_by_global_norm(0.1)),
    "late scale": lambda: sgd_after(late_global_scale()),
    "noise": lambda: sgd_after(optax.add_noise(0.01, 0.5, 0)),
    "lamb": lambda: optax.lamb(0.02, eps=1e-3),
    "adafactor": lambda: optax.adafactor(0.02, min_dim_size_to_factor=4, eps=1e-6),
    "novograd": lambda: optax.novograd(0.02, eps=1e-3),
    "sm3": lambda: optax.sm3(0.02),
    "multi steps": lambda: optax.MultiSteps(optax.sgd(0.1), 2).gradient_transformation(),
    "if finite": lambda: optax.apply_if_finite(optax.sgd(0.1), 3),
    "injected": lambda: optax.inject_hyperparams(optax.sgd)(optax.cosine_decay_schedule(0.1, 5)),
    "polyak": lambda: optax.polyak_sgd(0.1),
    "lbfgs": optax.lbfgs,
    "lookahead": lambda: optax.lookahead(optax.sgd(0.1), 2, 0.5),
    "plateau": lambda: optax.chain(optax.sgd(0.1), contrib.reduce_on_plateau(0.5, 1, rtol=0.5)),
    "prodigy": lambda: contrib.prodigy(eps=1e-3, estim_lr0=1e-2),
    "dadapt": lambda: contrib.dadapt_adamw(eps=1e-3, estim_lr0=1e-2),
    "dog": lambda: contrib.dog(init_step=("distance", 0.1)),
    "mechanic": lambda: contrib.mechanize(optax.sgd(1.0), s_init=0.1),
    "momo": lambda: contrib.momo(0.1),
    "muon": lambda: contrib.muon(0.02, eps=1e-3),
    "schedule free": lambda: contrib.schedule_free_sgd(0.1),
    "sam": lambda: contrib.sam(optax.sgd(0.1), sgd_after(contrib.normalize())),
    "ademamix": lambda: contrib.ademamix(0.02, eps=1e-3),
    "cocob": lambda: contrib.cocob(eps=1e-3),
    "sophia": lambda: contrib.sophia(0.02),
    "private": lambda: contrib.dpsgd(0.1, 1, 0.1, 0),
}
ELEMENTWISE = (
    "momentum",
    "adamw by name",
    "multi steps",
    "injected",
    "plateau",
    "ademamix",
    "cocob",
)
BY_TENSOR = ("decay by rank", "lamb", "adafactor", "novograd", "sm3")
# These need the loss function itself, two sets of weights, or each example's gradient.
NEED_MORE = ("lbfgs", "lookahead", "sophia", "private")
PLANS = [
    ({}, {}),
    ({"save": ["everything"]}, {"devices": 2, "sharding": "fsdp"}),
    ({"schedule": "sqrt", "save": ["dot_0"]}, {"devices": 2}),
    ({"schedule": "binomial", "snapshots": 1}, {"devices": 2, "sharding": "shard_map"}),
    ({"microbatches": 2}, {}),
    ({"fused_update": True}, {}),
    ({"fused_update": True, "microbatches": 2}, {"devices": 2, "sharding": "fsdp"}),
]


class Draw(NamedTuple):
    framework: object = plain_jax
    trait: str = "plain"
    carry: str = "array"
    loss: str = "masked sum"
    optimizer: str = "momentum"
    plan: dict = {}  # noqa: RUF012
    where: dict = {}  # noqa: RUF012


def draw(seed):
    rng = random.Random(seed)
    framework, optimizer = FRAMEWORKS[seed % 4], list(OPTIMIZERS)[seed // 2 % len(OPTIMIZERS)]
    # Most draws are of kinds that must run, so that most compare numbers.
    while True:
        shape = (rng.choice(list(table)) for table in (TRAITS, CARRIES, LOSSES))
        one = Draw(framework, *shape, optimizer, *rng.choice(PLANS))
        if not causes_to_refuse(one) or rng.random() < 0.1:
            return one


def causes_to_refuse(one):
    """The words of each refusal that this draw deserves. Any other would be a fault."""
    is_stacked = (one.framework, one.trait) == (plain_jax, "stacked")
    is_split = "microbatches" in one.plan or one.where.get("sharding") == "shard_map"
    couples = one.carry == "batch statistics" or one.loss in ("masked mean", "sum", "contrastive")
    # With a weight of 1, each part would count an auxiliary loss's sum as a mean.
    couples |= (one.carry, one.loss) == ("auxiliary loss", "mean")
    by_layer = ELEMENTWISE if is_stacked else (*ELEMENTWISE, *BY_TENSOR)
    causes = {
        "differs from layer 0": one.trait == "constants" and one.framework is not linen,
        "needs a Python value": one.carry == "counter in an if",
        "changes the dtype": one.carry == "rounded first",
        "changes the structure": one.carry == "late entry",
        "examples of a batch to be independent": is_split and couples,
        "fused_update": "fused_update" in one.plan and one.optimizer not in by_layer,
        # SM3 has no rule for a scalar, such as the plain model's gain.
        "optimizer: ": one.optimizer in NEED_MORE
        or (one.optimizer, one.framework) == ("sm3", plain_jax),
    }
    return [words for words, applies in causes.items() if applies]


def batch_of(step):
    rng = np.random.default_rng(step)
    tokens, targets = rng.integers(0, VOCAB, (2, 4, 5), "int32")
    mask = (np.arange(5) <= np.arange(4)[:, None]).astype("float32")
    return {"tokens": tokens, "targets": targets, "mask": mask}


def functions(one):
    model, (start, layer, finish) = one.framework(one.trait), CARRIES[one.carry]

    def embed(net, batch, ctx):
        return start(model.table(net)[batch["tokens"]]), None

    def block(weights, x, shared, ctx):
        return layer(lambda h: model.apply(weights, h), x)

    def head(net, x, batch, ctx):
        h, penalty = finish(x)
        total, weight = LOSSES[one.loss](h @ model.readout(net).T, batch)
        return total + penalty, weight

    return model, embed, block, head


def plain_losses(one):
    model, embed, block, head = functions(one)
    trained, rebuild = model.split(model.init(jax.random.key(0)))
    optimizer = OPTIMIZERS[one.optimizer]()

    def loss(trained, batch):
        net = rebuild(trained)
        x, layers = embed(net, batch, None)[0], model.layers(net)
        if isinstance(layers, dict):
            take = [lambda a, i=i: a[i] if eqx.is_array(a) else a for i in range(DEPTH)]
            layers = [jax.tree.map(one, layers) for one in take]
        for layer in layers:
            x = block(layer, x, None, None)
        return jnp.divide(*head(net, x, batch, None))

    @jax.jit
    def step(trained, state, batch):
        value, grads = jax.value_and_grad(loss)(trained, batch)
        extra = {"value": value} if one.optimizer in ("polyak", "plateau", "momo") else {}
        updates, state = optimizer.update(grads, state, trained, **extra)
        return optax.apply_updates(trained, updates), state, value

    state, losses = optimizer.init(trained), []
    for number in range(STEPS + 1):
        trained, state, value = step(trained, state, batch_of(number))
        losses.append(value)
    return losses, trained


def workload_of(one):
    model, embed, block, head = functions(one)
    parts = {"embed": embed, "block": block, "head": head}
    return rematlab.from_model(init=model.init, layers=model.layers, **parts, **model.options)


def outcome(one):
    """The words of a refusal; or the largest relative error of the losses and the weights."""
    try:
        plan, optimizer = rematlab.Plan(**one.plan), OPTIMIZERS[one.optimizer]()
        step = rematlab.make_step(workload_of(one), optimizer, plan, **({"devices": 1} | one.where))
        state, losses = step.init(), []
        for number in range(STEPS + 1):
            state, metrics = step(state, batch_of(number))
            losses.append(metrics["loss"])
    except (rematlab.InputError, rematlab.Unsupported) as error:
        return str(error)
    expected, trained = plain_losses(one)

    def weights(tree):
        # Sorted, since the two sides arrange them differently.
        leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, rematlab.Frozen))
        return np.sort(np.concatenate([np.ravel(x) for x in leaves if eqx.is_array(x)]))

    return max(distance(losses, expected), distance(weights(state.params), weights(trained)))
