"""Loads a workload from the user's own file."""

import functools
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from rematlab.analysis.absent import tracing_for
from rematlab.models.arguments import fitted
from rematlab.models.from_step import FromStep
from rematlab.spec.cell import Cell
from rematlab.spec.errors import InputError, located, unknown
from rematlab.spec.model import UserModel
from rematlab.workload import Workload

# The settings that a workload's function gets if it has an argument of that name.
OFFERED = ("seq_len", "dtype", "param_dtype", "kernels")


@functools.cache
def _module(path: str, digest: str) -> Any:
    # As when the file is run as a script, it may import what lies beside it.
    sys.path.insert(0, str(Path(path).parent))
    spec = importlib.util.spec_from_file_location(f"rematlab_user_{digest}", path)
    assert spec
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # Cached bytecode goes by whole seconds and size, and can miss a quick edit.
    exec(compile(Path(path).read_bytes(), path, "exec"), vars(module))
    return module


def attribute_of(model: UserModel) -> Any:
    """What the file defines under that name."""
    names = vars(_module(model.path, model.digest))
    if model.attribute not in names:
        with located(model.path):
            raise unknown("name", model.attribute, (n for n in names if not n.startswith("_")))
    return names[model.attribute]


def arguments_of(model: UserModel) -> dict[str, object]:
    """The config's arguments, as the model's function gets them."""
    made = attribute_of(model)
    with located(f"{model.path}:{model.attribute}"):
        return fitted(made, model.arguments) if callable(made) else model.arguments


def ignored_settings(cell: Cell) -> list[str]:
    """The cell's settings that its model does not take."""
    if not isinstance(cell.model, UserModel):
        return []
    made = attribute_of(cell.model)
    taken = inspect.signature(made).parameters if callable(made) else {}
    return [name for name in OFFERED if name not in taken]


def user_model(
    cell: Cell, training: bool = True, devices: Callable[[], list[jax.Device]] = jax.devices
) -> Workload | FromStep:
    """The named Workload or step, or what the named function returns.

    Args:
        devices: Gives those of the cell, for a function that needs the argument `devices`.
    """
    model = cell.model
    assert isinstance(model, UserModel)
    # Making a model often calls it, as Flax's `init` does.
    with tracing_for(cell.target):
        made, place = attribute_of(model), f"{model.path}:{model.attribute}"
    given = arguments_of(model)
    if both := set(OFFERED) & {key.lower() for key in given}:
        raise InputError(f"{place}: {min(both)} is a setting of the grid. Give it there")
    if callable(made):
        settings = {name: getattr(cell, name) for name in OFFERED}
        arguments = {k: v for k, v in settings.items() if k not in ignored_settings(cell)}
        taken = inspect.signature(made).parameters
        if "training" in taken:
            arguments["training"] = training
        if (
            "devices" in taken.keys() - given
            and taken["devices"].default is inspect.Parameter.empty
        ):
            arguments["devices"] = devices()
        try:
            inspect.signature(made).bind(**arguments, **given)
        except TypeError as error:
            raise InputError(f"{place}: {error}. Change the function or the config") from None
        with tracing_for(cell.target):
            made = made(**arguments, **given)
    elif given:
        raise InputError(f"{place}: takes no {min(given)}. Make it a function")
    if not isinstance(made, Workload | FromStep):
        raise InputError(
            f"{place}: gives a {type(made).__name__}. Give a rematlab.Workload, or "
            "rematlab.from_step(step, make_args)"
        )
    if isinstance(made, Workload) and made.sample_batch is None:
        raise InputError(f"{place}: has no sample_batch. Add one, to measure the model on")
    return made


def user_workload(cell: Cell, training: bool = True) -> Workload:
    """`user_model`, for a use that has to build the step itself."""
    if isinstance(made := user_model(cell, training), FromStep):
        raise InputError(
            f"model: {cell.model.name} is a step of your own, and this needs a Workload. "
            "Train it in your own loop, with rematlab.jit"
        )
    return made


def user_traceback(error: BaseException, cell: Cell) -> str | None:
    """The traceback from the user's first frame on, if the error passed through their file."""
    if not isinstance(cell.model, UserModel):
        return None
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename != cell.model.path:
        frames = frames.tb_next
    return frames and "".join(traceback.format_exception(type(error), error, frames, chain=False))
