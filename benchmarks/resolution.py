"""Can a run tell real differences from noise on this machine?

Each try is three cells of one real grid: a plan under two names, and the same plan on a model with
30% more layers. The first pair should be called equal, and the third cell slower.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import pandas as pd

from rematlab.results.stats import interval, is_faster


def _row(steps: pd.DataFrame, model: str, policy: str, rounds: int) -> dict[str, float]:
    own = steps[
        (steps["model"] == model) & (steps["policy"] == policy) & (steps["round"] <= rounds)
    ]
    step_s, low, high = interval(list(own.groupby("round")["step_s"].median()))
    times = {"first_timed_at": own["timed_at"].min(), "last_timed_at": own["timed_at"].max()}
    return {"step_s": step_s, "step_s_low": low, "step_s_high": high, "rounds": rounds} | times


def main() -> None:
    """Print the verdicts after each number of rounds."""
    parser = argparse.ArgumentParser("python -m benchmarks.resolution", description=__doc__)
    parser.add_argument("output", type=Path, help="a results folder")
    parser.add_argument("--tries", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    tries = range(args.tries)
    config = {
        "models": [{"name": f"mlp{n}", "base": "mlp", "layers": n} for n in (10, 13)],
        "policies": [{"name": f"{twin}{index}"} for index in tries for twin in "ab"],
        "exclude": [{"models": "mlp13", "policies": [f"b{index}" for index in tries]}],
        "batch_size": 512,
        "rounds": args.rounds,
    }
    args.output.mkdir(parents=True, exist_ok=True)
    (args.output / "config.json").write_text(json.dumps(config))
    command = ["rematlab", "run", args.output / "config.json", "-o", args.output]
    subprocess.run([sys.executable, "-m", *command], check=True, stdout=sys.stderr)
    steps = pd.read_parquet(args.output / "steps.parquet")
    print("| rounds | equal plans called different | 30% more work told apart |\n|---|---|---|")
    for rounds in range(2, args.rounds + 1):
        false = true = 0
        for index in tries:
            a, b = (_row(steps, "mlp10", f"{twin}{index}", rounds) for twin in "ab")
            false += is_faster(a, b) or is_faster(b, a)
            true += is_faster(a, _row(steps, "mlp13", f"a{index}", rounds))
        print(f"| {rounds} | {false} of {args.tries} | {true} of {args.tries} |")


if __name__ == "__main__":
    main()
