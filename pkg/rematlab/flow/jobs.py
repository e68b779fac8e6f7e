"""A grid's missing records as Snakemake's jobs: one for each stage, or round, of a bundle of cells.

A job's output is an empty marker, and never a record. Snakemake deletes outputs before a job and
after its failure, and would take with them what a job of a killed run has finished meanwhile.
"""

import functools
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from rematlab.flow.bundles import (
    MAX_JOBS,
    Bundles,
    bundled,
    bundled_scenarios,
    estimating_size,
    sharing_size,
    usual_size,
)
from rematlab.flow.grid import Grid
from rematlab.flow.needs import CLUSTER_RESOURCES, WHOLE_HOST, Cluster, Host
from rematlab.measure.stage_table import COMPILE, STAGES
from rematlab.results import files
from rematlab.runtime import host
from rematlab.runtime.files import write_text
from rematlab.spec.config import RECOMMENDED, Source
from rematlab.spec.training import load_training

Callback = Callable[..., Any]
_BUNDLES = "bundles.json"


class Wildcards(Protocol):
    """What tells a rule's jobs apart. Only the rule `time` has a `round`."""

    bundle: str
    round: str


class Jobs:
    """What the rules ask about a job."""

    def __init__(self, grid: Grid) -> None:
        self._grid, self._folder = grid, grid.markers
        self._host, self._cluster = Host(), Cluster(grid.options)
        self._request = functools.cache(self._cluster_request)

    @functools.cached_property
    def _size(self) -> int:
        records = sum(map(len, self._grid.missing.values()))
        return self._grid.options.cells_per_job or usual_size(records)

    @functools.cached_property
    def _cell_bundles(self) -> Bundles:
        cells, size = {name: self._grid.cells[name] for name in self._grid.missing}, self._size
        searches = any(cell.needs_search for cell in cells.values())
        if not (self._grid.options.compiles_all or self._grid.options.cells_per_job or searches):
            # A cluster has as many cores as there are jobs.
            cores = MAX_JOBS if self._grid.tries else len(host.cores())
            return bundled(cells, estimating_size(len(cells), cores))
        is_ours_to_choose = not (self._grid.tries or self._grid.options.cells_per_job)
        one_of_each_scenario = {cell.scenario: cell for cell in cells.values()}.values()
        can_share = (COMPILE.can_share_a_process(cell) for cell in one_of_each_scenario)
        if is_ours_to_choose and size == 1 and all(can_share):
            size = sharing_size(len(cells), len(host.cores()))
        return bundled(cells, size)

    @functools.cached_property
    def _scenario_bundles(self) -> Bundles:
        """They hold the finished cells too, since one of those is raced beside the others."""
        cells = self._grid.cells
        unfinished = {cells[name].scenario for name in self._grid.missing}
        chosen = {name: cell for name, cell in cells.items() if cell.scenario in unfinished}
        return bundled_scenarios(chosen, self._size)

    @functools.cached_property
    def _bundles(self) -> Bundles:
        return self._cell_bundles | self._scenario_bundles

    @functools.cached_property
    def _bundle_of(self) -> dict[str, str]:
        return {name: bundle for bundle, names in self._cell_bundles.items() for name in names}

    @functools.cached_property
    def _steps(self) -> dict[str, set[str]]:
        """What is left to do for each bundle. A cluster's job knows of nothing but itself."""
        steps: dict[str, set[str]] = {bundle: set() for bundle in self._bundles}
        for per_scenario, bundles in ((False, self._cell_bundles), (True, self._scenario_bundles)):
            for bundle, names in bundles.items():
                lacking = {step for name in names for step in self._grid.missing.get(name, ())}
                steps[bundle] |= {
                    step
                    for step in lacking
                    if self._grid.tasks[step].stage.per_scenario == per_scenario
                }
        return steps

    def start(self) -> None:
        """Forget the last run's jobs, and tell a cluster's which cells they have."""
        self.clear()
        shared = {name: cells for name, cells in self._bundles.items() if len(cells) > 1}
        write_text(self._grid.output / files.STATE / _BUNDLES, json.dumps(shared))

    def clear(self) -> None:
        """Remove the markers."""
        shutil.rmtree(self._folder.parent, ignore_errors=True)

    def marker(self, step: str, bundle: str = "{bundle}") -> str:
        """A job's output; by default a pattern for any bundle."""
        return f"{self._folder}/{bundle}/{step}"

    def markers(self) -> list[str]:
        """Those of all jobs, in the order of their stages."""
        return [
            self.marker(step, bundle)
            for step in self._grid.records
            for bundle, steps in self._steps.items()
            if step in steps
        ]

    def confirmation(self) -> list[str]:
        """The marker of the job that compiles the recommended rows, if the run has that."""
        return [self.marker("confirm", "run")] if self._grid.options.compile == RECOMMENDED else []

    def outdated(self, kind: str) -> list[str]:
        """The marker that has the `tables` or the `report` made again, if they must be."""
        return [self.marker(f"outdated-{kind}", "run")] if self._outdated.get(kind) else []

    @functools.cached_property
    def _outdated(self) -> dict[str, bool]:
        return {kind: self._grid.is_outdated(kind) for kind in ("tables", "report")}

    def after(self, stage: str) -> Callback:
        """A job's input: the earlier stages of its cells that are still to come."""

        def inputs(wildcards: Wildcards) -> list[str]:
            names = self._bundles.get(wildcards.bundle, ())
            own = [self._bundle_of[name] for name in names if name in self._bundle_of]
            return [
                self.marker(step, bundle)
                for step in STAGES[stage].waits_for
                for bundle in (
                    [wildcards.bundle] if STAGES[step].per_scenario else dict.fromkeys(own)
                )
                if step in self._steps.get(bundle, ())
            ]

        return inputs

    @functools.cached_property
    def _stored(self) -> Bundles:
        return json.loads((self._grid.output / files.STATE / _BUNDLES).read_text(encoding="utf-8"))

    def _names(self, stage: str, bundle: str) -> list[str]:
        """The bundle's cells that have this stage."""
        names = self._bundles.get(bundle) or self._stored.get(bundle, [bundle])
        return [name for name in names if STAGES[stage].applies_to(self._grid.cell(name))]

    def cells(self, stage: str) -> Callback:
        """The folders of a job's cells."""
        return lambda wildcards: [
            self._grid.path(files.CELLS, name) for name in self._names(stage, wildcards.bundle)
        ]

    def reads(self, stage: str) -> list[str]:
        """The records that a stage reads in each cell's folder."""
        records = self._grid.records
        return [records[name] for name in STAGES[stage].waits_for if name in records]

    def writes(self, stage: str) -> Callback:
        """The record that a job makes in each cell's folder."""
        return lambda wildcards: self._grid.records[
            f"{stage}-{wildcards.round}" if STAGES[stage].is_a_race else stage
        ]

    def options(self, wildcards: Wildcards) -> list[str]:
        """The flags that every stage's script takes."""
        grid = self._grid
        flags = [f"--cache={grid.cache}", f"--timeout={grid.options.timeout_s}"]
        if not grid.options.measure:
            flags.append("--compile-only")
        if grid.tries:
            flags.append("--cluster")
        return flags

    def _cluster_request(
        self, stage: str, bundle: str, attempt: int, ready: bool
    ) -> dict[str, Any]:
        grid = self._grid
        # Until its input is there, a job's request is only provisional.
        names = self.reads(stage) if ready else []
        cells = [
            (grid.cell(name), [grid.output / files.CELLS / name / record for record in names])
            for name in self._names(stage, bundle)
        ]
        return self._cluster.joint_request(stage, cells, attempt, attempt >= (grid.tries or 1))

    def _asks(self, stage: str, key: str) -> Callback:
        def ask(wildcards: Wildcards, input: list[str], attempt: int) -> Any:
            ready = all(map(os.path.exists, input))
            return self._request(stage, wildcards.bundle, attempt, ready)[key]

        return ask

    def resources(self, stage: str) -> dict[str, Any]:
        """A rule's resources."""
        if self._grid.tries:
            return {key: self._asks(stage, key) for key in CLUSTER_RESOURCES}

        def share(wildcards: Wildcards) -> int:
            cells = map(self._grid.cell, self._names(stage, wildcards.bundle))
            return max(self._host.share(stage, cell) for cell in cells)

        return {"host_share": share, "last_try": 1}

    def training_resources(self) -> dict[str, Any]:
        """Those of a run of the target `convergence`, which is timed too."""
        if not (self._grid.tries and self._grid.options.convergence):
            return {"host_share": WHOLE_HOST}
        cell = load_training(Source.file(Path(self._grid.options.convergence))).cell
        request = self._cluster.request("time", cell, [], attempt=3, is_last=True)
        return {key: request[key] for key in CLUSTER_RESOURCES}

    def threads(self, stage: str, cores: int | None) -> Any:
        """A rule's threads, where Snakemake has so many cores."""
        if self._grid.tries:
            return self._asks(stage, "cores")
        return (cores or 1) if STAGES[stage].is_a_race else 1

    def group(self, wildcards: Wildcards) -> str | None:
        """The group of a lone cell's compile job, if it can share a submission with others."""
        first, *others = self._names("compile", wildcards.bundle)
        is_small = (
            self._grid.tries and not others and self._cluster.is_small(self._grid.cell(first))
        )
        return "small" if is_small else None
