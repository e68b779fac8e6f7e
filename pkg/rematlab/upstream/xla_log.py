"""Keeps from the terminal what XLA logs of a program's size, which is not our answer.

XLA's GPU compiler holds a program against a limit of its own, and may count what is on the host. So
it calls a step that fits "an error in the calculation", and misstates one that does not.
"""

import os
import shutil
import subprocess
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

LEVEL_VARIABLE, ONLY_FATAL = "TF_CPP_MIN_LOG_LEVEL", "3"
_SIZE_LINES = (
    "] The byte size of input/output arguments (",
    "] Can't reduce memory use below ",
)
_STDERR = 2
_DRAIN_S = 1
# Threads that compile at the same time share one filter.
_lock, _filter, _users = threading.Lock(), ExitStack(), 0


@contextmanager
def _filtered_stderr(grep: str) -> Iterator[None]:
    # A process of its own still passes on the last words of a compiler that aborts this one.
    command = [grep, "-avF", "--line-buffered", *(f"-e{line}" for line in _SIZE_LINES)]
    child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=_STDERR, start_new_session=True)
    assert child.stdin
    original = os.dup(_STDERR)
    with child.stdin:
        os.dup2(child.stdin.fileno(), _STDERR)
    try:
        yield
    finally:
        os.dup2(original, _STDERR)
        os.close(original)
        # A process that another thread started in the meantime may keep the pipe open.
        with suppress(subprocess.TimeoutExpired):
            child.wait(_DRAIN_S)


@contextmanager
def without_size_lines() -> Iterator[None]:
    """Drops those lines from this process's stderr, and passes on all else as it comes.

    XLA reads its log level only once, before a library can set it. A level of 0 asks for all lines.
    """
    global _users
    grep = shutil.which("grep")
    if not grep or os.environ.get(LEVEL_VARIABLE) == "0":
        yield
        return
    with _lock:
        if not _users:
            # A process may have no stderr, or no room for another process.
            with suppress(OSError):
                _filter.enter_context(_filtered_stderr(grep))
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _filter.close()
