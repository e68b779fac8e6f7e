"""Hardware that can be compiled for without being present."""

from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, Field

from rematlab.spec.errors import InputError, Unsupported, located, quote, unknown
from rematlab.spec.units import parse_bytes
from rematlab.spec.values import Name, Value, between, one_of

LOCAL = "local"


class Chip(NamedTuple):
    """A kind of device. The fields from `memory` on are those of a Target."""

    platform: str
    kind: str
    memory: int
    tflops: float
    memory_bandwidth: float
    link_bandwidth: float
    network_bandwidth: float
    host_bandwidth: float
    devices_per_host: int


# docs/targets.md has the sources. `kind` is what JAX calls the device.
CHIPS = {
    "a100-40gb": Chip(
        "gpu", "NVIDIA A100-SXM4-40GB", 42298834944, 312, 1555e9, 3e11, 25e9, 25e9, 8
    ),
    "a100-80gb": Chip(
        "gpu", "NVIDIA A100-SXM4-80GB", 85100068864, 312, 2039e9, 3e11, 25e9, 25e9, 8
    ),
    "h100": Chip("gpu", "NVIDIA H100 80GB HBM3", 84942979072, 989, 3352e9, 45e10, 50e9, 50e9, 8),
    "h200": Chip("gpu", "NVIDIA H200", int(139.7 * 2**30), 989, 4800e9, 45e10, 50e9, 50e9, 8),
    "b200": Chip("gpu", "NVIDIA B200", 191502876672, 2250, 7672e9, 9e11, 50e9, 50e9, 8),
    "tpu-v4": Chip("tpu", "TPU v4", int(30.75 * 2**30), 275, 1200e9, 27e10, 27e10, 15e9, 4),
    "tpu-v5e": Chip("tpu", "TPU v5 lite", int(15.75 * 2**30), 197, 810e9, 2e11, 2e11, 15e9, 8),
    "tpu-v5p": Chip("tpu", "TPU v5", int(95.73 * 2**30), 459, 2800e9, 6e11, 6e11, 15e9, 4),
    "tpu-v6e": Chip("tpu", "TPU v6 lite", int(31.24 * 2**30), 918, 1600e9, 4e11, 4e11, 32e9, 8),
}
TARGETS = (LOCAL, *CHIPS)

_FLAT_SLICES = {1: "1x1", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16"}
_SMALL_CUBES = {4: "2x2x1", 8: "2x2x2", 16: "2x2x4", 32: "2x4x4"}


def _rate(value: Any) -> int:
    return parse_bytes(str(value).strip().lower().removesuffix("/s"))


Bandwidth = Annotated[int, Field(gt=0, lt=2**62), BeforeValidator(_rate)]


class Target(Value):
    """A device, and the links between devices. Bandwidths are per device and per direction.

    Attributes:
        base: The chip whose compiler is used.
        tflops: The peak for dense 16-bit matmuls.
        link_bandwidth: To other devices of the host.
        network_bandwidth: To other hosts.
        host_bandwidth: To the host's memory.
    """

    name: Name
    base: Annotated[str, one_of("target", *CHIPS)]
    memory: Annotated[int, Field(ge=2**20, lt=2**62), BeforeValidator(parse_bytes)]
    tflops: Annotated[float, Field(gt=0, le=1e6)]
    memory_bandwidth: Bandwidth
    link_bandwidth: Bandwidth
    network_bandwidth: Bandwidth
    host_bandwidth: Bandwidth
    devices_per_host: Annotated[int, between(1, 4096)]

    @property
    def platform(self) -> str:
        """gpu or tpu."""
        return CHIPS[self.base].platform

    @property
    def device_kind(self) -> str:
        """What JAX calls the chip."""
        return CHIPS[self.base].kind

    def topology(self, devices: int, per_host: int | None = None) -> str:
        """The compiler's name for so many devices, if the hardware comes in that size."""
        if self.platform == "gpu":
            per_host = min(per_host or self.devices_per_host, devices)
            if devices % per_host:
                raise Unsupported(
                    f"devices: {devices} is no whole number of hosts of {per_host}. "
                    "Use a multiple, or set devices_per_host"
                )
            return f"1x{devices // per_host}x{per_host}"
        chip = self.base.removeprefix("tpu-")
        if chip.endswith("e"):
            shapes, more = _FLAT_SLICES | {256: "16x16"}, ""
        else:
            shapes, more = _SMALL_CUBES, " or a multiple of 64"
            if devices % 64 == 0:
                return f"{chip}:{_cubes(devices // 64)}"
        if devices not in shapes:
            sizes = ", ".join(map(str, shapes))
            raise Unsupported(f"devices: {self.base} has no slice of {devices}. Use {sizes}{more}")
        return f"{chip}:{shapes[devices]}"


def _cubes(count: int) -> str:
    """The most compact arrangement of so many 4x4x4 cubes."""
    sides = range(1, count + 1)
    shapes = [(a, b, count // (a * b)) for a in sides for b in sides if count % (a * b) == 0]
    return "x".join(str(4 * side) for side in sorted(min(shapes, key=sum)))


def resolve_target(entry: Any) -> Target | None:
    """`local`, a chip's name, or `{name, base, ...}` with the figures that differ from the base."""
    if isinstance(entry, Target | None):
        return entry
    if not isinstance(entry, dict):
        name = str(entry).strip().lower()
        if name not in TARGETS:
            raise unknown("target", entry, TARGETS)
        return None if name == LOCAL else resolve_target({"name": name, "base": name})
    if "name" not in entry or "base" not in entry or str(entry["name"]).lower() == LOCAL:
        raise InputError(
            f"{quote(entry)} needs a name of its own and a base. "
            "Write {name: mine, base: h100, memory: 94GB}"
        )
    base = str(entry["base"]).strip().lower()
    with located("base"):
        if base not in CHIPS:
            raise unknown("target", entry["base"], CHIPS)
    chip = CHIPS[base]
    target = Target.parse(dict(zip(chip._fields[2:], chip[2:], strict=True)) | entry)
    if chip.platform == "tpu" and target.memory > chip.memory:
        raise InputError(f"memory: the compiler for {base} allows no more than it has. Lower it")
    return target
