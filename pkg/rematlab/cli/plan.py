"""`rematlab plan`: the fastest plan that fits, in forms that can be used."""

import json
import shlex
import sys
from pathlib import Path
from typing import Any

import yaml

from rematlab.cli.flags import assumed
from rematlab.cli.run import portable
from rematlab.cli.terminal import print_table
from rematlab.cli.with_jax import jax_for
from rematlab.measure.host import keep_freed_memory
from rematlab.results import files
from rematlab.spec.cell import Cell
from rematlab.spec.config import DEFAULT_AXES, Source
from rematlab.spec.errors import InputError, Unsupported
from rematlab.spec.units import count_of, format_bytes, format_seconds

NAMED = [*DEFAULT_AXES["policies"], "minimal_with_context", "sqrt", "minimum_memory"]


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def _as_dict(planned: Any) -> dict[str, Any]:
    known = {key: value for key, value in vars(planned).items() if value is not None}
    return known | {"plan": planned.plan.to_dict()}


def _time(planned: Any) -> str:
    if planned.step_s:
        return f"{format_seconds(planned.step_s)}, measured"
    return f"about {format_seconds(planned.estimated_step_s)}, estimated"


def _explain(cell: Cell, planned: Any) -> None:
    from rematlab.planner.export import maxtext, plain_jax
    from rematlab.planner.planning import TARGET_MARGIN

    margin = f", which leaves a margin of {TARGET_MARGIN:.0%}" * bool(
        cell.target and not cell.memory_limit
    )
    print(f"\nPlan:   {planned.plan.describe()}\nBatch:  {planned.batch_size}")
    print(f"Memory: {format_bytes(planned.peak_bytes)} per device, from the compiler")
    if planned.host_bytes:
        print(f"Host:   {format_bytes(planned.host_bytes)} per device, from the compiler")
    print(f"Budget: {format_bytes(planned.budget_bytes)}{margin}")
    print(f"Step:   {_time(planned)}\nFound in {count_of(planned.compiles, 'compile')}.")
    print(f"\n# As a plan file\n{planned.plan.to_yaml()}", end="")
    forms = {
        "plain JAX": lambda: plain_jax(planned.plan).rstrip(),
        "MaxText": lambda: maxtext(planned.plan, planned.batch_size / cell.devices),
    }
    for name, form in forms.items():
        try:
            print(f"\n# In {name}\n{form()}")
        except Unsupported as error:
            print(f"\n# Not in {name}: {error}.")


def _write_frontier(points: list[Any], source: Source, folder: Path) -> None:
    plans = [point.plan.replace(name=f"auto {n}") for n, point in enumerate(points, 1)]
    names = [f"auto_{n}.yaml" for n in range(1, len(plans) + 1)]
    for plan, name in zip(plans, names, strict=True):
        files.write_text(folder / name, plan.to_yaml())
    config = portable(source) | {"policies": NAMED + names}
    files.write_text(folder / "config.yaml", yaml.safe_dump(config, allow_unicode=True))
    command = shlex.join(map(str, ["rematlab", "run", folder / "config.yaml", "-o", folder]))
    _say(f"To draw these plans over the named policies: {command}")


def plan_cell(
    cell: Cell, source: Source, question: str, output: Path | None, as_json: bool
) -> None:
    """Answer `fastest`, `largest_batch` or `frontier`."""
    if output and output.exists() and output.is_dir() != (question == "frontier"):
        raise InputError(f"-o: {output} must be a {'file' if output.is_dir() else 'folder'}")
    open_settings = {"batch_size": "to be found"} if question == "largest_batch" else {}
    (_say if as_json else print)(assumed(cell, **open_settings))
    keep_freed_memory()
    with jax_for(cell):
        from rematlab.planner import planning

        answer = getattr(planning, question)(cell, _say)
    if question != "frontier":
        print(json.dumps(_as_dict(answer), indent=2)) if as_json else _explain(cell, answer)
    elif as_json:
        print(json.dumps({"frontier": list(map(_as_dict, answer))}, indent=2))
    else:
        rows = ((format_bytes(p.peak_bytes), _time(p), p.plan.describe()) for p in answer)
        print_table(("peak, from the compiler", "step", "plan"), rows)
    if output and question == "frontier":
        _write_frontier(answer, source, output)
    elif output:
        files.write_text(output, answer.plan.to_yaml())
