"""A config as files to make.

A cell's folder is named by a hash of its settings, the measuring code and the libraries. So a
change makes new folders and overwrites none, and what is finished never depends on Snakemake's own
records, which a kill can leave half written.
"""

import functools
import json
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rematlab.flow.convergence import runs_of
from rematlab.flow.fingerprint import digest, fingerprint
from rematlab.flow.needs import WHOLE_HOST, Cluster, Host, earlier_records
from rematlab.results import files
from rematlab.results.runs import MANIFEST_VERSION
from rematlab.spec.cell import Cell
from rematlab.spec.config import Config, Source
from rematlab.spec.plan import AUTO
from rematlab.spec.training import load_training

CLUSTER_RESOURCES = (
    *("mem_mb", "runtime", "nodes", "tasks", "mpi", "gres", "tasks_per_gpu", "slurm_extra"),
    *("hosts", "last_try"),
)


def _folder_name(cell: Cell, text: str, code: str) -> str:
    words = (
        re.sub(r"[^A-Za-z0-9_]+", "_", name)[:30] for name in (cell.model.name, cell.plan.name)
    )
    return "-".join((*words, str(cell.devices), digest(text, code)))


class Grid:
    """The names of a run's files, and what each job needs.

    Attributes:
        tries: On a cluster, how often a job is submitted at most. None where jobs run here.
    """

    def __init__(
        self, config: Config, tries: int | None = None, manifest: dict[str, Any] | None = None
    ) -> None:
        """A cluster's job gives the run's manifest, since the config may have changed since."""
        self.options, self.tries = config.options, tries
        self.output = Path(config.options.output).expanduser()
        code = fingerprint("compile") if config.cells else ""
        codes = {False: code, True: code + fingerprint("plan")}
        self.cells = {
            _folder_name(cell, cell.to_json(), codes[cell.plan == AUTO]): cell
            for cell in config.cells
        }
        self._names = (manifest or {}).get("names") or {
            s: fingerprint(s) for s in ("check", "time")
        }
        self.check_record = f"check-{self._names['check']}.parquet"
        self.time_record = f"time-{self._names['time']}-{{round}}.parquet"
        self.runs: dict[str, str] = manifest["runs"] if manifest else runs_of(config)
        self._started = time.time()
        self._host, self._cluster = Host(), Cluster(self.options)
        self._request = functools.lru_cache(maxsize=1)(self._cluster_request)
        measure = self.options.measure
        rounds = range(1, self.options.rounds + 1 if measure else 0)
        self._records = {
            "check": self.check_record if measure else None,
            "rounds": [self.time_record.format(round=number) for number in rounds],
        }
        listing = {"version": MANIFEST_VERSION, "cells": list(self.cells), **self._records}
        self._tables = digest(json.dumps(listing), fingerprint("collect"))
        how = {"options": self.options.model_dump(), "tries": tries, "names": self._names}
        self.manifest_text = json.dumps(listing | how | {"stamp": self._tables, "runs": self.runs})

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
        return self.path(files.STATE, files.MANIFEST)

    def stamp(self, kind: str) -> str:
        """An empty file whose name changes when the `tables` or the `report` must be made again."""
        version = self._tables if kind == "tables" else fingerprint("report")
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

    def _cell(self, name: str) -> Cell:
        return self.cells.get(name) or Cell.read(self.in_cell(files.CELL_FILE, name))

    def planned(self, wildcards: Any) -> list[str]:
        """The planner's record, for a cell that waits for one."""
        is_auto = self._cell(wildcards.cell).plan == AUTO
        return self.before(files.COMPILED, files.PLANNED)(wildcards) if is_auto else []

    def before(self, record: str, earlier: str) -> Callable[[Any], list[str]]:
        """A job's input. A finished one has none, or it would run again when that is repaired."""

        def inputs(wildcards: Any) -> list[str]:
            own = self.in_cell(record.format(round=wildcards.get("round")), wildcards.cell)
            return [] if Path(own).exists() else [self.in_cell(earlier, wildcards.cell)]

        return inputs

    def _cluster_request(self, stage: str, name: str, attempt: int, _: int) -> dict[str, Any]:
        earlier = earlier_records(stage, self.output / files.CELLS / name, self.check_record)
        return self._cluster.request(
            stage, self._cell(name), earlier, attempt, attempt >= (self.tries or 1)
        )

    def _asks(self, stage: str, key: str) -> Callable[[Any, int], Any]:
        # A job's resources are asked for one by one, and asked again once its inputs exist.
        return lambda wildcards, attempt: self._request(
            stage, wildcards.cell, attempt, time.monotonic_ns() // 10**7
        )[key]

    def resources(self, stage: str) -> dict[str, Any]:
        """A rule's resources."""
        if self.tries:
            return {key: self._asks(stage, key) for key in ("host_share", *CLUSTER_RESOURCES)}
        return {
            "host_share": lambda wildcards: self._host.share(stage, self._cell(wildcards.cell)),
            "last_try": 1,
        }

    def training_resources(self) -> dict[str, Any]:
        """Those of a run of the target `convergence`, which is timed too."""
        if not (self.tries and self.options.convergence):
            return {"host_share": WHOLE_HOST}
        cell = load_training(Source.file(Path(self.options.convergence))).cell
        request = self._cluster.request("time", cell, [], attempt=3, is_last=True)
        return {key: request[key] for key in ("host_share", *CLUSTER_RESOURCES)}

    def threads(self, stage: str, cores: int | None) -> Any:
        """A rule's threads, where Snakemake has so many cores."""
        if self.tries:
            return self._asks(stage, "cores")
        return (cores or 1) if stage == "time" else 1

    def group(self, wildcards: Any) -> str | None:
        """The group of a compile job that can share a submission with others."""
        return (
            "small" if self.tries and self._cluster.is_small(self._cell(wildcards.cell)) else None
        )

    def print_answer(self) -> None:
        """End a run with what rendering the report said, if this run did that."""
        log = self.output / files.STATE / "logs" / "render.log"
        if log.exists() and log.stat().st_mtime >= self._started:
            print(log.read_text(encoding="utf-8"), flush=True)
