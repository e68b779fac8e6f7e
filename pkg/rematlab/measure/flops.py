"""Counts matmul FLOPs from a jaxpr. XLA's own cost analysis counts a loop's body only once."""

import math
import re
from collections.abc import Iterator
from typing import Any

from jax.extend.core import jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

from rematlab.remat.binomial import TRIPS_SCOPE

_TRIPS = re.compile(TRIPS_SCOPE.format(total=r"(\d+)", calls=r"(\d+)"))


def live(closed_jaxpr: Any) -> Any:
    """The jaxpr without the equations that no output needs."""
    return dce_jaxpr(closed_jaxpr.jaxpr, True, instantiate=True)[0]


def equations(jaxpr: Any) -> Iterator[Any]:
    """Every equation, at any depth."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def matmul_flops(jaxpr: Any) -> float:
    """FLOPs over all devices, two for each multiply-add. Of a branch, the dearer side counts."""
    return float(sum(map(_equation_flops, jaxpr.eqns)))


def _equation_flops(equation: Any) -> float:
    name, params = equation.primitive.name, equation.params
    if name == "dot_general":
        contracted = (equation.invars[0].aval.shape[i] for i in params["dimension_numbers"][0][0])
        return 2 * math.prod(equation.outvars[0].aval.shape) * math.prod(contracted)
    if name.startswith("dot_product_attention_"):
        # cuDNN's kernel is opaque: two matmuls forward and five backward, halved if causal.
        q, k = (var.aval.shape for var in equation.invars[:2])
        share = 0.5 if "CAUSAL" in str(params["mask_type"]) else 1
        return (5 if "bwd" in name else 2) * 2 * math.prod(q) * k[1] * share
    inner = [matmul_flops(jaxpr) for jaxpr in jaxprs_in_params(params)]
    if name == "cond":
        return max(inner)
    if name == "scan":
        return sum(inner) * params["length"]
    if name == "shard_map":
        return sum(inner) * params["mesh"].size
    if name == "while" and sum(inner):
        declared = _TRIPS.search(str(equation.source_info.name_stack))
        if not declared:
            raise ValueError("cannot count the matmuls of a while loop with no declared trip count")
        return sum(inner) * int(declared[1]) / int(declared[2])
    return sum(inner)
