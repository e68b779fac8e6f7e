"""`rematlab inspect`: one cell, compiled but not run."""

import json
from typing import Any

from rematlab.cli.flags import assumed
from rematlab.cli.terminal import print_table
from rematlab.cli.with_jax import jax_for
from rematlab.results.cell_row import settings_row
from rematlab.spec.cell import Cell
from rematlab.spec.errors import InputError
from rematlab.spec.plan import AUTO
from rematlab.spec.units import format_bytes, format_seconds

MAX_TENSORS = 25


def _ignored(facts: dict[str, Any]) -> list[str]:
    return facts["ignored"].split(", ") if facts["ignored"] else []


def _facts(cell: Cell, with_jaxpr: bool) -> dict[str, Any]:
    from rematlab.analysis.cell import analyse, without_recomputation
    from rematlab.analysis.flops import live
    from rematlab.analysis.program import Program
    from rematlab.analysis.residuals import Parts

    program = Program(cell)
    row, saved, _, jaxpr = analyse(program)
    plain = without_recomputation(program)
    facts = settings_row(cell) | row
    facts |= dict.fromkeys(_ignored(facts))
    if "saved_bytes" in row:
        with plain.tracing():
            every = Parts(plain).saved(plain.cell.plan)
        kept = {(tensor["part"], tensor["name"], tensor["source"]) for tensor in saved}
        facts["saved"] = saved
        facts["recomputed"] = [
            tensor
            for tensor in every
            if tensor["part"].startswith("stack")
            and (tensor["part"], tensor["name"], tensor["source"]) not in kept
        ]
    if with_jaxpr:
        facts |= {"jaxpr": str(jaxpr), "jaxpr_without_recomputation": str(live(plain.traced.jaxpr))}
    return facts


def inspect_cell(cell: Cell, with_jaxpr: bool, as_json: bool) -> None:
    """Print a cell's settings, memory, saved tensors and recomputed work."""
    if cell.plan == AUTO:
        raise InputError("--policy: auto is a search. Run `rematlab plan -o FILE`, and name that")
    with jax_for(cell):
        facts = _facts(cell, with_jaxpr)
    if as_json:
        print(json.dumps(facts | {"plan": cell.plan.to_dict()}, indent=2))
    else:
        _print(cell, facts)


def _print_tensors(title: str, tensors: list[dict[str, Any]]) -> None:
    print(f"\n{title}{'' if tensors else ': nothing'}")
    columns = ("part", "name", "shape", "dtype", "count", "bytes", "memory", "source")
    if tensors:
        shown = (
            tensor | {"bytes": format_bytes(tensor["bytes"])} for tensor in tensors[:MAX_TENSORS]
        )
        print_table(columns, ([str(tensor[key]) for key in columns] for tensor in shown))
    if len(tensors) > MAX_TENSORS:
        print(f"... and {len(tensors) - MAX_TENSORS} smaller ones; --json lists all.")


def _print(cell: Cell, facts: dict[str, Any]) -> None:
    print(f"{assumed(cell, _ignored(facts))}\nPlan:     {facts['plan']}")
    print(f"Compiled for {facts['device_kind']} with JAX {facts['jax_version']}.\n")
    parts = [
        ("parameters", "param_bytes", f"counted: {facts['params']:,} in the model"),
        ("optimizer", "optimizer_bytes", "counted"),
        ("gradients", "gradient_bytes", "counted"),
        ("saved tensors", "saved_bytes", "counted"),
        ("temporaries", "temp_bytes", "compiler: holds the gradients and the saved tensors"),
        ("peak", "peak_bytes", "compiler"),
        ("host", "host_bytes", "compiler"),
        ("sent to others", "collective_bytes", "compiler: in one step"),
        ("limit", "budget_bytes", "fits" if facts["status"] == "compiled" else "does not fit"),
    ]
    rows = (
        (label, format_bytes(facts[key]), note)
        for label, key, note in parts
        if facts.get(key) is not None
    )
    print_table(("memory per device", "size", ""), rows)
    if executed := facts.get("executed_flops"):
        extra = executed / facts["model_flops"] - 1
        print(f"\nMatmuls, counted: {executed / 1e9:,.2f} GFLOP a step; {extra:.1%} over none.")
    if "estimated_step_s" in facts:
        print(f"Step time, estimated: {format_seconds(facts['estimated_step_s'])}.")
    if "substituted" in facts:
        print(f"Compiled with {facts['substituted']}.")
    if "saved" in facts:
        _print_tensors("Saved for the backward pass", facts["saved"])
        _print_tensors("Recomputed (the policy none would save these)", facts["recomputed"])
    for warning in facts["warnings"].split(" | ") if facts["warnings"] else ():
        print(f"\nWarning: {warning}.")
    for key, title in (("jaxpr", "this plan"), ("jaxpr_without_recomputation", "no recomputation")):
        if key in facts:
            print(f"\nThe step's jaxpr with {title}:\n{facts[key]}")
