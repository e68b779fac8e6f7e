"""A cell's train step, with the shapes and the data to run it on."""

from typing import Any

import jax
import optax

from rematlab.models.build import workload_of
from rematlab.spec.cell import Cell
from rematlab.train.mesh import shard_batch
from rematlab.train.optimizer import optimizer_of
from rematlab.train.state import TrainState
from rematlab.train.step import make_step
from rematlab.workload import Tree


def tree_bytes(tree: Tree) -> int:
    """The size of all leaves, which may be shapes alone."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def peak_bytes(stats: Any, memory: str = "") -> int:
    """Bytes on one device while the step runs; with `memory="host_"`, on its host."""
    # The compiler's own peak field leaves out temporaries on CPU.
    argument, output, alias, temp = (
        getattr(stats, f"{memory}{part}_size_in_bytes")
        for part in ("argument", "output", "alias", "temp")
    )
    return argument + output - alias + temp


class Program:
    """Allocates nothing until `inputs` is called."""

    def __init__(self, cell: Cell, optimizer: optax.GradientTransformation | None = None) -> None:
        self.cell = cell
        self.workload = workload_of(cell)
        self.step = make_step(
            self.workload,
            optimizer or optimizer_of(cell),
            cell.plan,
            devices=cell.devices,
            sharding=cell.sharding,
        )
        self.traced = self.step.trace(self.batch_shapes(cell.batch_size))
        self.state_shapes: TrainState = self.traced.out_info[0]

    def batch_shapes(self, batch_size: int) -> Tree:
        """The shapes of a batch of this size."""
        return jax.eval_shape(lambda: self._sample(batch_size))

    def inputs(self) -> tuple[TrainState, Tree]:
        """A state and a batch on the devices, ready for the compiled step. Always the same ones."""
        state = self.step.init().replace(tx=None)
        # Made on the CPU, so that a global batch never has to fit on one accelerator.
        with jax.default_device(_host_device()):
            batch = jax.jit(self._sample, static_argnums=0)(self.cell.batch_size)
        return jax.block_until_ready((state, shard_batch(batch, self.cell.devices)))

    def _sample(self, batch_size: int) -> Tree:
        assert self.workload.sample_batch is not None
        return self.workload.sample_batch(jax.random.key(1), batch_size)


def _host_device() -> Any:
    try:
        return jax.devices("cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out.
        return jax.devices()[0]
