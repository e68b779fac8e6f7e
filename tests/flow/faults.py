"""Runs a grid while things die, and checks that nothing finished is lost or made twice."""

import contextlib
import random
import subprocess
import sys
import time

import psutil

from rematlab import read_summary
from tests.helpers import rematlab


def records(folder):
    names = ("compile.parquet", "check-*.parquet", "time-*.parquet")
    return {path: path.read_bytes() for name in names for path in folder.glob(f"cells/*/{name}")}


def _workers(process):
    found = []
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(process.pid).children(recursive=True):
            found += [child] * ("rematlab.measure.worker" in child.cmdline())
    return found


def run_with_kills(folder, kills, seed=0):
    """Kills Snakemake, a worker or a rank so often, then finishes. Returns whom it killed."""
    rng, out, seen, killed = random.Random(seed), folder / "out", {}, []
    args = ["run", "grid.yaml", "-o", "out", "--retry"]
    while len(killed) < kills:
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(
            [sys.executable, "-m", "rematlab", *args], cwd=folder, **quiet
        ) as run:
            while len(killed) < kills:
                time.sleep(rng.uniform(0, 8))
                while not (workers := _workers(run)):
                    assert run.poll() is None, f"the grid ended after {len(killed)} kills"
                    time.sleep(0.05)
                if rng.random() < 1 / 3 or len(killed) == kills - 1:
                    killed.append("snakemake")
                    break
                with contextlib.suppress(psutil.Error):
                    victim = rng.choice(workers)
                    kind = "rank" if "REMATLAB_RANK" in victim.environ() else "worker"
                    others = victim.parent().children()
                    victim.kill()
                    killed.append(kind)
                    assert not psutil.wait_procs(others, timeout=30)[1]
            run.kill()
        # A cell whose worker was killed twice is set aside and tried again.
        now = {
            p: data for p, data in records(out).items() if not (p.parent / "interrupted").exists()
        }
        seen = now | {path: data for path, data in seen.items() if path in now}
        assert now == seen
    rematlab(*args, cwd=folder)
    if set(read_summary(out)["status"]) != {"ok"}:
        rematlab(*args, cwd=folder)
    assert set(read_summary(out)["status"]) == {"ok"}
    kept = {*records(out).values(), *records(out / "archive").values()}
    assert set(seen.values()) <= kept
    return killed
