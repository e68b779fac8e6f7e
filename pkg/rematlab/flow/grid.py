"""A config as files to make.

A cell's folder is named by a hash of its settings, the measuring code and the libraries. So a
change makes new folders and overwrites none, and what is finished never depends on Snakemake's own
records, which a kill can leave half written.
"""

import json
import math
import re
import time
from pathlib import Path

from rematlab.flow.fingerprint import digest, fingerprint
from rematlab.measure import host
from rematlab.results import files
from rematlab.spec.cell import Cell
from rematlab.spec.config import Config
from rematlab.spec.model import ModelSpec
from rematlab.spec.plan import AUTO

# The units of the resource `host_share` that one host has.
WHOLE_HOST = 1000
_PROCESS_BYTES = 2**30


def _folder_name(cell: Cell, text: str, code: str) -> str:
    words = (
        re.sub(r"[^A-Za-z0-9_]+", "_", name)[:30] for name in (cell.model.name, cell.plan.name)
    )
    return "-".join((*words, str(cell.devices), digest(text, code)))


class Grid:
    """The names of a run's files, and what each job needs."""

    def __init__(self, config: Config) -> None:
        self.options = config.options
        self.output = Path(config.options.output).expanduser()
        code = fingerprint("compile")
        codes = {False: code, True: code + fingerprint("plan")}
        self.cells = {
            _folder_name(cell, cell.to_json(), codes[cell.plan == AUTO]): cell
            for cell in config.cells
        }
        self.check_record = f"check-{fingerprint('check')}.parquet"
        self.time_record = f"time-{fingerprint('time')}-{{round}}.parquet"
        self._started = time.time()
        self._accelerator = host.has_accelerator()
        measure = self.options.measure
        rounds = range(1, self.options.rounds + 1 if measure else 0)
        self._records = {
            "check": self.check_record if measure else None,
            "rounds": [self.time_record.format(round=number) for number in rounds],
        }
        manifest = {"version": 1, "cells": list(self.cells), **self._records}
        self.manifest_text = json.dumps(manifest | {"code": fingerprint("collect")})

    def path(self, *parts: str) -> str:
        """A path in the results folder."""
        return str(self.output.joinpath(*parts))

    def in_cell(self, name: str, cell: str = "{cell}") -> str:
        """A path in a cell's folder; by default a pattern for any cell."""
        return self.path(files.CELLS, cell, name)

    @property
    def cache(self) -> str:
        """JAX's persistent compilation cache."""
        return self.path(files.STATE, "cache")

    @property
    def manifest(self) -> str:
        """The file that lists the run's cells."""
        return self.path(files.STATE, "manifest.json")

    def stamp(self, kind: str) -> str:
        """An empty file whose name changes when the `tables` or the `report` must be made again."""
        version = digest(self.manifest_text) if kind == "tables" else fingerprint("report")
        return self.path(files.STATE, "stamps", kind, version)

    def records(self) -> list[str]:
        """Every file that the tables are made from."""
        names = [files.COMPILED, self._records["check"], *(self._records["rounds"] or ())]
        return [
            self.in_cell(str(name), folder)
            for name in filter(None, names)
            for folder, cell in self.cells.items()
            if name == files.COMPILED or not cell.target
        ]

    def cell_text(self, cell: str) -> str:
        """The content of a cell's JSON file."""
        return self.cells[cell].to_json()

    def before_compile(self, cell: str) -> str:
        """The file that says which plan to compile."""
        return self.in_cell(
            files.PLANNED if self.cells[cell].plan == AUTO else files.CELL_FILE, cell
        )

    def plan_share(self, cell: str) -> int:
        """How much of the host the planner takes. For local hardware it times things."""
        return self.compile_share(cell) if self.cells[cell].target else WHOLE_HOST

    def compile_share(self, cell: str) -> int:
        """How much of the host a compile job takes. Compiling for a GPU runs kernels on it."""
        if self.cells[cell].target:
            return self._share(4 * _PROCESS_BYTES)
        return WHOLE_HOST if self._accelerator else self._share(2 * _PROCESS_BYTES)

    def check_share(self, cell: str) -> int:
        """The same for a check, which on a CPU may run beside others if memory allows."""
        spec = self.cells[cell]
        length, model = spec.seq_len or 1, spec.model
        if self._accelerator or not isinstance(model, ModelSpec):
            return WHOLE_HOST
        if model.family == "matmul_chain":
            length = model.width
        inner = 30 * model.width + 8 * (model.mlp or 0) + 4 * (model.heads or 0) * length
        weights = 4 * model.width**2 + 2 * model.width * (model.mlp or 0)
        # A generous bound on the plain step, in float32 values per layer.
        values = spec.batch_size * length * inner + 8 * spec.devices * weights
        logits = (
            4 * (model.vocab or 0) * (spec.batch_size * length + 4 * spec.devices * model.width)
        )
        return self._share(4 * (model.layers * values + logits) + _PROCESS_BYTES)

    def print_answer(self) -> None:
        """End a run with what rendering the report said, if this run did that."""
        log = self.output / files.STATE / "logs" / "render.log"
        if log.exists() and log.stat().st_mtime >= self._started:
            print(log.read_text(encoding="utf-8"), flush=True)

    def reopen_interrupted(self) -> None:
        """Archive the cells that deserve another try: under `retry`, or with a longer timeout."""
        for marker in (self.output / files.CELLS).glob(f"*/{files.INTERRUPTED}"):
            folder, cause = marker.parent, marker.read_text()
            has_longer = cause[:1].isdigit() and float(cause) < self.options.timeout_s
            if folder.name in self.cells and (self.options.retry or has_longer):
                archived = self.output / files.ARCHIVE / files.CELLS
                archived.mkdir(parents=True, exist_ok=True)
                folder.rename(archived / f"{folder.name}-{time.time_ns()}")

    @staticmethod
    def _share(needed_bytes: int) -> int:
        return min(math.ceil(WHOLE_HOST * needed_bytes / (0.75 * host.memory_bytes())), WHOLE_HOST)
