"""Stores what a release writes, for the tests that hold every later commit to it.

Run it once, with the release on the path, on a folder that holds only own.py:

    PYTHONPATH=RELEASE/pkg python tests/release/make_fixtures.py tests/release/v1
"""

import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
import yaml

LM = {"name": "small", "base": "byte_lm", "layers": 2, "width": 4, "mlp": 8, "heads": 2}
GRID = {"models": [LM], "policies": ["none", "plan.yaml", "auto"], "seq_len": 8, "rounds": 2}
GRID |= {"batch_size": 2, "convergence": "half.yaml"}
COMMON = {"data": "text.txt", "batch_size": 4, "seq_len": 8, "steps": 3, "optimizer": "adamw"}
COMMON |= {"learning_rate": 0.05, "eval_batches": 1}
RUNS = {
    "lm": {"model": LM | {"dropout": 0.1}, "ema": 0.5},
    "half": {"model": LM, "dtype": "float16", "clip_norm": 1},
    **{name: {"model": f"own.py:{name}"} for name in ("plain", "lora", "tied")},
}
RESUMED_STEPS = 6
# What a user may delete, and what names the machine that made it.
DROPPED = (".snakemake", "cache", "logs", "*.log", "*lock", "config-*.json", "__pycache__")


def rematlab(*args):
    command = [sys.executable, "-m", "rematlab", *args]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def inputs():
    import rematlab

    words = random.Random(0).choices(["keep", "the", "tensor", "or", "recompute", "it"], k=200)
    Path("text.txt").write_text(" ".join(words))
    Path("grid.yaml").write_text(yaml.safe_dump(GRID))
    rule = {"start": -1, "save": ["everything"]}
    rematlab.Plan(name="mine", save=["qkv"], layers=[rule], microbatches=2).write("plan.yaml")
    for name, own in RUNS.items():
        Path(f"{name}.yaml").write_text(yaml.safe_dump(COMMON | own))


def resumed_losses(name):
    shutil.copytree(name, "resumed")
    longer = COMMON | RUNS[name] | {"steps": RESUMED_STEPS}
    Path("resumed.yaml").write_text(yaml.safe_dump(longer))
    rematlab("train", "resumed.yaml", "-o", "resumed")
    rows = pd.read_parquet("resumed/metrics.parquet")
    shutil.rmtree("resumed")
    Path("resumed.yaml").unlink()
    return rows[rows["metric"] == "train/loss"]["value"].tolist()


def outputs():
    rematlab("run", "grid.yaml", "-o", "results")
    shutil.copy(min(Path("results/cells").glob("small-mine-*/cell.json")), "cell.json")
    losses = {}
    for name in RUNS:
        rematlab("train", f"{name}.yaml", "-o", name)
        losses[name] = resumed_losses(name)
    sample = ["generate", "lm", "--prompt", "keep", "--temperature", "0.2", "--max-tokens", "40"]
    one = ["mlp", "--batch-size", "1", "--json"]
    printed = {
        "inspect": rematlab("inspect", *one),
        "plan": rematlab("plan", *one),
        "compare": rematlab("compare", "results", "results", "--json"),
    }
    return {
        "losses": losses,
        "samples": {"weights": rematlab(*sample), "ema": rematlab(*sample, "--ema")},
        "json keys": {name: sorted(json.loads(text)) for name, text in printed.items()},
    }


def without_paths(folder):
    for path in folder.glob("*/hlo.txt"):
        path.write_text(path.read_text().partition("\n")[0] + "\n")
    names = ("_CHECKPOINT_METADATA", "commit_success.txt", "manifest.json")
    for path in (path for name in names for path in folder.rglob(name)):
        path.write_text(path.read_text().replace(f"{folder}/", ""))


def main(destination):
    interface = [sys.executable, Path(__file__).with_name("interface.py")]
    with tempfile.TemporaryDirectory() as site, tempfile.TemporaryDirectory() as scratch:
        Path(site, "sitecustomize.py").write_text(
            "import socket\nsocket.gethostname = lambda: 'localhost'\n"
        )
        os.environ["PYTHONPATH"] += os.pathsep + site
        shutil.copy(destination / "own.py", scratch)
        os.chdir(scratch)
        inputs()
        Path("expected.json").write_text(json.dumps(outputs(), indent=1) + "\n")
        Path("interface.json").write_bytes(subprocess.check_output(interface) + b"\n")
        without_paths(Path(scratch))
        dropped = shutil.ignore_patterns(*DROPPED)
        shutil.copytree(scratch, destination, ignore=dropped, dirs_exist_ok=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
