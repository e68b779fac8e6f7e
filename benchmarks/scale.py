"""The cost of a dry run, and of tables and report, at 500 and at 5,000 cells.

Every cell's records are copies of one real cell's, so nothing is measured at that scale.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rematlab.flow.grid import Grid
from rematlab.flow.repair import prepare
from rematlab.results import files
from rematlab.runtime.files import write_text
from rematlab.spec.config import Source, load_config

AXES = {"models": ["vanilla", "vit_t", "vit_s", "vit_b", "vit_l"], "devices": [1, 2, 4, 8, 16]}
REAL = {"models": "vit_t", "policies": "none", "batch_size": 2, "seq_len": 64}


def _cost(*args: object) -> tuple[float, float]:
    """Seconds and GiB of a Python module's run."""
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([sys.executable, "-m", *map(str, args)], stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        log.seek(0)
        if status:
            sys.exit(log.read())
    return time.perf_counter() - start, usage.ru_maxrss / 2**20


def _run(values: dict[str, object], folder: Path, *flags: str) -> tuple[float, float]:
    write_text(folder / "config.json", json.dumps(values))
    return _cost("rematlab", "run", folder / "config.json", "-o", folder, *flags)


def _row(count: int, real: Path, folder: Path) -> str:
    values = AXES | {"seq_len": [64 * (n + 1) for n in range(count // 100)], "batch_size": 16}
    dry = [_run(values, folder, *flags, "--", "-n") for flags in ([], ["--profile", "slurm"])]
    grid = Grid(load_config([Source("scale", values | {"output": str(folder)})]))
    prepare(grid)
    for name in grid.cells:
        for path in real.glob("*.parquet"):
            shutil.copy(path, grid.path(files.CELLS, name))
    # With every record there, a run makes the tables and the report, and nothing else.
    seconds, size = _run(values, folder)
    return f"| {count:,} | {dry[0][0]:.0f} | {dry[1][0]:.0f} | {seconds:.0f} | {size:.1f} |"


def main(output: Path) -> None:
    """Print a Markdown table."""
    _run(REAL, output / "real")
    (real,) = (output / "real" / files.CELLS).iterdir()
    print("| cells | dry run s | for Slurm s | tables and report s | GiB |\n" + "|---" * 5 + "|")
    for count in (500, 5000):
        print(_row(count, real, output / str(count)), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.scale", description=__doc__)
    parser.add_argument("output", type=Path, help="a new folder")
    main(parser.parse_args().output.absolute())
