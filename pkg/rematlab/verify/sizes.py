"""The suite's cells, sized to a device."""

import math
from pathlib import Path
from typing import Any, NamedTuple

from rematlab.spec.catalog import resolve_model, resolve_policy
from rematlab.spec.cell import Cell


class Device(NamedTuple):
    """The first of the devices that JAX found.

    Attributes:
        kind: What JAX calls it.
        devices: How many this host has.
        capability: CUDA's compute capability, such as 8.9; 0 for all but an NVIDIA card.
        capacity_bytes: What JAX may allocate on it.
    """

    platform: str
    kind: str
    devices: int
    capability: float
    capacity_bytes: int
    host_memory_bytes: int

    @property
    def is_cpu(self) -> bool:
        """Whether the small version runs."""
        return self.platform == "cpu"

    @property
    def dtype(self) -> str:
        """The one that its matmuls are fastest in."""
        if self.is_cpu:
            return "float32"
        return "float16" if 0 < self.capability < 8 else "bfloat16"


# A scenario's cells share a process, and an accelerator's peak of memory cannot be reset. So each
# plan here needs more memory than the one before it.
SCENARIOS: dict[str, list[str | dict[str, Any]]] = {
    "short": ["full", "save_qkv_proj", "save_dot_except_mlpwi", "none"],
    "host": ["streamed", "fused_update", "minimal_offloaded", "minimal"],
    "long": [
        {"name": "fused_chunked", "fused_update": True, "loss_chunks": 4},
        "full",
        {"name": "save_context", "save": ["context"]},
        "none",
    ],
}
ON_CPU = ("short/full", "short/none")

LAYERS = 6
SHORT_LENGTH = 2048
# Every size of the model, and the tokens of a step, are multiples of the width. So memory grows as
# its square, by these factors: for the largest cell, and for the most that a cell pins.
PEAK_BYTES_PER_SQUARE = 3200
PINNED_BYTES_PER_SQUARE = 1150
# With fewer, a float16 step has its peak in the update, where all policies need the same.
TOKENS_PER_WIDTH = 8
LONG_BATCH_SIZE = 2
WIDTH_STEP, MAX_WIDTH = 512, 6144
CAPACITY_SHARE = 0.7
# Pinning takes about a second for each few GB, and the allocator may round a request up twofold.
HOST_SHARE, MAX_PINNED_BYTES = 1 / 8, 2**32


def llama(width: int, layers: int, head_dim: int) -> dict[str, Any]:
    """A config's entry for a model with the proportions of Llama 3's layers."""
    heads = width // head_dim
    return {
        **{"name": f"llama {layers}x{width}", "base": "llama3_8b", "layers": layers},
        **{"width": width, "mlp": width * 7 // 2, "vocab": 8 * width},
        **{"heads": heads, "kv_heads": max(heads // 4, 1)},
    }


def cell_of(model: dict[str, Any], policy: str | dict[str, Any], **settings: object) -> Cell:
    """A cell on one device, from a config's entries."""
    parts = {"model": resolve_model(model), "plan": resolve_policy(policy, Path())}
    return Cell.parse(parts | {"optimizer": "adamw"} | settings)


def _width(room_bytes: float, bytes_per_square: int) -> int:
    steps = int(math.sqrt(room_bytes / bytes_per_square)) // WIDTH_STEP
    return min(max(steps, 1) * WIDTH_STEP, MAX_WIDTH)


def _shape(device: Device, scenario: str) -> tuple[dict[str, Any], int, int]:
    """A scenario's model, batch size and sequence length."""
    if device.is_cpu:
        return llama(128, 4, 32), 16, 128
    width = _width(CAPACITY_SHARE * device.capacity_bytes, PEAK_BYTES_PER_SQUARE)
    if scenario == "host":
        pinned_bytes = min(HOST_SHARE * device.host_memory_bytes, MAX_PINNED_BYTES)
        width = min(width, _width(pinned_bytes, PINNED_BYTES_PER_SQUARE))
    tokens = TOKENS_PER_WIDTH * width
    length = tokens // LONG_BATCH_SIZE if scenario == "long" else SHORT_LENGTH
    return llama(width, LAYERS, 128), tokens // length, length


def cells_for(device: Device) -> dict[str, Cell]:
    """By names such as `short/full`, in the order in which they run."""
    cells = {}
    for scenario, policies in SCENARIOS.items():
        model, batch_size, seq_len = _shape(device, scenario)
        # A fused update is refused in float16, and the host's cells are there to compare two.
        dtype = "float32" if (scenario, device.dtype) == ("host", "float16") else device.dtype
        for policy in policies:
            cell = cell_of(model, policy, batch_size=batch_size, seq_len=seq_len, dtype=dtype)
            if dtype == "float16":
                cell = cell.replace(plan=cell.plan.replace(fused_update=False))
            cells[f"{scenario}/{cell.plan.name}"] = cell
    return {name: cells[name] for name in ON_CPU} if device.is_cpu else cells
