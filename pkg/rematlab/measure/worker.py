"""One stage, or round, of some of a scenario's cells, in a process that the supervisor started.

Usage: python -m rematlab.measure.worker STAGE ALLOCATOR CACHE OUTCOMES RECORD...
"""

import gc
import os
import sys
import threading
from pathlib import Path
from typing import cast

from rematlab.measure.stage_table import PLAN, STAGES
from rematlab.runtime.launch import die_with_launcher
from rematlab.runtime.process import Allocator, set_up


def main(stage: str, allocator: str, cache: str, outcomes: str, *records: str) -> None:
    """Ready the process, do the stage, and end."""
    set_up(None, cast(Allocator, allocator))
    if stage != PLAN.name:
        # Tracing keeps the garbage collector busy for little gain. It runs between cells.
        gc.disable()
    threading.Thread(target=die_with_launcher, daemon=True).start()
    from rematlab.measure.run_stage import run_stage  # It imports JAX.

    code = run_stage(STAGES[stage], list(map(Path, records)), Path(cache), Path(outcomes))
    sys.stdout.flush()
    # Unloading JAX is slow, and nothing is left to save.
    os._exit(code)


if __name__ == "__main__":
    main(*sys.argv[1:])
