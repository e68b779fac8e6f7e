"""The jitted, sharded train step."""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding

from rematlab.remat.stack import as_plan
from rematlab.remat.trees import floats
from rematlab.spec.cell import SHARDINGS
from rematlab.spec.errors import InputError, Unsupported, unknown
from rematlab.spec.plan import Plan
from rematlab.train import adasum, fsdp
from rematlab.train.mesh import BATCH, LOGICAL_RULES, Devices, batch_size, device_list, make_mesh
from rematlab.train.optimizer import all_layers, couples_layers, per_layer
from rematlab.train.state import TrainState
from rematlab.train.update import Update, microbatch_count
from rematlab.workload import Tree, Workload


def _mesh(devices: Devices, sharding: str, tensor_parallel: int, per_host: int | None) -> Mesh:
    if sharding not in SHARDINGS:
        raise unknown("sharding", sharding, SHARDINGS)
    if tensor_parallel > 1 and sharding != "fsdp_tp":
        raise InputError(f"tensor_parallel: {tensor_parallel} needs the sharding fsdp_tp. Use that")
    found = device_list(devices)
    per_host = per_host or sum(d.process_index == found[0].process_index for d in found)
    return make_mesh(
        found, tensor_parallel, min(per_host, len(found)) if sharding == "hsdp" else None
    )


class Step:
    """`state, metrics = step(state, batch)`. The old state is donated: do not use it again.

    Attributes:
        state_shapes: The state's shapes, each with its sharding.
        batch_sharding: Where a batch's leaves go.
        create: The jitted part of `init`.
    """

    def __init__(
        self,
        workload: Workload,
        optimizer: optax.GradientTransformation,
        plan: Plan,
        mesh: Mesh,
        sharding: str,
    ) -> None:
        self._workload, self._optimizer, self._plan = workload, optimizer, plan
        self._mesh, self._sharding = mesh, sharding
        self._batch_shards = math.prod(mesh.shape[axis] for axis in BATCH)
        params = jax.eval_shape(lambda: self._checked(workload.init(jax.random.key(0))))
        if isinstance(optimizer, adasum.Adasum):
            adasum.check(sharding, mesh.size)
        coupled = couples_layers(optimizer, floats(params))
        if coupled and plan.updates_in_backward:
            raise Unsupported(
                "fused_update and streamed update a layer before the other gradients exist, and "
                "this optimizer needs them all, as clipping by global norm does. Clip each "
                "layer (optax.clip_by_block_rms, optax.clip), or use another plan"
            )
        layout = all_layers if coupled else per_layer
        self._tx = layout(optimizer, [stack.layers for stack in workload.stacks])
        shapes = jax.eval_shape(self._create, 0, params)
        specs = jax.tree.map(lambda _: jax.P(), shapes)
        self._shards = []
        if sharding not in ("dp", "shard_map") and mesh.size > 1:
            split = fsdp.param_specs(workload, params, mesh)
            opt_state = fsdp.optimizer_specs(shapes.opt_state, params, split, mesh)
            specs = specs.replace(params=split, opt_state=opt_state)
            self._shards = fsdp.shards_of(workload, params, split, mesh)
        self._on_device = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
        self._placement = self._streamed(self._on_device) if plan.streamed else self._on_device
        self.state_shapes = jax.tree.map(_placed, shapes, self._placement)
        self.batch_sharding = NamedSharding(mesh, jax.P(BATCH))
        self.create = jax.jit(self._create, out_shardings=self._on_device)
        self._jitted = jax.jit(
            self._train_step,
            in_shardings=(self._placement, self.batch_sharding),
            out_shardings=(self._placement, NamedSharding(mesh, jax.P())),
            donate_argnums=0,
        )

    def init(self, seed: int = 0, params: Tree = None) -> TrainState:
        """A state on the devices. `seed` draws the dropout, and the parameters unless given."""
        if params is not None:
            params = jax.device_put(self._checked(params), self._on_device.params)
        state = self.create(np.uint32(seed), params)
        return jax.device_put(state, self._placement).replace(tx=self._tx)

    def __call__(self, state: TrainState, batch: Tree) -> tuple[TrainState, dict[str, jax.Array]]:
        """One update. The metrics are the batch's mean `loss` and its total `weight`."""
        batch_size(batch, self._batch_shards)
        batch = jax.device_put(batch, self.batch_sharding)
        new, metrics = self._jitted(state.replace(model=None, tx=None), batch)
        return new.replace(model=state.model, tx=state.tx), metrics

    def trace(self, batch: Tree) -> Any:
        """The step for a batch of this shape, allocating nothing: see `jax.stages.Traced`."""
        batch_size(batch, self._batch_shards)
        shapes = jax.tree.map(lambda x: _placed(x, self.batch_sharding), batch)
        return self._jitted.trace(self.state_shapes, shapes)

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
        params = self._checked(params)
        state = TrainState.create(None, floats(params), self._tx, seed=seed)
        return state.replace(params=params, tx=None)

    def _streamed(self, placement: TrainState) -> TrainState:
        # A device that is not present lists no memories at all.
        kinds = [memory.kind for memory in self._mesh.devices.flat[0].addressable_memories()]
        if kinds and "pinned_host" not in kinds:
            raise Unsupported("streamed: this backend has no pinned host memory")

        # A sharding over such devices would drop its memory kind.
        mesh = self._mesh if kinds else self._mesh.abstract_mesh

        def hosted(part: Tree) -> Tree:
            stacks = jax.tree.map(
                lambda s: NamedSharding(mesh, s.spec, memory_kind="pinned_host"), part["stacks"]
            )
            return part | {"stacks": stacks}

        return placement.replace(
            params=hosted(placement.params), opt_state=hosted(placement.opt_state)
        )

    def _train_step(self, state: TrainState, batch: Tree) -> Any:
        size = batch_size(batch, self._batch_shards)
        microbatches = microbatch_count(self._plan, size // self._batch_shards)
        axis = BATCH if self._sharding == "shard_map" else None
        update = Update(
            self._workload, self._optimizer, self._plan, microbatches, axis, self._shards
        )
        inputs = state.replace(tx=self._tx), batch, jnp.arange(size, dtype=jnp.int32)
        if axis:
            # Unchecked, nothing is summed across devices but what Update sums itself.
            specs = jax.P(), jax.P(BATCH), jax.P(BATCH)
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


def _placed(x: Any, sharding: NamedSharding) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)


def make_step(
    workload: Workload,
    optimizer: optax.GradientTransformation,
    plan: Plan | str,
    *,
    devices: Devices = None,
    sharding: str = "dp",
    tensor_parallel: int = 1,
    devices_per_host: int | None = None,
) -> Step:
    """A train step for a workload under a plan.

    Args:
        workload: The model and its loss.
        optimizer: Any Optax optimizer. It sees each layer's parameters as leaves of their own.
        plan: A Plan, or the name of a built-in policy.
        devices: A list of devices, or how many to use. By default, all.
        sharding: `dp`, `shard_map`, `fsdp`, `fsdp_tp` or `hsdp`, as in a config.
        tensor_parallel: For `fsdp_tp`, how many devices share each matmul.
        devices_per_host: For `hsdp`, how many share a copy of the weights. By default, a process's.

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
    mesh = _mesh(devices, sharding, tensor_parallel, devices_per_host)
    return Step(workload, optimizer, as_plan(plan), mesh, sharding)
