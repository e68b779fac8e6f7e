"""Recognises an error that says that another rank is gone."""

import re

from rematlab.runtime.exhaustion import is_from_xla

# The words of Gloo, of NCCL and of the coordination service. A status alone says too little: a
# missing PTX compiler is UNAVAILABLE too.
_PEER_IS_GONE = re.compile(
    r"\bGloo .*failed|remote process exited|unhandled system error"
    r"|[Cc]oordination ?[Ss]ervice|Barrier timed out|Shutdown barrier|GetKeyValue\(\) timed out"
)


def is_lost_rank(error: BaseException) -> bool:
    """Whether XLA raised this because a process that it works with has died or does not answer."""
    return is_from_xla(error) and bool(_PEER_IS_GONE.search(str(error)))
