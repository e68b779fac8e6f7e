"""Compiles a cell's step, and counts its work."""

import gc
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax

from rematlab import ranks
from rematlab.cells.analysis import PlainSteps, analyse
from rematlab.cells.cell_step import Model
from rematlab.cells.steps import model_of, step_of
from rematlab.measure import prebuilt
from rematlab.measure.compile_cache import use_cache
from rematlab.measure.supervisor import COMPILE_ONLY
from rematlab.planner.maxtext import flags_if_any
from rematlab.results import files, schema
from rematlab.results.store import write_record
from rematlab.runtime.files import write_text
from rematlab.spec.cell import Cell
from rematlab.spec.errors import Unsupported
from rematlab.spec.values import Row


def run(records: list[Path], cache: Path) -> Iterator[list[Row]]:
    """For each cell one row, with all that needs no device. It writes the cell's other tables."""
    cell = files.read_cell(records[0].parent)
    _refuse_unlike_devices(cell)
    # One model for all, so that what was traced of it is used again.
    model = model_of(cell)
    plain_steps: PlainSteps = {}
    for index, record in enumerate(records):
        if index:
            gc.collect()
        yield _compiled(record.parent, model, plain_steps, cache)


def _refuse_unlike_devices(cell: Cell) -> None:
    """One program is compiled for all of a cell's devices, and its row names one kind."""
    devices = [] if cell.target else jax.devices()[: cell.devices]
    if len(kinds := sorted({device.device_kind for device in devices})) > 1:
        raise Unsupported(
            f"devices: these {cell.devices} are of unlike kinds: {', '.join(kinds)}. "
            "Choose one kind, as with CUDA_VISIBLE_DEVICES"
        )


def _can_prebuild(cell: Cell) -> bool:
    """Whether it will run, and in one process: each rank has programs of its own."""
    return COMPILE_ONLY not in os.environ and not cell.target and cell.hosts == 1


def _compiled(folder: Path, model: Model, plain_steps: PlainSteps, cache: Path) -> list[Row]:
    cell = files.read_cell(folder)
    # An `auto` cell that is tried again may have another plan by now.
    prebuilt.discard(cache, folder)
    # An empty cache makes compile_s a cold time; moving its entries spares the later stages.
    with tempfile.TemporaryDirectory(dir=cache) as empty:
        use_cache(empty)
        step = step_of(cell, model)
        analysis = analyse(step, plain_steps)
        fits = analysis.row["status"] in schema.FITS
        if fits and _can_prebuild(cell) and (makers := step.input_makers()):
            # Only now: a program that was loaded from JAX's cache cannot be saved again.
            prebuilt.save(prebuilt.path_of(cache, folder), *makers, step.compiled.runnable())
        for entry in Path(empty).iterdir():
            entry.replace(cache / entry.name)
    if ranks.is_first():
        write_record(folder / files.RESIDUALS, analysis.residuals, schema.RESIDUALS)
        write_record(folder / files.TIMELINE, analysis.timeline, schema.TIMELINE)
        write_text(folder / files.JAXPR, f"{analysis.jaxpr}\n")
    return [analysis.row | {"maxtext_flags": flags_if_any(cell)}]
