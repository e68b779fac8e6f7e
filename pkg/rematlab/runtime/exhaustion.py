"""Recognises an error that says that memory ran out, on a device or on the host."""

import re

# The allocators' and compilers' words. A GPU's autotuner puts them lines below an INTERNAL status.
_RAN_OUT = re.compile(
    r"RESOURCE_EXHAUSTED|[Oo]ut of (host )?memory|CUDA_ERROR_OUT_OF_MEMORY|_STATUS_ALLOC_FAILED"
    r"|Failed to allocate (request for|\d)"
)
_XLA_STATUS = re.compile(r"[A-Z_]{7,}: ")
_MAX_REASON = 300


def is_from_xla(error: BaseException) -> bool:
    """Whether it is a status of XLA: JAX raises one as a RuntimeError, or as a ValueError."""
    return isinstance(error, RuntimeError | ValueError) and bool(_XLA_STATUS.match(str(error)))


def is_out_of_memory(error: BaseException) -> bool:
    """Whether Python or XLA raised this for lack of memory, in compiling or in running."""
    if isinstance(error, MemoryError):
        return True
    return is_from_xla(error) and bool(_RAN_OUT.search(str(error)))


def memory_reason(error: BaseException) -> str:
    """One short line of an out-of-memory error: the one that says so."""
    lines = str(error).splitlines() or ["out of host memory"]
    for line in lines:
        if match := _RAN_OUT.search(line):
            # An autotuner's line may start with the whole text of an instruction.
            start = match.start() if match.end() > _MAX_REASON // 2 else 0
            return line[start:].strip()[:_MAX_REASON]
    return lines[0][:_MAX_REASON]
