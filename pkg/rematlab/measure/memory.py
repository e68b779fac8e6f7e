"""The memory that a step really takes."""

import ctypes
import gc
import platform
import re
from collections.abc import Sequence
from pathlib import Path

import jax

from rematlab import ranks
from rematlab.spec.cell import Cell
from rematlab.turns import Runnable
from rematlab.workload import Tree

_PROCESS = Path("/proc/self")


def _resident_bytes(field: str) -> int:
    match = re.search(rf"{field}:\s*(\d+) kB", (_PROCESS / "status").read_text())
    assert match
    return int(match[1]) * 1024


def _release_freed_memory() -> None:
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def measured_peak_bytes(cell: Cell, ready: Runnable) -> int | None:
    """Peak bytes per device over one step: the largest of any rank."""
    return int(ranks.largest(_own_peak_bytes(cell, ready) or 0)) or None


def _finished(*trees: Tree) -> list[jax.Array]:
    """The arrays that a step left in its results and arguments, once it has ended."""
    arrays = (leaf for leaf in jax.tree.leaves(trees) if isinstance(leaf, jax.Array))
    return jax.block_until_ready([array for array in arrays if not array.is_deleted()])


def highest_bytes_so_far(device: jax.Device) -> int:
    """The allocator's peak since the process started; 0 if it does not tell."""
    stats = device.memory_stats() or {}
    # A TPU reserves a program's temporaries apart from the arrays that are in use.
    reserved = stats.get("peak_bytes_reserved", 0) if device.platform == "tpu" else 0
    return stats.get("peak_bytes_in_use", 0) + reserved


def _allocator_peak_bytes(devices: Sequence[jax.Device], ready: Runnable) -> int | None:
    """The fullest accelerator's peak over a step; None if that is hidden by an earlier peak."""
    inputs = ready.inputs()
    # A GPU's autotuner may have taken more than the step does, and so may a model's own `init`.
    before = list(map(highest_bytes_so_far, devices))
    _finished(ready.step(*inputs), inputs)
    after = list(map(highest_bytes_so_far, devices))
    return max(after) if all(new > old for old, new in zip(before, after, strict=True)) else None


def _own_peak_bytes(cell: Cell, ready: Runnable) -> int | None:
    """Peak bytes per device over a step, or None if this system does not tell.

    An accelerator's peak cannot be reset, so this must be the first thing that a process runs.
    """
    step, devices = ready.step, jax.local_devices()[: cell.devices]
    if devices[0].platform != "cpu":
        return _allocator_peak_bytes(devices, ready)
    if not ready.is_compiled:
        # The first call compiles, which takes memory too.
        inputs = ready.inputs()
        _finished(step(*inputs), inputs)
        del inputs
    inputs = ready.inputs()

    # The CPU has no allocator statistics: take the process's high-water mark during the step, less
    # what the process holds once state and batch are gone.
    _release_freed_memory()
    try:
        (_PROCESS / "clear_refs").write_text("5")
    except OSError:
        return None
    arrays = _finished(step(*inputs), inputs)
    high = _resident_bytes("VmHWM")
    for array in arrays:
        array.delete()
    del inputs, arrays
    _release_freed_memory()
    return (high - _resident_bytes("VmRSS")) // len(devices)
