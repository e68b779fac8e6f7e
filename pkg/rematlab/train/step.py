"""The jitted, sharded train step."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding

from rematlab.remat.stack import as_plan
from rematlab.spec.cell import SHARDINGS
from rematlab.spec.errors import InputError, Unsupported, unknown
from rematlab.spec.plan import Plan
from rematlab.train.mesh import DATA, LOGICAL_RULES, Devices, batch_size, make_mesh, shard_batch
from rematlab.train.optimizer import all_layers, couples_layers, per_layer
from rematlab.train.state import TrainState
from rematlab.train.update import Update, microbatch_count
from rematlab.workload import Tree, Workload


class Step:
    """`state, metrics = step(state, batch)`. The old state is donated: do not use it again."""

    def __init__(
        self,
        workload: Workload,
        optimizer: optax.GradientTransformation,
        plan: Plan,
        devices: Devices,
        sharding: str,
    ) -> None:
        if sharding not in SHARDINGS:
            raise unknown("sharding", sharding, SHARDINGS)
        self._workload, self._optimizer, self._plan = workload, optimizer, plan
        self._mesh, self._sharding = make_mesh(devices), sharding
        params = jax.eval_shape(lambda: self._checked(workload.init(jax.random.key(0))))
        coupled = couples_layers(optimizer, params)
        if coupled and plan.updates_in_backward:
            raise Unsupported(
                "fused_update and streamed update a layer before the other gradients exist, and "
                "this optimizer needs them all, as clipping by global norm does. Clip each "
                "layer (optax.clip_by_block_rms, optax.clip), or use another plan"
            )
        layout = all_layers if coupled else per_layer
        self._tx = layout(optimizer, [stack.layers for stack in workload.stacks])
        self._shapes = jax.eval_shape(self._create, 0, params)
        self._placement = self._place(self._shapes)
        self._batch_placement = NamedSharding(self._mesh, jax.P(DATA))
        self._jitted = jax.jit(
            self._train_step,
            in_shardings=(self._placement, self._batch_placement),
            out_shardings=(self._placement, NamedSharding(self._mesh, jax.P())),
            donate_argnums=0,
        )

    def init(self, seed: int = 0, params: Tree = None) -> TrainState:
        """A state on the devices. `seed` draws the dropout, and the parameters unless given."""
        on_device = NamedSharding(self._mesh, jax.P())
        state = jax.jit(self._create, out_shardings=on_device)(jnp.uint32(seed), params)
        return jax.device_put(state, self._placement).replace(tx=self._tx)

    def __call__(self, state: TrainState, batch: Tree) -> tuple[TrainState, dict[str, jax.Array]]:
        """One update. The metrics are the batch's mean `loss` and its total `weight`."""
        batch = shard_batch(batch, list(self._mesh.devices))
        new, metrics = self._jitted(state.replace(model=None, tx=None), batch)
        return new.replace(model=state.model, tx=state.tx), metrics

    def trace(self, batch: Tree) -> Any:
        """The step for a batch of this shape, allocating nothing: see `jax.stages.Traced`."""
        batch_size(batch, self._mesh.size)

        def placed(x: Any, sharding: NamedSharding) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

        return self._jitted.trace(
            jax.tree.map(placed, self._shapes, self._placement),
            jax.tree.map(lambda x: placed(x, self._batch_placement), batch),
        )

    def _checked(self, params: Tree) -> Tree:
        stacks = self._workload.stacks
        if not isinstance(params, dict) or set(params) != {"outer", "stacks"}:
            raise InputError('params: expected {"outer": tree, "stacks": (tree, ...)}')
        if len(params["stacks"]) != len(stacks):
            raise InputError(f"params: give one tree for each of the {len(stacks)} stacks")
        for index, (stack, tree) in enumerate(zip(stacks, params["stacks"], strict=True)):
            if any(leaf.shape[:1] != (stack.layers,) for leaf in jax.tree.leaves(tree)):
                raise InputError(
                    f"params: stacks[{index}] has {stack.layers} layers. "
                    "Stack its parameters on axis 0"
                )
        return {"outer": params["outer"], "stacks": tuple(params["stacks"])}

    def _create(self, seed: Any, params: Tree) -> TrainState:
        if params is None:
            params = self._workload.init(jax.random.key(seed))
        return TrainState.create(None, self._checked(params), self._tx, seed=seed).replace(tx=None)

    def _place(self, shapes: TrainState) -> TrainState:
        replicated = NamedSharding(self._mesh, jax.P())
        placement = jax.tree.map(lambda _: replicated, shapes)
        if self._plan.streamed:
            if all(m.kind != "pinned_host" for m in self._mesh.devices[0].addressable_memories()):
                raise Unsupported("streamed: this backend has no pinned host memory")
            host = replicated.with_memory_kind("pinned_host")
            for part in (placement.params, placement.opt_state):
                part["stacks"] = jax.tree.map(lambda _: host, part["stacks"])
        return placement

    def _train_step(self, state: TrainState, batch: Tree) -> Any:
        size = batch_size(batch, self._mesh.size)
        microbatches = microbatch_count(self._plan, size // self._mesh.size)
        axis = DATA if self._sharding == "shard_map" else None
        update = Update(self._workload, self._optimizer, self._plan, microbatches, axis)
        inputs = state.replace(tx=self._tx), batch, jnp.arange(size, dtype=jnp.int32)
        if axis:
            # Unchecked, nothing is summed across devices but what Update sums itself.
            specs = jax.P(), jax.P(DATA), jax.P(DATA)
            mapped = jax.shard_map(
                update, mesh=self._mesh, in_specs=specs, out_specs=jax.P(), check_vma=False
            )
            state, metrics = mapped(*inputs)
        else:
            with (
                jax.sharding.use_abstract_mesh(self._mesh.abstract_mesh),
                nn.logical_axis_rules(LOGICAL_RULES),
            ):
                state, metrics = update(*inputs)
        return state.replace(tx=None), metrics


def make_step(
    workload: Workload,
    optimizer: optax.GradientTransformation,
    plan: Plan | str,
    *,
    devices: Devices = None,
    sharding: str = "dp",
) -> Step:
    """A train step for a workload under a plan.

    Args:
        workload: The model and its loss.
        optimizer: Any Optax optimizer. It sees each layer's parameters as leaves of their own.
        plan: A Plan, or the name of a built-in policy.
        devices: A list of devices, or how many to use. By default, all.
        sharding: `dp` or `shard_map`.

    Raises:
        Unsupported: If the plan cannot work with this model or optimizer. What depends on the
            batch's shape is raised by the first call.

    >>> from rematlab import make_workload
    >>> workload = make_workload("dummy", seq_len=8)
    >>> step = make_step(workload, optax.adamw(1e-3), "full", devices=1)
    >>> state, metrics = step(step.init(seed=0), workload.sample_batch(jax.random.key(1), 2))
    >>> float(metrics["weight"])
    16.0
    """
    return Step(workload, optimizer, as_plan(plan), devices, sharding)
