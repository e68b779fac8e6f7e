"""What a model looks like to rematlab: embed, then stacks of like blocks, then a head."""

import dataclasses
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

Tree = Any
# Within `PLAIN_KERNELS(True)`, built-in models leave out the kernels that tile or sort a whole
# batch. They compute the same function, in a form that the proof of a split can follow.
PLAIN_KERNELS = jax.make_user_context(False)


class Context(NamedTuple):
    """All that a block's randomness may depend on, so that no plan can change it.

    Attributes:
        seed: The run's seed.
        step: The number of updates so far.
        layer: The block's index, counted through all stacks.
        examples: One id for each example in `x`, the same however the batch is split.
        offset: The position of the first token in `x`; above 0 inside a chunk.
    """

    seed: Any = 0
    step: Any = 0
    layer: Any = 0
    examples: Any = None
    offset: Any = 0

    def key(self) -> jax.Array:
        """A PRNG key for a framework's own dropout. A step refuses to split what uses it."""
        key = jax.random.key(self.seed)
        first = 0 if self.examples is None else self.examples[0]
        for word in (self.step, self.layer, first, self.offset):
            key = jax.random.fold_in(key, jnp.asarray(word).astype(jnp.uint32))
        return key


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Frozen:
    """Marks parameters that get no gradient and no optimizer state."""

    value: Tree


Block = Callable[[Tree, Tree, Tree, Context], Tree]
"""`block(layer_params, x, shared, ctx) -> x`. It must not close over traced values."""


@dataclass(frozen=True)
class Positionwise:
    """Marks a part of a block that treats each position (axis 1 of `x`) on its own.

    A plan's `mlp_chunks` runs such a part over a few positions at a time.
    """

    part: Block

    def __call__(self, params: Tree, x: Tree, shared: Tree, ctx: Context) -> Tree:
        return self.part(params, x, shared, ctx)


@dataclass(frozen=True)
class Chain:
    """A block made of two parts, one after the other. Both get the layer's parameters."""

    first: Block
    second: Block

    def __call__(self, params: Tree, x: Tree, shared: Tree, ctx: Context) -> Tree:
        return self.second(params, self.first(params, x, shared, ctx), shared, ctx)


@dataclass(frozen=True)
class Reversible:
    """A block on two streams: `y1 = x1 + f(x2)`, then `y2 = x2 + g(y1)`.

    The schedule `reversible` rebuilds its input from its output.
    """

    f: Block
    g: Block

    def __call__(self, params: Tree, x: Tree, shared: Tree, ctx: Context) -> Tree:
        x1, x2 = x
        y1 = jax.tree.map(jnp.add, x1, self.f(params, x2, shared, ctx))
        return y1, jax.tree.map(jnp.add, x2, self.g(params, y1, shared, ctx))


def map_parts(block: Block, change: Callable[[Block], Block]) -> Block:
    """The block with each of its innermost parts changed, in the order in which they run."""
    if isinstance(block, Positionwise):
        return Positionwise(map_parts(block.part, change))
    if isinstance(block, Chain):
        return Chain(map_parts(block.first, change), map_parts(block.second, change))
    if isinstance(block, Reversible):
        return Reversible(map_parts(block.f, change), map_parts(block.g, change))
    return change(block)


@dataclass(frozen=True)
class Stack:
    """Like blocks, whose parameters are stacked on a leading axis.

    Attributes:
        block: One layer.
        layers: How many there are.
        enter: `enter(outer, (x, shared), batch, ctx) -> (x, shared)` runs before the first layer;
            this is where an encoder's output becomes a decoder's `shared`.
        unroll: Whether the layers are unrolled when the plan does not say.
        layers_before: For a plan's `layers` to count through several stacks, the layers of those
            before this one. By default they count in each stack alone.
        layers_after: The same for those after it.
    """

    block: Block
    layers: int
    _: dataclasses.KW_ONLY
    enter: Block | None = None
    unroll: bool = False
    layers_before: int = 0
    layers_after: int = 0

    @property
    def counted_layers(self) -> int:
        """Among how many layers a plan's `layers` count."""
        return self.layers_before + self.layers + self.layers_after


@dataclass(frozen=True)
class Original:
    """What `from_model` keeps of the model that a Workload was made from.

    Attributes:
        examine: Given a batch's shapes, raises InputError if the workload would compute anything
            else than the model.
        loss: `loss(params, batch, ctx) -> (loss_sum, weight)` by a plain loop over the model's own
            layers.
        parts: The embed, stacks and head that `loss` stands for.
        tree: `tree(outer, layers)` arranges trained arrays as the model's optimizer expects them.
            `layers` has a tree for each layer; where the model stacks them, one for all. Any of
            them may be None. If this is None, the optimizer sees the workload's own trees.
        is_stacked: Whether the model itself stacks its layers' arrays.
    """

    examine: Callable[[Tree], None]
    loss: Callable[[Tree, Tree, Context], tuple[jax.Array, jax.Array]]
    parts: tuple[object, ...]
    tree: Callable[[Tree, list[Tree]], Tree] | None
    is_stacked: bool


@dataclass
class Checks:
    """What is known of a workload's functions. A changed copy of the workload starts afresh.

    Attributes:
        built_in: The functions are ours, and the tests have checked them under every strategy.
        results: By question, what earlier checks found.
    """

    built_in: bool = False
    results: dict[object, Any] = dataclasses.field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A model and its loss, as pure functions.

    Attributes:
        init: `init(key) -> {"outer": tree, "stacks": (tree, ...)}`. Embed and head share `outer`.
        embed: `embed(outer, batch, ctx) -> (x, shared)`.
        stacks: One or more stacks, run in order.
        head: `head(outer, x, batch, ctx) -> (loss_sum, weight)`. The loss is their quotient, each
            summed over the global batch first. The weight gets no gradient.
        sample_batch: `sample_batch(key, batch_size) -> batch`, with examples on each leaf's axis 0.
        positionwise_head: Whether the head is a sum over positions, which allows `loss_chunks`.
        param_axes: Logical axis names: a PartitionSpec for each leaf of the parameters. Sharding
            knows `embed`, `heads`, `mlp`, `vocab` and a leading `experts`; without names it takes
            the largest axis.
        matrix_dtype: The dtype that blocks and head cast their matrices to before any use. FSDP
            gathers them in it.
        optimizer: An Optax optimizer that the grid uses in place of its `optimizer` setting.
        logits: With the head's arguments. Evaluation needs it for accuracy and your own metrics.
        original: Set by `from_model`.
        splits_sequences: Set by the built-in models that can run under `context_parallel`.
    """

    init: Callable[[jax.Array], dict[str, Tree]]
    embed: Callable[[Tree, Tree, Context], tuple[Tree, Tree]]
    stacks: tuple[Stack, ...]
    head: Callable[[Tree, Tree, Tree, Context], tuple[jax.Array, jax.Array]]
    sample_batch: Callable[[jax.Array, int], Tree] | None = None
    positionwise_head: bool = False
    param_axes: Tree = None
    matrix_dtype: Any = None
    optimizer: Any = None
    logits: Callable[[Tree, Tree, Tree, Context], jax.Array] | None = None
    original: Original | None = dataclasses.field(default=None, repr=False)
    splits_sequences: bool = dataclasses.field(default=False, repr=False)
    checks: Checks = dataclasses.field(
        default_factory=Checks, init=False, repr=False, compare=False
    )


def original_of(workload: Workload) -> Original | None:
    """The model that `from_model` made this of, unless one of its functions was replaced since."""
    original, parts = workload.original, (workload.embed, workload.stacks, workload.head)
    return original if original and original.parts == parts else None


def is_of_nnx(node: object, *class_names: str) -> bool:
    """`isinstance` for NNX's classes, without importing NNX, which fails under JAX 0.12.2."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(node, tuple(getattr(nnx, name) for name in class_names))


def is_nnx(node: object) -> bool:
    """Whether it is an NNX module, optimizer, stream of keys or variable."""
    return is_of_nnx(node, "Pytree", "Variable")
