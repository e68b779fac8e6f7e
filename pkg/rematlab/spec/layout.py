"""A Layout: how many devices a step runs on, and what each of them holds."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, NamedTuple, Self

from rematlab.spec.errors import InputError, Unsupported
from rematlab.spec.units import count_of
from rematlab.spec.values import NULLABLE, Value, between, one_of

MAX_DEVICES = 4096
DeviceCount = Annotated[int, between(1, MAX_DEVICES)]

# The axes of the mesh, from the outermost to the one along which devices are neighbours.
REPLICA, DATA, EXPERT, CONTEXT, TENSOR = "replica", "data", "expert", "context", "tensor"
BATCH = (REPLICA, DATA, EXPERT)
"""The axes that split the examples."""
PARALLEL_KEYS = ("tensor_parallel", "context_parallel", "expert_parallel")


class Preset(NamedTuple):
    """What a value of `sharding` means.

    Attributes:
        is_fsdp: Weights and optimizer state are split, and gathered where they are used.
        copies_by_host: Each host has a whole copy of them.
        splits_matmuls: It takes a `tensor_parallel`.
        is_mapped: The step is one `shard_map`, and the compiler places no collective.
    """

    is_fsdp: bool = False
    copies_by_host: bool = False
    splits_matmuls: bool = False
    is_mapped: bool = False


PRESETS = {
    "dp": Preset(),
    "shard_map": Preset(is_mapped=True),
    "fsdp": Preset(is_fsdp=True),
    "fsdp_tp": Preset(is_fsdp=True, splits_matmuls=True),
    "hsdp": Preset(is_fsdp=True, copies_by_host=True),
}
SHARDINGS = tuple(PRESETS)


class Layout(Value):
    """Its fields are the settings of the same names."""

    devices: DeviceCount = 1
    devices_per_host: Annotated[DeviceCount | None, NULLABLE] = None
    sharding: Annotated[str, one_of("sharding", *SHARDINGS)] = "dp"
    tensor_parallel: DeviceCount = 1
    context_parallel: DeviceCount = 1
    expert_parallel: DeviceCount = 1

    @property
    def preset(self) -> Preset:
        """The meaning of `sharding`."""
        return PRESETS[self.sharding]

    @property
    def per_host(self) -> int:
        """How many of the devices share a host."""
        return min(self.devices_per_host or self.devices, self.devices)

    @property
    def group(self) -> int:
        """How many devices exchange activations within a layer."""
        return self.expert_parallel * self.context_parallel * self.tensor_parallel

    @property
    def batch_shards(self) -> int:
        """Into how many parts the batch is split."""
        return max(self.devices // (self.tensor_parallel * self.context_parallel), 1)

    @property
    def splits_weights(self) -> bool:
        """Whether each device stores only a part of the weights."""
        return self.devices > 1 and (self.preset.is_fsdp or self.expert_parallel > 1)

    @property
    def weight_shards(self) -> int:
        """Among how many devices one copy of the state is split, at most."""
        if not self.preset.is_fsdp:
            return self.expert_parallel
        return self.per_host if self.preset.copies_by_host else self.devices

    def mesh_shape(self) -> dict[str, int]:
        """The size of each axis. Raises Unsupported if the settings do not go together."""
        parallel = {key: size for key in PARALLEL_KEYS if (size := getattr(self, key)) > 1}
        if self.tensor_parallel > 1 and not self.preset.splits_matmuls:
            raise InputError(
                f"tensor_parallel: {self.tensor_parallel} needs the sharding fsdp_tp. Use that"
            )
        if parallel and self.preset.is_mapped:
            raise Unsupported(f"{', '.join(parallel)}: shard_map splits only the batch. Use dp")
        one_copy = self.per_host if self.preset.copies_by_host else self.devices
        if self.devices % one_copy:
            raise Unsupported(
                f"devices_per_host: {one_copy} does not divide {self.devices} devices. "
                "Use a divisor"
            )
        if one_copy % self.group:
            raise Unsupported(
                f"{' × '.join(parallel)}: {self.group} does not divide {one_copy} devices"
                f"{' on a host' if one_copy < self.devices else ''}. Use a divisor"
            )
        return {
            REPLICA: self.devices // one_copy,
            DATA: one_copy // self.group,
            EXPERT: self.expert_parallel,
            CONTEXT: self.context_parallel,
            TENSOR: self.tensor_parallel,
        }

    def reach(self, axes: Collection[str]) -> int:
        """Over how many neighbouring devices a group along these axes is spread."""
        shape = self.mesh_shape()
        outermost = min((list(shape).index(axis) for axis in axes), default=len(shape))
        return math.prod(list(shape.values())[outermost:])

    def agreeing_with(self, settings: Mapping[str, Sequence[object]]) -> Self:
        """A plan's layout, given the values that a user allows for some settings.

        Only `devices_per_host` may differ, since a plan can be run on other hosts.
        """
        for key, values in settings.items():
            if key != "devices_per_host" and getattr(self, key) not in values:
                raise InputError(
                    f"{key}: the plan was made for {self.describe()}. Remove this setting, or "
                    "the plan's `layout`"
                )
        hosts = settings.get("devices_per_host")
        return self.replace(devices_per_host=hosts[0]) if hosts else self

    def describe(self) -> str:
        """The layout in a few words."""
        parts = [f"{key} {size}" for key in PARALLEL_KEYS if (size := getattr(self, key)) > 1]
        sharding = [self.sharding] if self.devices > 1 else []
        return ", ".join([count_of(self.devices, "device"), *sharding, *parts])
