"""`rematlab train`: in this process, or as one process for each host."""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import TracebackType

from rematlab.cli.failures import failure_of
from rematlab.cli.flags import policy_source
from rematlab.cli.with_jax import jax_for
from rematlab.loop.stopping import Stop
from rematlab.results.cell_text import assumed
from rematlab.results.ownership import check_folder
from rematlab.runtime.launch import die_with_launcher, launch
from rematlab.runtime.process import variables_for
from rematlab.spec.config import Source
from rematlab.spec.training import TrainConfig, load_training

STOPPED = 128 + signal.SIGTERM
INTERRUPTED = 128 + signal.SIGINT
_FAILED = ".failed"
_REPORT_S = 10


def _end_at_once(number: int, frame: object) -> None:
    """For Ctrl-C before the first step, or a second one. An exception would wait for a save."""
    os.write(2, b"\nInterrupted, without saving. Earlier checkpoints are kept.\n")
    os._exit(INTERRUPTED)


def _is_first_to_fail() -> bool:
    """Ranks tend to meet the same error. The one that marks their meeting's file reports it."""
    if meeting := os.environ.get("REMATLAB_MEETING"):
        with suppress(OSError):  # A full disk may have no room for the mark.
            try:
                Path(f"{meeting}{_FAILED}").touch(exist_ok=False)
            except FileExistsError:
                return False
    return True


@contextmanager
def _ending_on_failure() -> Iterator[None]:
    """Reports an error that is no bug, once for all ranks, and ends the process at once.

    Python's own exit would wait for the other ranks, and print a traceback for each write that a
    failed save has left pending.
    """
    usual = sys.excepthook

    def unless_of_a_pending_write(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        # TensorStore ends each such write by calling an event loop that Orbax has closed.
        if str(error) != "Event loop is closed":
            usual(kind, error, trace)

    sys.excepthook = unless_of_a_pending_write
    try:
        yield
    except Exception as error:
        if not (failure := failure_of(error)):
            raise
        message, code = failure
        if _is_first_to_fail():
            print(message, file=sys.stderr, flush=True)
        else:
            # The launcher ends all ranks when one ends, which must be the one that reports.
            time.sleep(_REPORT_S)
        sys.stdout.flush()
        os._exit(code)


def _launch_ranks(config: TrainConfig, output: Path) -> int:
    check_folder(output)
    output.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-Pm", "rematlab", *sys.argv[1:]]
    variables = os.environ | variables_for(config.cell)
    # Snakemake's job step clears the count of nodes, so its jobs say where they are.
    nodes = int(os.environ.get("SLURM_JOB_NUM_NODES", 1))
    with_srun = nodes > 1 or os.environ.get("REMATLAB_PLACE") == "cluster"
    code = launch(command, variables, config.cell, output, with_srun=with_srun, patient=True)
    for mark in output.glob(f".meeting-*{_FAILED}"):
        mark.unlink(missing_ok=True)
    return 128 - code if code < 0 else code


def train_command(path: Path, output: Path, policy: str | None) -> int:
    """Returns the exit code."""
    config = load_training(Source.file(path), policy_source(policy) if policy else None)
    is_rank, stop = "REMATLAB_MEETING" in os.environ, Stop()
    # A terminal signals the ranks too, but it is the launcher that counts.
    signal.signal(signal.SIGINT, signal.SIG_IGN if is_rank else _end_at_once)
    if is_rank:
        threading.Thread(target=die_with_launcher, args=[stop.set], daemon=True).start()
    elif config.cell.hosts > 1:
        return _launch_ranks(config, output)
    with _ending_on_failure(), jax_for(config.cell, "pooled", is_rank, xla_log=True):
        from rematlab import ranks
        from rematlab.cells.steps import settings_not_taken
        from rematlab.loop.fit import run_training
        from rematlab.models.build import workload_of

        ranks.join()
        if ranks.is_first():
            # Text is cut to seq_len for any model.
            ignored = settings_not_taken(config.cell, workload_of(config.cell))
            ignored = [
                name for name in ignored if name != "seq_len" or config.training.is_synthetic
            ]
            print(assumed(config.cell, ignored), file=sys.stderr)
        done = run_training(config, output, stop=stop)
        stopped = done.step < config.training.steps
        if ranks.is_first():
            for name, value in done.metrics.items():
                print(f"{name}: {value:.6g}")
            print(f"{'Stopped' if stopped else 'Done'} at step {done.step}: {output.absolute()}")
            if stopped:
                print("That step is saved. Repeat the command to resume.")
            sys.stdout.flush()
        ranks.leave()
    if not stopped:
        return 0
    return INTERRUPTED if stop.by_user else STOPPED
