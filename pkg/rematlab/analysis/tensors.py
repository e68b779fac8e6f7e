"""Describes a saved tensor: its name, the line that made it, and its size."""

import jax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from rematlab.ir.jaxprs import source_line
from rematlab.ir.sizes import array_bytes
from rematlab.spec.values import Row


def tensor_row(name: str, source: str, aval: ShapedArray | jax.ShapeDtypeStruct, count: int) -> Row:
    """A row of the residuals table."""
    return {
        "name": name,
        "source": source,
        "shape": f"[{', '.join(map(str, aval.shape))}]",
        "dtype": str(aval.dtype),
        "count": count,
        "bytes": count * array_bytes(aval),
        "memory": "host"
        if getattr(aval, "memory_space", None) == jax.memory.Space.Host
        else "device",
    }


def name_and_source(maker: JaxprEqn) -> tuple[str, str]:
    """What to call an equation's result, and the file and line that made it."""
    name = maker.params["name"] if maker.primitive.name == "name" else f"({maker.primitive})"
    return name, source_line(maker)
