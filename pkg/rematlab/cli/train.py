"""`rematlab train`: in this process, or as one process for each host."""

import os
import signal
import sys
import threading
from pathlib import Path

from rematlab.cli.flags import assumed, policy_source
from rematlab.cli.with_jax import jax_for
from rematlab.measure.host import keep_freed_memory
from rematlab.measure.launch import die_with_launcher, launch
from rematlab.measure.supervisor import cell_environment
from rematlab.spec.config import Source
from rematlab.spec.training import TrainConfig, load_training

STOPPED = 128 + signal.SIGTERM


def _launch_ranks(config: TrainConfig, output: Path) -> int:
    output.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-Pm", "rematlab", *sys.argv[1:]]
    variables = os.environ | cell_environment(config.cell)
    # Snakemake's job step clears the count of nodes, so its jobs say where they are.
    nodes = int(os.environ.get("SLURM_JOB_NUM_NODES", 1))
    with_srun = nodes > 1 or os.environ.get("REMATLAB_PLACE") == "cluster"
    code = launch(command, variables, config.cell, output, with_srun=with_srun, patient=True)
    return 128 - code if code < 0 else code


def train_command(path: Path, output: Path, policy: str | None) -> int:
    """Returns the exit code."""
    config = load_training(Source.file(path), policy_source(policy) if policy else None)
    is_rank = "REMATLAB_MEETING" in os.environ
    if is_rank:
        threading.Thread(target=die_with_launcher, daemon=True).start()
    else:
        print(assumed(config.cell), file=sys.stderr)
        if config.cell.hosts > 1:
            return _launch_ranks(config, output)
    keep_freed_memory()
    with jax_for(config.cell, is_rank):
        from rematlab.loop.fit import run_training
        from rematlab.train import ranks

        ranks.join()
        done = run_training(config, output)
        stopped = done.step < config.training.steps
        if ranks.is_first():
            for name, value in done.metrics.items():
                print(f"{name}: {value:.6g}")
            print(f"{'Stopped' if stopped else 'Done'} at step {done.step}: {output.absolute()}")
        ranks.leave()
    return STOPPED if stopped else 0
