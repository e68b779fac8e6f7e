"""Gets batches onto the devices ahead of the step. Each process makes only its own rows."""

import collections
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from rematlab.cells.workload_step import WorkloadStep
from rematlab.loop.data import Batch, Data
from rematlab.loop.vocabulary import check_vocabulary
from rematlab.spec.errors import InputError
from rematlab.spec.model import UserModel
from rematlab.workload import Tree

AHEAD = 2


def prefetched(make: Callable[[int], Tree], numbers: range) -> Iterator[Tree]:
    """`make` for each number, run a little ahead in a thread."""
    with ThreadPoolExecutor(1) as pool:
        waiting: collections.deque[Any] = collections.deque()
        for number in numbers:
            waiting.append(pool.submit(make, number))
            if len(waiting) > AHEAD:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)


class Feed:
    """Batches in the step's shapes. Without data they are the workload's own samples."""

    def __init__(self, step: WorkloadStep, data: Data | None, seed: int) -> None:
        size, self._sharding = step.cell.batch_size, step.train_step.batch_sharding
        self._data, self._shapes = data, step.batch_shapes(size)
        parts = self._sharding.addressable_devices_indices_map((size,)).values()
        own = [range(size)[part[0]] for part in parts if part]
        self._rows = range(min(rows.start for rows in own), max(rows.stop for rows in own))
        sample: Any = step.workload.sample_batch
        self._sample = jax.jit(
            lambda count: sample(jax.random.fold_in(jax.random.key(np.uint32(seed)), count), size),
            out_shardings=self._sharding,
        )
        if data:
            given = {key: value.shape for key, value in data.train_rows(0, range(1))[0].items()}
            shapes = self._shapes.items() if isinstance(self._shapes, dict) else [("", None)]
            if any(like is None or given.get(key) != like.shape[1:] for key, like in shapes):
                raise InputError(
                    f"data: text gives the model {', '.join(given)}, each of seq_len, and its "
                    "sample_batch has other entries. Use a model of text, or `data: synthetic`"
                )
            if isinstance(step.cell.model, UserModel):
                check_vocabulary(step.traced.jaxpr.jaxpr, self._shapes, data.largest_id)

    def _placed(self, examples: Sequence[Batch]) -> Tree:
        return {
            key: jax.make_array_from_process_local_data(
                self._sharding,
                np.stack([one[key] for one in examples]).astype(like.dtype),
                like.shape,
            )
            for key, like in self._shapes.items()
        }

    def train(self, steps: range) -> Iterator[Tree]:
        """The batch of each step."""
        if (data := self._data) is None:
            # These are made on the devices, where all ranks must start work in the same order.
            return (self._sample(np.uint32(step)) for step in steps)
        return prefetched(lambda step: self._placed(data.train_rows(step, self._rows)), steps)

    def evaluation(self, name: str) -> Iterator[Tree]:
        """The batches of an evaluation set."""
        assert self._data
        for number in range(self._data.eval_batches(name)):
            yield self._placed(self._data.eval_rows(name, number, self._rows))
