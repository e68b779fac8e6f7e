"""The description of a model."""

from typing import Annotated, Self

import pydantic
from pydantic import Field

from rematlab.spec.errors import InputError
from rematlab.spec.values import NULLABLE, Name, Value, between, one_of

MAX_LAYERS = 4096
Size = Annotated[int, between(1, 2**20)]

# Beside name, layers and width, which all have.
FAMILY_FIELDS = {
    "transformer": ("mlp", "heads", "dropout", "mask", "residual"),
    "mlp": ("dropout",),
    "matmul_chain": (),
}


class ModelSpec(Value):
    """Sizes and options of a built-in model. A field that its family lacks is None."""

    name: Name
    family: Annotated[str, one_of("family", *FAMILY_FIELDS)]
    layers: Annotated[int, between(1, MAX_LAYERS)]
    width: Size
    mlp: Annotated[Size | None, NULLABLE] = None
    heads: Annotated[Size | None, NULLABLE] = None
    dropout: Annotated[float, Field(ge=0, lt=1)] | None = None
    mask: Annotated[str, one_of("mask", "causal", "none", "given")] | None = None
    residual: Annotated[str, one_of("residual", "plain", "reversible")] | None = None

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        for field in FAMILY_FIELDS["transformer"]:
            applies = field in FAMILY_FIELDS[self.family]
            if applies and getattr(self, field) is None:
                raise InputError(f"{field}: has no value. Give one, or remove the key")
            if not applies and getattr(self, field) is not None:
                raise InputError(f"{field}: not a setting of {self.family} models. Remove it")
        if self.heads and self.width % self.heads:
            raise InputError(
                f"heads: {self.heads} does not divide width {self.width}. Change one of them"
            )
        return self

    @property
    def has_sequence(self) -> bool:
        """Whether `seq_len` means anything to this model."""
        return self.family == "transformer"
