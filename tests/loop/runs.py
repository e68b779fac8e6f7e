"""Small training runs, for the tests and for `make acceptance`."""

import json
import random
import subprocess
import sys
import time

import numpy as np

from rematlab.loop import checkpoints

SMALL_LM = {"name": "small", "base": "byte_lm", "layers": 2, "width": 16, "mlp": 32, "heads": 2}


def config_of(folder, **changes):
    words = random.Random(0).choices(["keep", "the", "tensor", "or", "recompute", "it"], k=2000)
    (folder / "my text.txt").write_text(" ".join(words))
    shape = {"model": SMALL_LM | {"dropout": 0.1}, "batch_size": 4, "seq_len": 8, "steps": 6}
    common = {"data": str(folder / "my text.txt"), "optimizer": "adamw", "learning_rate": "1e-2"}
    return shape | common | {"eval_batches": 2} | changes


def start(folder, config, name):
    (folder / f"{name}.yaml").write_text(json.dumps(config))
    command = [sys.executable, "-m", "rematlab", "train", f"{name}.yaml", "-o", name]
    with (folder / f"{name}.log").open("a") as log:
        return subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)


def wait_for(process, happened):
    while process.poll() is None and not happened():
        time.sleep(0.002)


def saved_bytes(run):
    """Every array of the last checkpoint."""
    import orbax.checkpoint as ocp

    with ocp.PyTreeCheckpointer() as reader:
        path = checkpoints.find(run)
        how = dict.fromkeys(reader.metadata(path).item_metadata.tree, ocp.RestoreArgs(np.ndarray))
        return {key: x.tobytes() for key, x in reader.restore(path, restore_args=how).items()}


def kill_and_resume(folder, config, kills):
    """Kills a run so often, every other time during a save. Returns how often it really was."""
    rng, run, in_saves = random.Random(0), folder / "killed", 0
    for kill in range(kills):
        process, before = start(folder, config, "killed"), checkpoints.steps_of(run)
        wait_for(process, lambda before=before: checkpoints.steps_of(run)[-1:] != before[-1:])
        if kill % 2:
            time.sleep(rng.uniform(0, 0.2))
        else:
            wait_for(process, lambda: any(run.glob("checkpoints/*tmp*")))
        assert process.poll() is None, (folder / "killed.log").read_text()
        process.kill()
        process.wait()
        in_saves += any(run.glob("checkpoints/*tmp*"))
    assert start(folder, config, "killed").wait() == 0, (folder / "killed.log").read_text()
    return in_saves
