"""The settings for fine-tuning: LoRA adapters on a frozen model."""

from typing import Annotated, Any, Self

import pydantic
from pydantic import BeforeValidator

from rematlab.spec.errors import InputError
from rematlab.spec.values import NULLABLE, ONE_OR_MANY, Name, Positive, Value, between, one_of

FROZEN_DTYPES = ("bfloat16", "int8", "int4")
_FOUR_BITS = ("4bit", "4-bit", "4 bit")


def _four_bits(value: Any) -> Any:
    return "int4" if str(value).strip().lower() in _FOUR_BITS else value


def _names(value: Any) -> Any:
    """A flag gives its list as one text."""
    words = (word for entry in value for word in str(entry).strip("[]").replace(",", " ").split())
    return tuple(sorted({word.lower() for word in words}))


class TuningSettings(Value):
    """The fields of a ModelSpec that freeze it.

    Attributes:
        lora_rank: Freezes a built-in or `hf:` transformer, and trains adapters of this rank.
        lora_alpha: An adapter's product is scaled by this over the rank. By default, the rank.
        lora_matrices: By default all of `query`, `key`, `value`, `out`, `mlp_gate`, `mlp_in` and
            `mlp_out`; in latent attention `kv_down`, `kv_up`, `query_down` and `query_up`. Routed
            experts, routers and tables take no adapter.
        frozen_dtype: `bfloat16`, `int8` or `int4`; by default `param_dtype`. Integers are evenly
            spaced, unlike NF4, with a scale for every 64 or 32 weights. Tables and routers are
            then bfloat16.
    """

    lora_rank: Annotated[Annotated[int, between(1, 4096)] | None, NULLABLE] = None
    lora_alpha: Annotated[Positive | None, NULLABLE] = None
    lora_matrices: Annotated[tuple[Name, ...], BeforeValidator(_names), ONE_OR_MANY] = ()
    frozen_dtype: Annotated[
        Annotated[str, one_of("frozen dtype", *FROZEN_DTYPES), BeforeValidator(_four_bits)] | None,
        NULLABLE,
    ] = None

    @pydantic.model_validator(mode="after")
    def _something_trains(self) -> Self:
        for name in TuningSettings.model_fields:
            if getattr(self, name) and not self.lora_rank:
                raise InputError(f"{name}: is for LoRA. Give a lora_rank too, such as 16")
        return self

    @property
    def lora_scale(self) -> float:
        """What an adapter's product is multiplied by."""
        return self.lora_alpha / self.lora_rank if self.lora_alpha and self.lora_rank else 1


TUNING_KEYS = tuple(TuningSettings.model_fields)
