"""Turns SIGTERM and Ctrl-C into a request to save and stop."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType

from rematlab.runtime.launch import SAVING_FIRST


class Stop(threading.Event):
    """Set once a run is asked to stop. `by_user` says whether that was Ctrl-C."""

    by_user = False


@contextlib.contextmanager
def on_signals(stop: Stop) -> Iterator[None]:
    """SIGTERM and the first Ctrl-C set the event. A second Ctrl-C acts as it does outside."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = {n: signal.getsignal(n) or signal.SIG_DFL for n in (signal.SIGTERM, signal.SIGINT)}

    def interrupted(number: int, frame: FrameType | None) -> None:
        signal.signal(signal.SIGINT, before[signal.SIGINT])
        stop.by_user = True
        stop.set()
        # The signal may have come in the middle of a write to sys.stderr.
        os.write(2, SAVING_FIRST)

    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    if before[signal.SIGINT] != signal.SIG_IGN:
        signal.signal(signal.SIGINT, interrupted)
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
