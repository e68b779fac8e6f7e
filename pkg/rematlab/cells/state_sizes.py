"""How many parameters a Workload has, and the bytes of its state on one device."""

import math
from typing import TYPE_CHECKING

import jax

from rematlab.models.frozen import CHOICE_BIAS, weight_sizes
from rematlab.remat.trees import floats, sum_dtype
from rematlab.spec.model import Model, ModelSpec
from rematlab.spec.plan import Plan
from rematlab.spec.values import Row
from rematlab.train.update import microbatch_count
from rematlab.workload import Tree

if TYPE_CHECKING:
    from rematlab.cells.workload_step import WorkloadStep


def parameter_counts(model: Model, params: Tree) -> Row:
    """The columns `params`, `active_params` and `trained_params`, from the parameters' shapes."""
    sizes = weight_sizes(params)
    total, unused = sum(sizes.values()), 0
    if isinstance(model, ModelSpec) and model.experts and model.experts_per_token:
        # No gradient moves it, and published counts leave it out.
        total -= sum(size for names, size in sizes.items() if CHOICE_BIAS in names)
        routed = sum(size for names, size in sizes.items() if "experts" in names)
        unused = routed // model.experts * (model.experts - model.experts_per_token)
    trained = sum(leaf.size for leaf in jax.tree.leaves(floats(params)))
    return {"params": total, "active_params": total - unused, "trained_params": trained}


def _shard_bytes(tree: Tree) -> int:
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def state_row(step: "WorkloadStep", plan: Plan | None = None) -> Row:
    """The number of parameters, and the bytes on one device that follow from it."""
    plan, state = plan or step.cell.plan, step.train_step.state_shapes
    depths = [stack.layers for stack in step.workload.stacks]

    def size(tree: Tree, one_layer: bool) -> int:
        if not one_layer:
            return _shard_bytes(tree)
        layers = (_shard_bytes(stack) // n for stack, n in zip(tree["stacks"], depths, strict=True))
        return _shard_bytes(tree["outer"]) + max(layers)

    gradient = floats(state.params)
    if microbatch_count(plan, step.cell.batch_size // step.cell.batch_shards) > 1:
        gradient = jax.tree.map(lambda x: x.update(dtype=sum_dtype(x.dtype)), gradient)
    return {
        "layers": sum(depths),
        **parameter_counts(step.cell.model, state.params),
        "param_bytes": size(state.params, plan.streamed),
        "optimizer_bytes": size(state.opt_state, plan.streamed),
        "gradient_bytes": size(gradient, plan.updates_in_backward),
    }


def streamed_bytes(step: "WorkloadStep") -> int:
    """What `streamed` keeps on the host for one device: the layers' weights and optimizer state."""
    state = step.train_step.state_shapes
    return _shard_bytes([state.params["stacks"], state.opt_state["stacks"]])
