"""What a search returns, and how that is shown."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import jax

from rematlab.analysis.capacity import default_margin
from rematlab.analysis.compiler import XLA_RECOMPUTES, Compiled
from rematlab.analysis.hlo import Module
from rematlab.analysis.saved_text import by_hand_text
from rematlab.display import Block, Shown
from rematlab.planner.export import plain_jax
from rematlab.planner.maxtext import as_flags, plan_settings
from rematlab.results.cell_text import assumed
from rematlab.results.cost import run_lines, three_digits
from rematlab.runtime.host import DEFAULT_PINNED_GIB, PINNED_VARIABLE
from rematlab.spec.cell import Cell
from rematlab.spec.errors import Unsupported
from rematlab.spec.plan import Plan
from rematlab.spec.target import Target
from rematlab.spec.units import count_of, format_bytes, format_seconds


@dataclass(frozen=True, repr=False)
class Planned(Shown):
    """A plan that was compiled and seen to fit. Print it, or show it in a notebook.

    Attributes:
        batch_size: None for a step under `rematlab.jit`.
        peak_bytes: From the compiler, per device.
        compiles: How many whole steps the search compiled.
        step_s: Measured, if the step was raced here. Otherwise there is `estimated_step_s`,
            unless the model has a loop of unknown length or an opaque kernel.
        host_bytes: What each device keeps in its host's memory, if the plan moves anything there.
        host_budget_bytes: What it may keep there; given along with `host_bytes`.
        model_code: Whose layers the figures are for.
        maxtext_flags: Under the limit `maxtext`, its flags for the model, sharding and plan.
        warnings: About the hardware and its compiler.
        by_hand: For a step of your own, a sentence for each of the best places to put a checkpoint
            yourself. It is empty if the step fits as it is, or its plan was remembered.
        devices: With `sharding` and the three degrees of parallelism, the layout that it is for.
        tokens_per_s: On all devices together, from the measured or the estimated time.
        train_hours: Given `tokens`. From an estimate, it has a range, as `cost` has.
        fewest_devices: Under `devices="auto"`, the fewest on which a compiled plan fit.
        runners_up: If the layout was searched, a sentence on why each of the next best lost.
    """

    plan: Plan
    batch_size: int | None
    peak_bytes: int
    budget_bytes: int
    compiles: int
    step_s: float | None = None
    estimated_step_s: float | None = None
    host_bytes: int | None = None
    by_hand: tuple[str, ...] | None = None
    host_budget_bytes: int | None = None
    model_code: str | None = None
    maxtext_flags: str | None = None
    warnings: tuple[str, ...] = ()
    devices: int | None = None
    sharding: str | None = None
    tensor_parallel: int | None = None
    context_parallel: int | None = None
    expert_parallel: int | None = None
    tokens_per_s: float | None = None
    tokens: int | None = None
    train_hours: float | None = None
    train_hours_low: float | None = None
    train_hours_high: float | None = None
    price: float | None = None
    cost: float | None = None
    cost_low: float | None = None
    cost_high: float | None = None
    fewest_devices: int | None = None
    runners_up: tuple[str, ...] | None = None
    # What the search assumed. The cell's model is a stand-in if one was given as an object.
    _cell: Cell | None = field(default=None, compare=False)
    _ignored: tuple[str, ...] = field(default=(), compare=False)
    _names_model: bool = field(default=True, compare=False)

    def _blocks(self) -> Sequence[Block]:
        if self._cell is None:
            return answer_blocks(self)
        lines = assumed(self._cell, self._ignored).splitlines()
        return ["\n".join(lines if self._names_model else lines[1:]), *answer_blocks(self)]


def time_text(planned: Planned) -> str:
    """A step's time, and how it was obtained."""
    if planned.step_s:
        return f"{format_seconds(planned.step_s)}, measured"
    if planned.estimated_step_s is None:
        return "unknown, since not all of its work can be counted"
    return f"about {format_seconds(planned.estimated_step_s)}, estimated"


def _figures(planned: Planned) -> str:
    cell = planned._cell
    lines = [f"Plan:   {planned.plan.describe()}"]
    if planned.plan.layout:
        lines.append(f"Layout: {planned.plan.layout.describe()}")
    if planned.fewest_devices:
        lines.append(f"Fewest: a plan fits on {count_of(planned.fewest_devices, 'device')}")
    if planned.batch_size:
        lines.append(f"Batch:  {planned.batch_size}")
    lines.append(f"Memory: {format_bytes(planned.peak_bytes)} per device, from the compiler")
    if planned.host_bytes:
        lines.append(f"Host:   {format_bytes(planned.host_bytes)} per device, from the compiler")
        if planned.host_budget_bytes:
            lines[-1] += f"; the host can give each {format_bytes(planned.host_budget_bytes)}"
    lines.append(f"Budget: {format_bytes(planned.budget_bytes)}")
    if cell and not cell.memory_limit and (margin := default_margin(cell.target)):
        lines[-1] += f", which leaves a margin of {margin:.0%}"
    lines.append(f"Step:   {time_text(planned)}")
    if planned.tokens_per_s:
        lines[-1] += f"; {three_digits(planned.tokens_per_s)} tokens a second"
    lines += [f"{label + ':':8}{text}" for label, text in run_lines(vars(planned))]
    if planned.model_code:
        lines.append(f"For:    {planned.model_code}")
    lines.append(f"Found in {count_of(planned.compiles, 'compile')}.")
    return "\n".join(lines + [f"Warning: {warning}." for warning in planned.warnings])


def _in_other_code(planned: Planned, cell: Cell) -> list[Block]:
    forms = {
        "plain JAX": lambda: plain_jax(planned.plan).rstrip(),
        "MaxText": lambda: planned.maxtext_flags or as_flags(plan_settings(planned.plan, cell)),
    }
    blocks: list[Block] = []
    for name, form in forms.items():
        try:
            blocks.append(f"# In {name}\n{form()}")
        except Unsupported as error:
            blocks.append(f"# Not in {name}: {error}.")
    return blocks


def answer_blocks(planned: Planned) -> list[Block]:
    """The plan's figures, and the plan in each form that can be used."""
    blocks: list[Block] = [_figures(planned)]
    if planned.runners_up:
        listed = "".join(f"\n  {one}" for one in planned.runners_up)
        blocks.append(f"Runners-up, by the estimate:{listed}")
    if planned.by_hand:
        blocks.append(by_hand_text(planned.by_hand))
    blocks.append(f"# As a plan file\n{planned.plan.to_yaml().rstrip()}")
    if planned.by_hand is None and planned._cell:
        return blocks + _in_other_code(planned, planned._cell)
    return [*blocks, '# In your step\nrematlab.checkpoint(loss_fn, "plan.yaml")']


def compiled_warnings(target: Target | None, compiled: Compiled) -> tuple[str, ...]:
    """What to know before running a compiled plan in a program of one's own."""
    found = [XLA_RECOMPUTES] if Module(compiled.hlo_text()).rematerialized else []
    platform = target.platform if target else jax.default_backend()
    host_gib = math.ceil((compiled.host_bytes or 0) / 2**30)
    if platform == "gpu" and host_gib > DEFAULT_PINNED_GIB:
        found.append(
            f"XLA pins at most {DEFAULT_PINNED_GIB} GiB for each GPU by default; in your own "
            f"program, set {PINNED_VARIABLE} above {host_gib} before JAX starts"
        )
    return tuple(found)
