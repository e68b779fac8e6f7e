"""What each job asks for: a share of this host, or nodes, GPUs, memory and time of a cluster."""

import math
from pathlib import Path
from typing import Any

from rematlab.measure.stage_table import STAGES
from rematlab.results import schema
from rematlab.results.store import read_rows
from rematlab.runtime import host
from rematlab.runtime.files import names_in
from rematlab.spec.cell import Cell
from rematlab.spec.config import Options
from rematlab.spec.errors import InputError
from rematlab.spec.model import ModelSpec
from rematlab.spec.values import Row

# The units of the resource `host_share` that one host has.
WHOLE_HOST = 1000
PROCESS_BYTES = 2**30
START_MINUTES = 5
COMPILE_MINUTES = 15
# Slow enough for any device of its kind, since this only bounds a job's time.
SLOW_FLOPS = {"cpu": 1e10, "gpu": 5e12, "tpu": 5e12}
GROUPED_AT_ONCE = 4
CLUSTER_RESOURCES = (
    *("host_share", "mem_mb", "runtime", "nodes", "tasks", "mpi", "gres", "tasks_per_gpu"),
    *("slurm_extra", "hosts", "last_try"),
)


def _plain_step_bytes(cell: Cell) -> float:
    """A generous bound on a gradient check on the CPU."""
    length, model = cell.seq_len or 1, cell.model
    if not isinstance(model, ModelSpec):
        return math.inf
    if model.family == "matmul_chain":
        length = model.width
    inner = 30 * model.width + 8 * (model.mlp or 0) + 4 * (model.heads or 0) * length
    weights = 4 * model.width**2 + 2 * model.width * (model.mlp or 0)
    values = cell.batch_size * length * inner + 8 * cell.devices * weights
    logits = 4 * (model.vocab or 0) * (cell.batch_size * length + 4 * cell.devices * model.width)
    return 4 * (model.layers * values + logits)


def _compiler_bytes(stage: str, cell: Cell) -> int:
    """A search for the device count runs two compiles at once."""
    return 4 * PROCESS_BYTES * (2 if stage == "plan" and cell.chooses_devices else 1)


class Host:
    """The machine that Snakemake runs on, when it runs the jobs too."""

    def __init__(self) -> None:
        self._memory_bytes = 0.75 * host.memory_bytes()
        self._gpus = len(host.visible_gpus())
        self._accelerator = host.has_accelerator()

    def share(self, stage: str, cell: Cell) -> int:
        """Timed work takes it all. Other work takes its part of the memory and of the GPUs."""
        if cell.target:
            part = _compiler_bytes(stage, cell) / self._memory_bytes
        elif STAGES[stage].needs_host_alone(cell):
            part = 1
        elif self._accelerator:
            part = cell.devices / self._gpus if self._gpus else 1
        else:
            extra_bytes = _plain_step_bytes(cell) if stage == "check" else PROCESS_BYTES
            part = (cell.hosts * PROCESS_BYTES + extra_bytes) / self._memory_bytes
        return max(int(WHOLE_HOST * min(part, 1)), 1)


class Cluster:
    """Requests to a scheduler. They know nothing of the host that submits them."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._known: dict[Path, Row] = {}

    def is_small(self, cell: Cell) -> bool:
        """Whether the cell compiles without GPUs, on one node, and so can share a job."""
        return bool(cell.target) or not (self._options.cluster_gpus or cell.hosts > 1)

    def _record(self, path: Path) -> Row:
        if path not in self._known and path.name in names_in(path.parent):
            try:
                self._known[path] = read_rows(path)[0]
            except InputError:
                return {}
        return self._known.get(path, {})

    def request(
        self, stage: str, cell: Cell, earlier: list[Path], attempt: int, is_last: bool
    ) -> dict[str, Any]:
        """Snakemake's resources for a job, given the records of the cell's earlier stages."""
        row = {key: value for path in earlier for key, value in self._record(path).items()}
        skipped = row.get("status", "ok") not in schema.FITS
        here = not (cell.target or skipped)
        gpus = cell.per_host if here and self._options.cluster_gpus else 0
        nodes = cell.hosts if here else 1
        size_bytes = _compiler_bytes(stage, cell)
        minutes = COMPILE_MINUTES * (4 if stage == "plan" else 1)
        if skipped:
            size_bytes, minutes = PROCESS_BYTES, START_MINUTES
        elif stage == "estimate" and not cell.needs_search:
            minutes = START_MINUTES
        elif "compile_s" in row and here:
            step_s = row.get("executed_flops", 0) / cell.devices / SLOW_FLOPS[row["platform"]]
            minutes = math.ceil(START_MINUTES + (6 * row["compile_s"] + 12 * step_s) / 60)
            on_host = row["peak_bytes"] * 4 if row["platform"] == "cpu" else row["host_bytes"]
            # A check holds both gradients on the host, whole.
            both = (
                16 * row["params"] if "params" in row else 4 * cell.devices * row["argument_bytes"]
            )
            size_bytes += cell.per_host * on_host + (both if stage == "check" else 0)
        # The last try outlasts `timeout_s`, so that a slow cell ends as a row and not as a failure.
        longest = math.ceil(self._options.timeout_s / 60) + START_MINUTES
        growth, spans = 2 ** (attempt - 1), nodes > 1
        alone = here and self._options.exclusive and STAGES[stage].is_timed
        return {
            "host_share": WHOLE_HOST // GROUPED_AT_ONCE,
            "mem_mb": math.ceil(size_bytes * growth / 2**20),
            "runtime": longest if is_last and not skipped else min(minutes * growth, longest),
            "nodes": nodes if spans else None,
            "tasks": nodes if spans else None,
            # As text, which Snakemake does not add up over a group.
            "hosts": f"{nodes} ",
            "mpi": "srun" if spans else "",
            "gres": f"gpu:{gpus}" if gpus else "",
            "tasks_per_gpu": 0,
            "cores": self._options.cluster_cores if here and (gpus or stage != "compile") else 1,
            "slurm_extra": "--exclusive" if alone else "",
            "last_try": int(is_last),
        }

    def joint_request(
        self, stage: str, cells: list[tuple[Cell, list[Path]]], attempt: int, is_last: bool
    ) -> dict[str, Any]:
        """The same for cells of like devices, which take turns in one job."""
        each = [self.request(stage, cell, earlier, attempt, is_last) for cell, earlier in cells]
        # Those that an earlier stage ruled out ask for no devices.
        widest = max(
            each, key=lambda one: (one["gres"], one["nodes"] or 1, one["slurm_extra"], one["cores"])
        )
        return widest | {
            "mem_mb": max(one["mem_mb"] for one in each),
            "runtime": sum(one["runtime"] for one in each),
        }
