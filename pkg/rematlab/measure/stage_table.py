"""The stages that a cell goes through, in order. All else that names a stage reads it here."""

from collections.abc import Hashable
from dataclasses import dataclass

from rematlab.results import files
from rematlab.runtime import host
from rematlab.runtime.process import Allocator
from rematlab.spec.cell import Cell


@dataclass(frozen=True, kw_only=True)
class Stage:
    """One step from a cell to its row. measure/stages/ has a module of its name.

    Attributes:
        record: The file that it makes in the cell's folder. `{code}` is the hash of `sources`.
            Where that is missing, the hash is in the name of the folder.
        also_writes: Other files that it makes there.
        waits_for: The stages whose records it reads. It is skipped if one of them failed.
        sources: The code that its results depend on, beside that of `compile`.
        per_scenario: Whether one job has all cells that differ only in their plan.
        is_a_race: Whether it works on those at once, and not on one after another.
        runs_the_step: Whether it needs the real devices, and so is left out for a target and under
            `measure: false`.
        is_timed: Whether it times anything on the devices, and so needs its host alone.
        allocator: What it needs on a CPU.
    """

    name: str
    record: str
    also_writes: tuple[str, ...] = ()
    waits_for: tuple[str, ...] = ()
    sources: tuple[str, ...]
    per_scenario: bool = False
    is_a_race: bool = False
    runs_the_step: bool = False
    is_timed: bool = False
    allocator: Allocator = "default"

    def applies_to(self, cell: Cell) -> bool:
        """Whether a cell has this stage, in a run that measures."""
        if self is PLAN:
            return cell.needs_search
        return not (self.runs_the_step and cell.target)

    def can_share_a_process(self, cell: Cell) -> bool:
        """Whether a scenario's cells may go one after another in one process.

        That saves imports, tracing, the weights and the reference gradient. An accelerator's peak
        of memory cannot be reset, so there each cell has a process of its own.
        """
        if self is ESTIMATE:
            return True
        is_on_one_cpu = not (cell.target or cell.hosts > 1 or host.has_accelerator())
        return is_on_one_cpu and not self.is_timed

    def company(self, cell: Cell) -> Hashable:
        """Is equal for cells that one process may be given together: usually a scenario's."""
        if self is not ESTIMATE:
            return cell.scenario
        # An estimate needs no devices or flags, but a user's code may leave anything behind.
        return cell.model if cell.model.family == "user" else None

    def needs_host_alone(self, cell: Cell) -> bool:
        """Whether no other job may run beside this one."""
        return self.is_timed and not cell.target


PLAN = Stage(
    name="plan",
    record=files.PLANNED,
    also_writes=(files.PLAN,),
    sources=("planner/**/*.py", "search/**/*.py", "turns.py", "measure/stages/plan.py"),
    is_timed=True,
    allocator="pooled",
)
COMPILE = Stage(
    name="compile",
    record=files.COMPILED,
    also_writes=(files.RESIDUALS, files.TIMELINE, files.JAXPR),
    waits_for=("plan",),
    # The catalog and the config reader are absent on purpose: a cell holds what they resolved to.
    sources=(
        *("absent_platform.py", "axes.py", "ranks.py", "workload.py"),
        "planner/maxtext.py",
        *("measure/prebuilt.py", "measure/stages/compile.py"),
        *(
            f"spec/{name}.py"
            for name in ("cell", "chips", "layout", "model", "parts", "plan", "target", "tuning")
        ),
        *(
            f"{package}/**/*.py"
            for package in ("analysis", "ir", "kernels", "remat", "split", "upstream")
        ),
        *(f"{package}/**/*.py" for package in ("cells", "models", "train")),
    ),
)
CHECK = Stage(
    name="check",
    record="check{code}.parquet",
    waits_for=("plan", "compile"),
    sources=(
        *(f"measure/{name}.py" for name in ("gradients", "memory", "references/*")),
        "measure/stages/check.py",
    ),
    per_scenario=True,
    runs_the_step=True,
    allocator="returning",
)
TIME = Stage(
    name="time",
    record="time{code}-{round}.parquet",
    waits_for=("plan", "compile", "check"),
    sources=("measure/timing.py", "turns.py", "measure/stages/time.py"),
    per_scenario=True,
    is_a_race=True,
    runs_the_step=True,
    is_timed=True,
    allocator="pooled",
)
# Under `compile: false` it takes the place of all others.
ESTIMATE = Stage(
    name="estimate",
    record=files.ESTIMATED,
    also_writes=(files.PLAN,),
    sources=("measure/stages/estimate.py",),
)
STAGES = {stage.name: stage for stage in (PLAN, COMPILE, CHECK, TIME, ESTIMATE)}


@dataclass(frozen=True)
class Task:
    """One stage, or one round of it, as it is done in each cell's folder.

    Attributes:
        record: The name of the file to make.
        reads: The names of the records of the stages that it waits for.
    """

    stage: Stage
    record: str
    reads: tuple[str, ...] = ()

    def reads_of(self, cell: Cell) -> list[str]:
        """Those of `reads` that this cell has."""
        return [name for name in self.reads if name != PLAN.record or PLAN.applies_to(cell)]


def _stages_of(compiles: bool, measure: bool) -> list[Stage]:
    if not compiles:
        return [ESTIMATE]
    return [PLAN, COMPILE, CHECK, TIME] if measure else [PLAN, COMPILE]


def tasks_of(
    measure: bool, rounds: int, codes: dict[str, str], compiles: bool = True
) -> dict[str, Task]:
    """A run's tasks in order, by a name such as `compile` or `time-2`.

    Args:
        codes: By stage, the hash that its record's name holds.
        compiles: The config's `compile`.
    """
    tasks: dict[str, Task] = {}
    for stage in _stages_of(compiles, measure):
        reads = tuple(tasks[name].record for name in stage.waits_for)
        code = f"-{codes[stage.name]}" if stage.name in codes else ""
        for number in range(1, rounds + 1) if stage.is_a_race else [None]:
            record = stage.record.format(code=code, round=number)
            tasks[f"{stage.name}-{number}" if number else stage.name] = Task(stage, record, reads)
    return tasks


def measured_records(tasks: dict[str, Task]) -> tuple[str | None, list[str]]:
    """The names of the check's record and of the rounds', as `CellFiles` takes them."""
    check = tasks[CHECK.name].record if CHECK.name in tasks else None
    return check, [task.record for task in tasks.values() if task.stage is TIME]
