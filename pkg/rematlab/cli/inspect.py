"""`rematlab inspect`: one cell, compiled but not run."""

import json
import os
from typing import Any

from rematlab.cli.terminal import print_table
from rematlab.measure.supervisor import cell_environment
from rematlab.results.collect import settings_row
from rematlab.spec.cell import Cell
from rematlab.spec.config import DEFAULT_AXES, Source, load_config
from rematlab.spec.errors import located
from rematlab.spec.units import format_bytes
from rematlab.spec.yaml_text import parse_yaml

MAX_TENSORS = 25


def cell_from_flags(model: str, policy: str, flags: dict[str, Any]) -> Cell:
    """The one cell that a command line describes, validated as a config would be."""
    values = {key: v for key, v in flags.items() if key in DEFAULT_AXES and v is not None}
    for key, text in (("models", model), ("policies", policy)):
        with located(key):
            values[key] = parse_yaml(text) if text.lstrip().startswith("{") else text
    return load_config([Source("command line", values)]).cells[0]


def inspect_cell(cell: Cell, with_jaxpr: bool, as_json: bool) -> None:
    """Print a cell's settings, memory, saved tensors and recomputed work."""
    os.environ.update(cell_environment(cell))
    # JAX reads those variables when it is imported.
    import jax

    from rematlab.measure.compiling import analyse, without_recomputation
    from rematlab.measure.flops import live
    from rematlab.measure.program import Program
    from rematlab.measure.residuals import Parts

    jax.config.update("jax_enable_compilation_cache", False)
    row, saved, jaxpr = analyse(cell)
    plain = Program(without_recomputation(cell))
    kept = {(tensor["part"], tensor["name"], tensor["source"]) for tensor in saved}
    recomputed = [
        tensor
        for tensor in Parts(plain).saved(plain.cell.plan)
        if tensor["part"].startswith("stack")
        and (tensor["part"], tensor["name"], tensor["source"]) not in kept
    ]
    facts = settings_row(cell) | row | {"saved": saved, "recomputed": recomputed}
    if with_jaxpr:
        facts |= {"jaxpr": str(jaxpr), "jaxpr_without_recomputation": str(live(plain.traced.jaxpr))}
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
    def listed(values: dict[str, Any]) -> str:
        return ", ".join(f"{key} {'unset' if v in (None, '') else v}" for key, v in values.items())

    print(f"Model:    {listed(cell.model.model_dump(exclude_none=True))}")
    print(f"Plan:     {facts['plan']}\nSettings: {listed(cell.settings())}")
    print(f"Compiled for {facts['device_kind']} with JAX {facts['jax_version']}.\n")
    parts = [
        ("parameters", "param_bytes", f"counted: {facts['params']:,} in the model"),
        ("optimizer", "optimizer_bytes", "counted"),
        ("gradients", "gradient_bytes", "counted"),
        ("saved tensors", "saved_bytes", "counted"),
        ("temporaries", "temp_bytes", "compiler: holds the gradients and the saved tensors"),
        ("peak", "peak_bytes", "compiler"),
        ("host", "host_bytes", "compiler"),
        ("limit", "budget_bytes", "fits" if facts["status"] == "compiled" else "does not fit"),
    ]
    rows = ((label, format_bytes(facts[key]), note) for label, key, note in parts)
    print_table(("memory per device", "size", ""), rows)
    executed, plain = facts["executed_flops"], facts["model_flops"]
    print(
        f"\nMatmuls, counted: {executed / 1e9:,.2f} GFLOP a step; "
        f"{executed / plain - 1:.1%} over none."
    )
    _print_tensors("Saved for the backward pass", facts["saved"])
    _print_tensors("Recomputed (the policy none would save these)", facts["recomputed"])
    for warning in facts["warnings"].split(" | ") if facts["warnings"] else ():
        print(f"\nWarning: {warning}.")
    for key, title in (("jaxpr", "this plan"), ("jaxpr_without_recomputation", "no recomputation")):
        if key in facts:
            print(f"\nThe step's jaxpr with {title}:\n{facts[key]}")
