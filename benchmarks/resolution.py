"""Can a run at default settings tell real differences from noise on this machine?

One real grid races a plan under two names against a plan with 15% more FLOPs. A trial is as many
of its rounds as a run has by default. The second half of the trials runs beside a process that
keeps a core busy at random.
"""

import argparse
import contextlib
import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from rematlab.results.collect import tables_of
from rematlab.results.ranking import Row, cost_column, is_cheaper
from rematlab.results.runs import listed_cells
from rematlab.spec.config import Options

ROUNDS = Options().rounds
# This model is matmuls alone, so more FLOPs are as much more work. Elsewhere they may cost less.
PLAIN = {"base": "none", "unroll": False}
GRID = {
    "models": [{"name": "matmul_chain", "layers": 7, "width": 384}],
    "policies": [
        PLAIN | {"name": "none"},
        PLAIN | {"name": "twin"},
        PLAIN | {"name": "heavier", "layers": [{"stop": 4, "save": []}]},
    ],
}
_BUSY_AT_RANDOM = """
import random, time
while True:
    until = time.time() + random.uniform(0.05, 2)
    while time.time() < until:
        pass
    time.sleep(random.uniform(0.05, 2))
"""


@contextlib.contextmanager
def _busy_core() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", _BUSY_AT_RANDOM]) as process:
        try:
            yield
        finally:
            process.kill()


def _run(output: Path, trials: int) -> None:
    """Add the rounds that so many trials still lack."""
    (output / "grid.json").write_text(json.dumps(GRID | {"rounds": ROUNDS * trials}))
    command = [sys.executable, "-m", "rematlab", "run", output / "grid.json", "-o", output]
    subprocess.run(command, check=True, stdout=sys.stderr)


def _summary_of(output: Path, trial: int) -> list[Row]:
    """The rows that a run with only this trial's rounds would give."""
    own = slice(ROUNDS * trial, ROUNDS * (trial + 1))
    cells = [cell._replace(rounds=cell.rounds[own]) for cell in listed_cells(output)]
    return tables_of(cells)["summary"].to_pandas().to_dict("records")


def _print_verdicts(host: str, summaries: list[list[Row]]) -> None:
    false = true = 0
    for rows in summaries:
        (none, twin, heavier), cost = rows, cost_column(rows)
        false += is_cheaper(none, twin, cost) or is_cheaper(twin, none, cost)
        true += is_cheaper(none, heavier, cost)
    ratios = sorted(heavier["relative_time"] - 1 for _, _, heavier in summaries)
    flops = heavier["executed_flops"] / none["executed_flops"] - 1
    print(
        f"{host}, {len(summaries)} trials: equal plans called different {false} times; "
        f"{flops:+.1%} FLOPs told apart {true} times, at {ratios[0]:+.0%} to {ratios[-1]:+.0%} time"
        ".\n"
    )


def main() -> None:
    """Print the verdicts of the quiet trials and of the busy ones."""
    parser = argparse.ArgumentParser("python -m benchmarks.resolution", description=__doc__)
    parser.add_argument("output", type=Path, help="a new results folder")
    parser.add_argument("--trials", type=int, default=20)
    args = parser.parse_args()
    half = args.trials // 2
    args.output.mkdir(parents=True, exist_ok=True)
    _run(args.output, half)
    with _busy_core():
        _run(args.output, args.trials)
    summaries = [_summary_of(args.output, trial) for trial in range(args.trials)]
    _print_verdicts("Quiet", summaries[:half])
    _print_verdicts("Beside a busy core", summaries[half:])


if __name__ == "__main__":
    main()
