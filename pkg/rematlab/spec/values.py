"""The base of every validated value, and the field types they share."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Annotated, Any, Self

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field

from rematlab.spec.errors import InputError, quote, unknown
from rematlab.spec.yaml_text import NULLS


class Value(pydantic.BaseModel):
    """Immutable, hashable, and strict about unknown keys."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        for key in data if isinstance(data, dict) else ():
            if key not in cls.model_fields:
                raise unknown("key", key, cls.model_fields)
        return data

    @classmethod
    def parse(cls, data: Any) -> Self:
        """Validate a user's data, raising one readable InputError."""
        try:
            return cls.model_validate(data)
        except pydantic.ValidationError as error:
            raise explain(error) from None

    def replace(self, **changes: Any) -> Self:
        """A validated copy with some fields changed."""
        return self.parse(dict(self) | changes)


def explain(error: pydantic.ValidationError) -> InputError:
    """The first of pydantic's complaints, as `key[index]: what is wrong`."""
    first = error.errors()[0]
    place = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in first["loc"]).lstrip(".")
    if first["type"] == "value_error":
        message = str(first["ctx"]["error"])
    elif first["type"] == "missing":
        message = "missing. Add this key"
    else:
        message = f"{quote(first['input'])} {first['msg'].removeprefix('Input ')}"
    return InputError(f"{place}: {message}" if place else message)


def one_of(kind: str, *names: str) -> BeforeValidator:
    """Accepts one of some names, in any letter case."""

    def check(value: Any) -> str:
        name = str(value).strip().lower()
        if name not in names:
            raise unknown(kind, value, names)
        return name

    return BeforeValidator(check)


def whole_number(low: int, high: int) -> Callable[[Any], int]:
    """Reads `2`, `"2"`, `2.0` and `2e3`, but not `true` or `2.5`."""

    def check(value: Any) -> int:
        text = str(value).strip()
        if re.fullmatch(r"[1-9]\d{0,2}\.000", text):
            raise InputError(f"{quote(value)} is ambiguous. Write it without the point")
        try:
            number = float(text)
        except ValueError:
            number = float("nan")
        if not (number.is_integer() and low <= number <= high):
            raise InputError(f"{quote(value)} must be a whole number from {low:,} to {high:,}")
        return int(number)

    return check


def between(low: int, high: int) -> BeforeValidator:
    """Accepts a whole number in a closed range."""
    return BeforeValidator(whole_number(low, high))


def _as_tuple(value: Any) -> Any:
    return () if value is None else value if isinstance(value, list | tuple) else (value,)


def _null_words(value: Any) -> Any:
    return None if isinstance(value, str) and value.strip().lower() in NULLS else value


def _printable(name: str) -> str:
    if not name.strip() or not name.isprintable() or len(name) > 80:
        raise InputError(f"{quote(name)} must be 1 to 80 printable characters")
    return name.strip()


ONE_OR_MANY = BeforeValidator(_as_tuple)
# Snakemake hands over `--config key=null` as text.
NULLABLE = BeforeValidator(_null_words)

Size = Annotated[int, between(1, 2**20)]
MaybeSize = Annotated[Size | None, NULLABLE]
Positive = Annotated[float, Field(gt=0)]
Name = Annotated[str, Field(coerce_numbers_to_str=True), AfterValidator(_printable)]

Row = dict[str, Any]
