"""One stage of one cell, in a fresh process that the supervisor started.

Usage: python -m rematlab.stages.worker STAGE ALLOCATOR RECORD CACHE OUTCOMES
"""

import gc
import os
import sys
import threading
from pathlib import Path
from typing import cast

from rematlab.runtime.launch import die_with_launcher
from rematlab.runtime.process import Allocator, set_up
from rematlab.stages.table import STAGES


def main(stage: str, allocator: str, *paths: str) -> None:
    """Ready the process, do the stage, and end."""
    set_up(None, cast(Allocator, allocator))
    if stage != "plan":
        # The process is short, and tracing keeps the garbage collector busy for no gain.
        gc.disable()
    threading.Thread(target=die_with_launcher, daemon=True).start()
    from rematlab.stages.attempt import attempt  # It imports JAX.

    code = attempt(STAGES[stage], *map(Path, paths))
    sys.stdout.flush()
    # Unloading JAX is slow, and nothing is left to save.
    os._exit(code)


if __name__ == "__main__":
    main(*sys.argv[1:])
