"""The cost of a dry run, and of tables and report, at 500 and at 5,000 cells.

Every cell's records are copies of one real cell's, so nothing is measured at that scale.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from rematlab.flow.grid import Grid
from rematlab.flow.repair import prepare
from rematlab.spec.config import Source, load_config


def _cost(*args: object) -> tuple[float, float]:
    """Seconds and GiB of a Python module's run."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", *map(str, args)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{args} failed")
    return time.perf_counter() - start, usage.ru_maxrss / 2**20


def main() -> None:
    """Print a Markdown table."""
    parser = argparse.ArgumentParser("python -m benchmarks.scale", description=__doc__)
    parser.add_argument("cell", type=Path, help="a finished cell's folder, with 3 rounds")
    parser.add_argument("output", type=Path, help="a new folder")
    args = parser.parse_args()
    print("| cells | dry run s | tables s | report s | GiB |\n|---|---|---|---|---|")
    for count in (500, 5000):
        folder = args.output / str(count)
        folder.mkdir(parents=True)
        values = {
            "models": ["vanilla", "vit_t", "vit_s", "vit_b", "vit_l"],
            "devices": [1, 2, 4, 8, 16],
        }
        values |= {"seq_len": [64 * (n + 1) for n in range(count // 100)], "batch_size": 16}
        (folder / "config.json").write_text(json.dumps(values))
        dry_s, _ = _cost("rematlab", "run", folder / "config.json", "-o", folder, "--", "-n", "-q")
        grid = Grid(load_config([Source("scale", values | {"output": str(folder)})]))
        prepare(grid)
        for name in grid.cells:
            for path in args.cell.glob("*.parquet"):
                kind, *_, last = path.stem.split("-")
                own = {"check": grid.check_record, "time": grid.time_record.format(round=last)}
                os.link(path, grid.in_cell(own.get(kind, path.name), name))
        Path(grid.stamp("tables")).parent.mkdir(parents=True, exist_ok=True)
        Path(grid.stamp("tables")).touch()
        (tables_s, first), (report_s, second) = (
            _cost("rematlab.flow", folder),
            _cost("rematlab", "report", folder),
        )
        print(
            f"| {count:,} | {dry_s:.0f} | {tables_s:.0f} | {report_s:.0f} "
            f"| {max(first, second):.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
