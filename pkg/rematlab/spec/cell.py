"""A Cell: one point of the grid, with concrete values only."""

import json
import os
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field

from rematlab.spec.errors import InputError, located, quote
from rematlab.spec.model import ModelSpec
from rematlab.spec.plan import Plan
from rematlab.spec.units import count_of, parse_bytes
from rematlab.spec.values import NULLABLE, Value, between, one_of
from rematlab.spec.yaml_text import read_yaml

CELL_VERSION = 1
DTYPES = ("float32", "bfloat16", "float16")
OPTIMIZERS = ("sgd", "adamw", "adafactor")
KERNELS = ("tuned", "reference")
SHARDINGS = ("dp", "shard_map")
TARGETS = ("local",)


def _flags(value: Any) -> str:
    words = ("" if value is None else str(value)).split()
    for word in words:
        # XLA reads a value that does not start with a dash as the name of a file of flags.
        if not word.startswith("--") or not word.isprintable():
            raise InputError(f"{quote(word)} is not a flag. Write flags like --xla_name=value")
    return " ".join(words)


class Cell(Value):
    """Everything that decides what is measured."""

    model: ModelSpec
    plan: Plan
    devices: Annotated[int, between(1, 4096)] = 1
    batch_size: Annotated[int, between(1, 2**24)] = 8
    seq_len: Annotated[Annotated[int, between(1, 2**22)] | None, NULLABLE] = 256
    dtype: Annotated[str, one_of("dtype", *DTYPES)] = "float32"
    param_dtype: Annotated[str, one_of("dtype", *DTYPES)] = "float32"
    optimizer: Annotated[str, one_of("optimizer", *OPTIMIZERS)] = "sgd"
    kernels: Annotated[str, one_of("kernels", *KERNELS)] = "tuned"
    sharding: Annotated[str, one_of("sharding", *SHARDINGS)] = "dp"
    target: Annotated[str, one_of("target", *TARGETS)] = "local"
    xla_flags: Annotated[str, BeforeValidator(_flags)] = ""
    memory_limit: Annotated[
        Annotated[int, Field(gt=0, lt=2**62), BeforeValidator(parse_bytes)] | None, NULLABLE
    ] = None
    memory_fraction: Annotated[Annotated[float, Field(gt=0, le=1)] | None, NULLABLE] = None

    @property
    def label(self) -> str:
        """A few words for a progress line."""
        return f"{self.model.name}, {self.plan.name}, {count_of(self.devices, 'device')}"

    def settings(self) -> dict[str, Any]:
        """The fields that are neither model nor plan."""
        return {key: value for key, value in self if key not in ("model", "plan")}

    def to_json(self) -> str:
        """The canonical text of a cell file: equal cells give equal text."""
        parts = {"model": self.model.model_dump(exclude_none=True), "plan": self.plan.to_dict()}
        return json.dumps(
            {"version": CELL_VERSION} | parts | self.settings(), sort_keys=True, ensure_ascii=False
        )

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        """Read a cell file."""
        data = read_yaml(Path(path))
        with located(path):
            version = str(data.pop("version", 1))
            if version != str(CELL_VERSION):
                raise InputError(f"version: {quote(version)} is unknown. Upgrade rematlab")
            if isinstance(data.get("plan"), dict):
                with located("plan"):
                    data["plan"] = Plan.from_dict(data["plan"])
            cell = cls.parse(data)
            if cell.model.has_sequence and cell.seq_len is None:
                raise InputError("seq_len: has no value. Give the number of tokens")
            return cell
