"""The undocumented protocol by which NNX's own transforms carry changes to objects out of a trace.

Within `update_context`: `split` the objects, `merge` copies inside the trace, `split` the copies,
and `merge` outside it, which changes the objects in place. NNX is imported only on use, since
Flax 0.12.12 cannot import it under JAX 0.12.2.

Checked on Flax 0.12.8 and 0.12.12.
"""

from contextlib import AbstractContextManager
from typing import Any

_TAG = "rematlab.checkpoint"


def update_context() -> AbstractContextManager[Any]:
    """Within this, `split` and `merge` remember which copy stands for which object."""
    from flax import nnx

    return nnx.update_context(_TAG)


def split(objects: Any) -> tuple[Any, Any]:
    """The graph definition and the state of some NNX objects."""
    from flax import nnx

    with nnx.split_context(_TAG) as context:
        return context.split(objects)


def merge(graph: Any, state: Any, *, in_trace: bool) -> Any:
    """Make copies for the trace; or after it, update the objects that were split first."""
    from flax import nnx

    with nnx.merge_context(_TAG, in_trace) as context:
        return context.merge(graph, state)
