"""The jitted, sharded train step."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from rematlab.axes import on_mesh
from rematlab.remat.stack import as_plan
from rematlab.remat.trees import floats
from rematlab.runtime.exhaustion import is_out_of_memory
from rematlab.spec.errors import InputError, Unsupported
from rematlab.spec.layout import BATCH, Layout
from rematlab.spec.plan import Plan
from rematlab.train import adasum, fsdp
from rematlab.train.conditions import Conditions
from rematlab.train.first_state import drawn_on_host, placed_copy, streamed_optimizer_state
from rematlab.train.loopable import loopable
from rematlab.train.loss_scale import LossScale
from rematlab.train.mesh import Devices, batch_size, device_list, make_mesh
from rematlab.train.optimizer import arrange
from rematlab.train.passes import head_block
from rematlab.train.state import TrainState
from rematlab.train.update import Update, microbatch_count
from rematlab.workload import Tree, Workload

Result = TypeVar("Result")


class TrainStep:
    """`state, metrics = step(state, batch)`. The old state is donated: do not use it again.

    Attributes:
        state_shapes: The state's shapes, each with its sharding.
        batch_sharding: Where a batch's leaves go.
        create: Draws a whole state on the devices from `(seed, None)`, as `init` usually does.
        complete: Makes all of a state but its parameters, from a seed and those.
        workload: The one given, with blocks that can run in a loop.
        can_fuse: Whether the optimizer can update a layer before the others have gradients.
    """

    def __init__(
        self,
        workload: Workload,
        optimizer: optax.GradientTransformation,
        plan: Plan,
        mesh: Mesh,
        layout: Layout,
    ) -> None:
        if layout.context_parallel > 1 and not workload.splits_sequences:
            raise Unsupported(
                "context_parallel: needs a built-in or hf: transformer with neither an SRU nor "
                "cross-attention. Remove the setting"
            )
        self._given, self._plan, self._mesh = workload, plan, mesh
        self._batch_shards, self._is_mapped = layout.batch_shards, layout.preset.is_mapped
        params = jax.eval_shape(lambda: self._draw(jax.random.key(0)))
        self.workload = loopable(workload, plan.unroll)
        self._uses_adasum = isinstance(optimizer, adasum.Adasum)
        if self._uses_adasum:
            adasum.check(layout)
        self._optimizer = arrange(optimizer, workload, floats(params))
        self.can_fuse = bool(self._optimizer.parts)
        if plan.updates_in_backward and not self.can_fuse:
            raise Unsupported(
                "fused_update and streamed update a layer before the other gradients exist, and "
                "this optimizer needs them all, as clipping by global norm does; or it treats "
                "layers differently, or a stacked array otherwise than one layer of it. Clip each "
                "layer (optax.clip_by_block_rms), list the layers, or use another plan"
            )
        self._params, self._shards, self._has_loss_scale = params, [], False
        shapes = jax.eval_shape(lambda params: self._create(0, params), params)
        specs = jax.tree.map(lambda _: jax.P(), shapes)
        if layout.splits_weights:
            split = fsdp.param_specs(workload, params, layout)
            opt_state = fsdp.optimizer_specs(shapes.opt_state, params, split, layout)
            specs = specs.replace(params=split, opt_state=opt_state)
            self._shards = fsdp.shards_of(workload, params, split, mesh)
        self._replicated = NamedSharding(mesh, jax.P())
        on_device = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
        placement = self._streamed(on_device) if plan.streamed else on_device
        self.state_shapes = jax.tree.map(_placed, shapes, placement)
        # One sharding stands for a loss scale, or for none.
        self._on_device = on_device.replace(loss_scale=self._replicated)
        self._placement = placement.replace(loss_scale=self._replicated)
        self.batch_sharding = NamedSharding(mesh, jax.P(BATCH))
        self._jit_makers()
        self._jitted = jax.jit(
            self._train_step,
            in_shardings=(self._placement, self.batch_sharding),
            out_shardings=(self._placement, self._replicated),
            donate_argnums=0,
        )
        self._checked_shapes: set[object] = set()
        if jnp.float16 in (workload.matrix_dtype, *(x.dtype for x in jax.tree.leaves(params))):
            self._add_loss_scale()

    def _jit_makers(self) -> None:
        # New functions, since JAX would reuse what it traced before there was a loss scale.
        self.create = jax.jit(lambda *args: self._create(*args), out_shardings=self._on_device)
        self.complete = jax.jit(
            lambda *args: self._without_params(*args),
            out_shardings=self._placement.replace(params=None),
        )

    def _add_loss_scale(self) -> None:
        shapes = jax.eval_shape(LossScale.unset)
        placed = jax.tree.map(lambda x: _placed(x, self._replicated), shapes)
        self.state_shapes = self.state_shapes.replace(loss_scale=placed)
        self._has_loss_scale = True
        self._jit_makers()

    def within_mesh(self, action: Callable[[], Result]) -> Result:
        """Calls `action`, which may trace the model, under the step's mesh or named axes."""
        if not self._is_mapped:
            with on_mesh(self._mesh.abstract_mesh):
                return action()
        results = []
        jax.make_jaxpr(lambda: results.append(action()), axis_env=list(self._mesh.shape.items()))()
        return results[0]

    def conditions(self, batch: Tree) -> Conditions:
        """What holds of the workload on batches of this shape. Steps of any plan share it."""
        key, known = (_shape_key(batch), self._plan.unroll), self._given.checks.results
        if key not in known:
            shapes = jax.eval_shape(lambda batch: batch, batch)
            make = functools.partial(Conditions, self._given, self.workload, self._params, shapes)
            known[key] = self.within_mesh(make)
        return known[key]

    def check(self, batch: Tree) -> None:
        """Raises Unsupported if the plan could change the maths on such batches."""
        if (key := _shape_key(batch)) not in self._checked_shapes:
            size = batch_size(batch, self._batch_shards)
            count = microbatch_count(self._plan, size // self._batch_shards)
            mapped = self._batch_shards if self._is_mapped else 1
            # A head that does not allow chunks has a remedy of its own.
            head_block(self.workload, self._plan.loss_chunks)
            conditions = self.conditions(batch)
            self.within_mesh(lambda: conditions.check(self._plan, count, mapped))
            self._checked_shapes.add(key)

    def prepare(self, batch: Tree) -> None:
        """`check`; and if the model computes in float16, states from now on have a loss scale."""
        self.check(batch)
        if not self._has_loss_scale and "float16" in self.conditions(batch).dtypes:
            self._add_loss_scale()

    def init(self, seed: int = 0, params: Tree = None) -> TrainState:
        """A state on the devices. `seed` draws the dropout, and the parameters unless given.

        Given parameters are copied. A `streamed` state is never whole on a device: the CPU draws
        its parameters, as it does for a model whose `init` runs out of the device's memory.
        """
        if params is not None:
            return self.adopt(placed_copy(self._checked(params), self._placement.params), seed)
        if not self._plan.streamed:
            try:
                state = jax.block_until_ready(self.create(np.uint32(seed), None))
                return state.replace(tx=self._optimizer.whole)
            except (RuntimeError, ValueError) as error:
                if not is_out_of_memory(error):
                    raise
        return self.adopt(drawn_on_host(self._draw, seed, self.state_shapes.params), seed)

    def adopt(self, params: Tree, seed: int = 0) -> TrainState:
        """`init` without a copy, for parameters that already have the shardings of the state."""
        state = self.complete(np.uint32(seed), params)
        return state.replace(params=params, tx=self._optimizer.whole)

    def __call__(self, state: TrainState, batch: Tree) -> tuple[TrainState, dict[str, jax.Array]]:
        """One update. The metrics are the batch's mean `loss` and its total `weight`.

        In float16 there are also the `loss_scale`, and whether the gradient `overflowed` under it.
        """
        self.prepare(batch)
        if self._has_loss_scale and state.loss_scale is None:
            state = state.replace(loss_scale=LossScale.unset())
        batch = jax.device_put(batch, self.batch_sharding)
        new, metrics = self._jitted(state.replace(model=None, tx=None), batch)
        return new.replace(model=state.model, tx=state.tx), metrics

    def trace(self, batch: Tree) -> Any:
        """The step for a batch of this shape, allocating nothing: see `jax.stages.Traced`."""
        self.check(batch)
        shapes = jax.tree.map(lambda x: _placed(x, self.batch_sharding), batch)
        return self._jitted.trace(self.state_shapes, shapes)

    def _checked(self, params: Tree) -> Tree:
        stacks = self._given.stacks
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

    def _draw(self, key: jax.Array) -> Tree:
        return self._checked(self._given.init(key))

    def _create(self, seed: int | jax.Array, params: Tree) -> TrainState:
        params = self._draw(jax.random.key(seed)) if params is None else self._checked(params)
        return self._state(seed, params, self._optimizer.whole.init(floats(params)))

    def _without_params(self, seed: jax.Array, params: Tree) -> TrainState:
        if not self._plan.streamed:
            return self._create(seed, params).replace(params=None)
        depths = [stack.layers for stack in self._given.stacks]
        opt_state = streamed_optimizer_state(self._optimizer.parts, depths, params)
        return self._state(seed, None, opt_state)

    def _state(self, seed: int | jax.Array, params: Tree, opt_state: Tree) -> TrainState:
        loss_scale = LossScale.unset() if self._has_loss_scale else None
        state = TrainState.create(None, params, seed=seed)
        return state.replace(opt_state=opt_state, loss_scale=loss_scale)

    def _streamed(self, placement: TrainState) -> TrainState:
        # A device that is not present lists no memories at all.
        is_abstract = isinstance(self._mesh, AbstractMesh)
        memories = [] if is_abstract else self._mesh.devices.flat[0].addressable_memories()
        kinds = [memory.kind for memory in memories]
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
        axis = BATCH if self._is_mapped else None
        update = Update(
            self.workload,
            self._optimizer,
            self._plan,
            microbatches,
            axis,
            self._shards,
            self._uses_adasum,
            scales_loss="float16" in self.conditions(batch).dtypes,
            has_custom_vjp=self.conditions(batch).has_custom_vjp,
        )
        inputs = state, batch, jnp.arange(size, dtype=jnp.int32)
        if axis:
            # Unchecked, nothing is summed across devices but what Update sums itself.
            specs = jax.P(), jax.P(BATCH), jax.P(BATCH)
            mapped = jax.shard_map(
                update, mesh=self._mesh, in_specs=specs, out_specs=jax.P(), check_vma=False
            )
            state, metrics = mapped(*inputs)
        else:
            state, metrics = self.within_mesh(lambda: update(*inputs))
        return state, metrics


def _shape_key(batch: Tree) -> object:
    leaves, structure = jax.tree.flatten(batch)
    return structure, *((np.shape(leaf), jnp.result_type(leaf)) for leaf in leaves)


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
    context_parallel: int = 1,
    expert_parallel: int = 1,
) -> TrainStep:
    """A train step for a workload under a plan.

    Args:
        workload: The model and its loss.
        optimizer: An Optax optimizer. It gets the loss as `value` if it needs that. It sees the
            tree that `from_model` was given, or else each layer's parameters as separate leaves.
        plan: A Plan, or the name of a built-in policy. If it has a `layout`, that takes the place
            of the defaults below.
        devices: A list of devices, or how many to use. By default, all.
        sharding: `dp`, `shard_map`, `fsdp`, `fsdp_tp` or `hsdp`, as in a config.
        tensor_parallel: For `fsdp_tp`, how many devices share each matmul.
        devices_per_host: For `hsdp`, how many share a copy of the weights. By default, a process's.
        context_parallel: How many devices share each sequence.
        expert_parallel: Among how many devices a layer's experts are spread.

    Raises:
        Unsupported: If the plan cannot run this model or optimizer exactly. What depends on the
            batch is raised by the first call.

    >>> from rematlab import make_workload
    >>> workload = make_workload("dummy", seq_len=8)
    >>> step = make_step(workload, optax.adamw(1e-3), "full", devices=1)
    >>> state, metrics = step(step.init(seed=0), workload.sample_batch(jax.random.key(1), 2))
    >>> float(metrics["weight"])
    16.0
    """
    chosen = as_plan(plan)
    found = device_list(chosen.layout.devices if chosen.layout and devices is None else devices)
    layout = Layout.parse(
        {
            "devices": len(found),
            "devices_per_host": devices_per_host,
            "sharding": sharding,
            "tensor_parallel": tensor_parallel,
            "context_parallel": context_parallel,
            "expert_parallel": expert_parallel,
        }
    )
    if chosen.layout:
        given = layout.model_dump(exclude_defaults=True) | {"devices": len(found)}
        layout = chosen.layout.agreeing_with({key: [value] for key, value in given.items()})
    if not layout.devices_per_host:
        own = sum(device.process_index == found[0].process_index for device in found)
        layout = layout.replace(devices_per_host=own)
    return TrainStep(
        workload, optimizer, chosen.replace(layout=None), make_mesh(found, layout), layout
    )
