"""A config as files to make.

A cell's folder is named by a hash of its settings, the measuring code and the libraries. So a
change makes new folders and overwrites none, and what is finished never depends on Snakemake's own
records, which a kill can leave half written.
"""

import functools
import json
import time
from pathlib import Path
from typing import Any

from rematlab.flow.convergence import runs_of
from rematlab.flow.fingerprint import as_word, digest, fingerprint
from rematlab.results import files
from rematlab.results.runs import MANIFEST_VERSION
from rematlab.spec.cell import Cell
from rematlab.spec.config import Config
from rematlab.spec.plan import AUTO


def _folder_name(cell: Cell, code: str) -> str:
    words = as_word(cell.model.name), as_word(cell.plan.name), str(cell.devices)
    return "-".join((*words, digest(cell.to_json(), code)))


class Grid:
    """The names of a run's files, and which of them are still to be made.

    Attributes:
        tries: On a cluster, how often a job is submitted at most. None where jobs run here.
        records: The file that each step makes in a cell's folder: a stage, or `time-ROUND`.
        forced: The stages whose records do not count, since the user wants them made again.
    """

    def __init__(
        self, config: Config, tries: int | None = None, manifest: dict[str, Any] | None = None
    ) -> None:
        """A cluster's job gives the run's manifest, since the config may have changed since."""
        self.options, self.tries = config.options, tries
        self.output = Path(config.options.output).expanduser()
        code = fingerprint("compile") if config.cells else ""
        codes = {False: code, True: code + fingerprint("plan")}
        self.cells = {_folder_name(cell, codes[cell.plan == AUTO]): cell for cell in config.cells}
        names = (manifest or {}).get("names") or {s: fingerprint(s) for s in ("check", "time")}
        self.runs: dict[str, str] = manifest["runs"] if manifest else runs_of(config)
        self.forced: tuple[str, ...] = ()
        self._started, self._read = time.time(), functools.cache(Cell.read)
        check = {"check": f"check-{names['check']}.parquet"} if self.options.measure else {}
        numbers = range(1, self.options.rounds + 1 if check else 0)
        rounds = {f"time-{n}": f"time-{names['time']}-{n}.parquet" for n in numbers}
        self.records = {"plan": files.PLANNED, "compile": files.COMPILED} | check | rounds
        listing = {"version": MANIFEST_VERSION, "cells": list(self.cells)}
        listing |= {"check": check.get("check"), "rounds": list(rounds.values())}
        self._tables = digest(json.dumps(listing), fingerprint("collect"))
        how = {"options": self.options.model_dump(), "tries": tries, "names": names}
        self.manifest_text = json.dumps(listing | how | {"stamp": self._tables, "runs": self.runs})

    def path(self, *parts: str) -> str:
        """A path in the results folder."""
        return str(self.output.joinpath(*parts))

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

    def cell(self, name: str) -> Cell:
        """The cell of a folder, which a cluster's job has to read."""
        return self.cells.get(name) or self._read(self.path(files.CELLS, name, files.CELL_FILE))

    def stages(self, name: str) -> tuple[str, ...]:
        """The stages that a cell can have."""
        cell = self.cell(name)
        return files.STAGES[0 if cell.plan == AUTO else 1 : 2 if cell.target else None]

    @functools.cached_property
    def missing(self) -> dict[str, list[str]]:
        """The steps that each unfinished cell lacks, when this is first asked."""
        steps = [(step, files.stage_of(record), record) for step, record in self.records.items()]
        missing = {}
        for name in self.cells:
            present, own = files.names_in(self.output / files.CELLS / name), self.stages(name)
            missing[name] = [
                step
                for step, stage, record in steps
                if stage in own and (record not in present or stage in self.forced)
            ]
        return {name: lacking for name, lacking in missing.items() if lacking}

    def print_answer(self) -> None:
        """End a run with what rendering the report said, if this run did that."""
        log = self.output / files.STATE / "logs" / "render.log"
        if log.exists() and log.stat().st_mtime >= self._started:
            print(log.read_text(encoding="utf-8"), flush=True)
