"""The Python call stack that JAX records for each equation, which has no documented reader.

Checked on JAX 0.10.2, 0.11.2, 0.12.1 and 0.12.2.
"""

from types import CodeType

from jax.extend.core import JaxprEqn


def call_stack(equation: JaxprEqn) -> tuple[list[CodeType], list[int]]:
    """The functions that were running, innermost first, and the offset in each one's bytecode."""
    traceback = equation.source_info.traceback
    return ([], []) if traceback is None else traceback.raw_frames()
