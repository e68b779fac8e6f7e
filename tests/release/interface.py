"""Describes the public interface of whichever rematlab is imported, as JSON."""

import dataclasses
import inspect
import json
import re
import sys
from pathlib import Path

import typer

import rematlab
from rematlab.analysis.inspection import Inspection
from rematlab.cli.app import app
from rematlab.loop.fit import Trained
from rematlab.results import schema
from rematlab.search.planned import Planned
from rematlab.spec import catalog, cell, config, model, plan, target, training
from rematlab.train.step import TrainStep

# Users get these from public functions, without importing them.
RETURNED = (TrainStep, Planned, Trained, Inspection)


def _name(kind):
    """As the records have it. Users never write these names."""
    return "Step" if kind is TrainStep else kind.__name__


def _parameters(function):
    def default(one):
        is_plain = isinstance(one.default, str | int | float | tuple | None)
        return "required" if one.default is one.empty else repr(one.default) if is_plain else "any"

    parameters = inspect.signature(function).parameters.values()
    return [[one.name, one.kind.name, default(one)] for one in parameters]


def _members(kind):
    own = (base for base in kind.__mro__ if base.__module__.startswith("rematlab"))
    names = {name for base in own for name in vars(base) if name == "__call__" or name[0] != "_"}
    return sorted(name for name in names if not name.startswith("model_"))


def _signatures():
    found = {}
    for name in rematlab.__all__:
        thing = getattr(rematlab, name)
        if inspect.isfunction(thing) or dataclasses.is_dataclass(thing) or name == "Context":
            found[name] = _parameters(thing)
    for kind in _classes():
        for name in _members(kind):
            if inspect.isfunction(member := getattr(kind, name)) or inspect.ismethod(member):
                found[f"{_name(kind)}.{name}"] = _parameters(member)
    return found


def _classes():
    public = (getattr(rematlab, name) for name in rematlab.__all__)
    return [*filter(inspect.isclass, public), *RETURNED]


def _fields(kind):
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    return [field.name for field in fields]


def _rules():
    workflow = Path(rematlab.__file__).parents[2] / "workflow"
    texts = (path.read_text() for path in [workflow / "Snakefile", *workflow.glob("rules/*.smk")])
    pattern = r"^(?:rule|use rule \w+ as) (\w+)"
    return sorted(name for text in texts for name in re.findall(pattern, text, re.MULTILINE))


def describe():
    commands = typer.main.get_command(app).commands
    tables = schema.TABLES | {"metrics": schema.METRICS, "convergence": schema.CONVERGENCE}
    values = [cell.Cell, plan.Plan, plan.LayerRule, model.ModelSpec, target.Target]
    values += [config.Options, training.Training, training.DataSet]
    names = {
        "rematlab": rematlab.__all__,
        "config keys": config.KEYS,
        "training's cell keys": training.CELL_KEYS,
        "models": catalog.MODELS,
        "policies": catalog.POLICIES,
        "targets": target.TARGETS,
        "choices": (*cell.DTYPES, *cell.OPTIMIZERS, *cell.KERNELS, *cell.SHARDINGS),
        "statuses": schema.STATUSES,
        "rules": _rules(),
        **{f"keys of {_name(kind)}": kind.model_fields for kind in values},
        **{f"members of {_name(k)}": {*_members(k), *_fields(k)} for k in _classes()},
        **{
            f"flags of {name}": [flag for one in command.params for flag in one.opts]
            for name, command in commands.items()
        },
        **{
            f"columns of {name}": [f"{key}: {column.type}" for key, column in table.items()]
            for name, table in tables.items()
        },
    }
    return {"names": {k: sorted(v) for k, v in names.items()}, "signatures": _signatures()}


if __name__ == "__main__":
    json.dump(describe(), sys.stdout, indent=1)
