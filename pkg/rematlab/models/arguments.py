"""Fits a config's keys and values to the parameters of a user's function."""

import contextlib
import inspect
from collections.abc import Callable, Collection, Mapping

from rematlab.spec.errors import InputError, located, quote

_TRUTHS = {"yes": True, "on": True, "y": True, "no": False, "off": False, "n": False}


def _parameter_name(key: str, names: Collection[str]) -> str:
    """The parameter of that name, or else the one that differs only in letter case."""
    if key in names:
        return key
    if key.lower() in names:
        return key.lower()
    alike = [name for name in names if name.lower() == key.lower()]
    return alike[0] if len(alike) == 1 else key


def _as_declared(value: object, parameter: inspect.Parameter) -> object:
    """The value in the parameter's type, where a config's text alone does not tell the type."""
    annotation = parameter.annotation
    declared = getattr(annotation, "__name__", str(annotation)).removesuffix(" | None")
    if declared == "str":
        if isinstance(value, bool | float):
            raise InputError(f"takes text, and got {quote(value)}. Quote it twice: '\"text\"'")
        return str(value) if isinstance(value, int) else value
    if not isinstance(value, str):
        return value
    if annotation is parameter.empty:
        declared = type(parameter.default).__name__
    if value == "None" and declared != "str":
        return None
    if declared == "bool":
        return _TRUTHS.get(value.lower(), value)
    if declared in ("int", "float"):
        for number in (int, float):
            with contextlib.suppress(ValueError):
                return number(value)
    return value


def fitted(function: Callable[..., object], given: Mapping[str, object]) -> dict[str, object]:
    """The keyword arguments that a config's `given` keys mean for `function`."""
    parameters = inspect.signature(function).parameters
    arguments: dict[str, object] = {}
    for key, value in given.items():
        name = _parameter_name(key, parameters)
        with located(key):
            if name in arguments:
                raise InputError(f"gives {name} a second value. Keep one of them")
            arguments[name] = _as_declared(value, parameters[name]) if name in parameters else value
    return arguments
