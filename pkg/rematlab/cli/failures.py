"""What a command says, and exits with, after an error that is no bug."""

import errno

from rematlab.spec.errors import Diverged, InputError, NothingFits, Unsupported

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def failure_of(error: Exception) -> tuple[str, int] | None:
    """The message and the exit code. None is for a bug, which needs its traceback."""
    if isinstance(error, InputError | Unsupported):
        return str(error), 2
    if isinstance(error, NothingFits | Diverged):
        return f"Error: {error}.", 1
    if isinstance(error, OSError) and error.errno in _NO_ROOM:
        place = error.filename or "the output"
        return (
            f"Error: cannot write {place}: {error.strerror}. Make room, and repeat the command.",
            1,
        )
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}. Check the path and its rights", 2
    return None
