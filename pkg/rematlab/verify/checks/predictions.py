"""What rematlab says of a cell on this device, to someone who does not have the device."""

import contextlib

from rematlab.analysis.absent import require_compiler
from rematlab.cells.estimate.row import estimated_row
from rematlab.cells.workload_step import WorkloadStep
from rematlab.spec.cell import Cell
from rematlab.spec.errors import Unsupported
from rematlab.spec.target import Target
from rematlab.spec.units import format_bytes
from rematlab.spec.yaml_text import parse_yaml
from rematlab.verify.checks.entry import known_name, target_of
from rematlab.verify.items import PASSED, RATES, Record, Skip, Workspace, judged
from rematlab.verify.sizes import cells_for


def _calibrated(workspace: Workspace) -> Target:
    """The entry with the measured rates, read as a config reads it."""
    return target_of(parse_yaml(workspace.needed(RATES)["target_entry"]))


def _target(workspace: Workspace) -> Target:
    """The built-in target for the device; for an unknown one, the entry."""
    name = known_name(workspace.needed_device())
    return target_of(name) if name else _calibrated(workspace)


def _smallest_slice(target: Target) -> int:
    """The fewest devices that can be predicted for. Some TPUs do not come singly."""
    for devices in range(1, target.chip.devices_per_host):
        with contextlib.suppress(Unsupported):
            target.topology(devices)
            return devices
    return target.chip.devices_per_host


def on_target(cell: Cell, target: Target) -> Cell:
    """The cell on the target's smallest slice, each of whose devices does what ours does."""
    devices = _smallest_slice(target)
    return cell.replace(
        target=target, devices=devices, sharding="dp", batch_size=devices * cell.batch_size
    )


def estimate(workspace: Workspace, name: str) -> Record:
    """Memory and time without a compiler."""
    cell, target = cells_for(workspace.needed_device())[name], _target(workspace)
    row = estimated_row(on_target(cell, target))
    figures = {key: row.get(key) for key in ("estimated_peak_bytes", "estimated_step_s")}
    if workspace.read(RATES)["status"] == PASSED:
        calibrated = _calibrated(workspace)
        again = row if calibrated == target else estimated_row(on_target(cell, calibrated))
        figures["calibrated_step_s"] = again.get("estimated_step_s")
    setting = {"target": target.name, "target_devices": _smallest_slice(target)}
    return judged(True, f"estimated for {target.name}", **setting, **figures)


def compile_for_target(workspace: Workspace, name: str) -> Record:
    """Memory by the target's compiler, which is told of the device and does not see it."""
    device = workspace.needed_device()
    if device.is_cpu:
        raise Skip("only an accelerator can be compiled for when absent")
    if device.platform == "gpu" and not device.capability:
        raise Skip("of GPUs, only NVIDIA's can be compiled for when absent")
    target = _target(workspace)
    try:
        require_compiler(target)
        step = WorkloadStep(on_target(cells_for(device)[name], target))
    except Unsupported as error:
        raise Skip(str(error)) from None
    peak = step.compiled.peak_bytes
    detail = f"{format_bytes(peak)} for {target.name}"
    return judged(True, detail, target=target.name, target_peak_bytes=peak)
