"""`rematlab plan`: the fastest plan that fits, in forms that can be used."""

import json
import re
import shlex
import sys
from pathlib import Path
from typing import Any

import yaml

from rematlab.cli.flags import assumed
from rematlab.cli.run import portable
from rematlab.cli.terminal import print_table
from rematlab.cli.with_jax import jax_for, settings_not_taken
from rematlab.results import files
from rematlab.results.ownership import Output
from rematlab.spec.cell import Cell
from rematlab.spec.config import DEFAULT_AXES, Source
from rematlab.spec.errors import InputError, Unsupported
from rematlab.spec.units import count_of, format_bytes, format_seconds

NAMED = [*DEFAULT_AXES["policies"], "minimal_with_context", "sqrt", "minimum_memory"]
_FRONTIER_PLAN = re.compile(r"auto_[1-9]\d?\.yaml")


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def _as_dict(planned: Any) -> dict[str, Any]:
    known = {key: value for key, value in vars(planned).items() if value is not None}
    return known | {"plan": planned.plan.to_dict()}


def _time(planned: Any) -> str:
    if planned.step_s:
        return f"{format_seconds(planned.step_s)}, measured"
    if planned.estimated_step_s is None:
        return "unknown, since not all of its work can be counted"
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


def _check_output(output: Path, question: str) -> None:
    if output.exists() and output.is_dir() != (question == "frontier"):
        raise InputError(f"-o: {output} must be a {'file' if output.is_dir() else 'folder'}")
    if question == "frontier":
        # How many plans there are is known only after the search.
        plans = sorted(filter(_FRONTIER_PLAN.fullmatch, files.names_in(output)))
        Output(output, "plan").check(["config.yaml", *plans])
    else:
        Output(output.parent, "plan").check([output.name])


def _write_frontier(points: list[Any], source: Source, folder: Path) -> None:
    plans = [point.plan.replace(name=f"auto {n}") for n, point in enumerate(points, 1)]
    names = [f"auto_{n}.yaml" for n in range(1, len(plans) + 1)]
    texts = {name: plan.to_yaml() for plan, name in zip(plans, names, strict=True)}
    config = yaml.safe_dump(portable(source) | {"policies": NAMED + names}, allow_unicode=True)
    Output(folder, "plan").write(texts | {"config.yaml": config})
    command = shlex.join(map(str, ["rematlab", "run", folder / "config.yaml", "-o", folder]))
    _say(f"To draw these plans over the named policies: {command}")


def plan_cell(
    cell: Cell, source: Source, question: str, output: Path | None, as_json: bool
) -> None:
    """Answer `fastest`, `largest_batch` or `frontier`."""
    if output:
        _check_output(output, question)
    open_settings = {"batch_size": "to be found"} if question == "largest_batch" else {}
    with jax_for(cell, "pooled"):
        from rematlab.planner import planning

        (_say if as_json else print)(assumed(cell, settings_not_taken(cell), **open_settings))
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
        Output(output.parent, "plan").write({output.name: answer.plan.to_yaml()})
