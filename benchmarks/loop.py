"""The share of the training loop's time that is spent outside its step, on examples/train.yaml."""

import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import jax

from rematlab.loop.fit import Run
from rematlab.runtime.process import set_up
from rematlab.spec.config import Source
from rematlab.spec.training import load_training

WARM_UP, STEPS = 20, 220


def main() -> None:
    """Waits for each step, so that nothing of the loop can hide behind it."""
    set_up(None, "pooled")
    source = Source.file(Path(__file__).parents[1] / "examples" / "train.yaml")
    changes = {"steps": STEPS, "eval_every": STEPS, "save_every": None}
    config = load_training(source._replace(values=dict(source.values) | changes))
    spans = []
    with tempfile.TemporaryDirectory() as folder:
        run = Run(config, Path(folder), {}, lambda line: None)
        step = run.executable

        def timed(*args: Any) -> Any:
            start = time.perf_counter()
            out = jax.block_until_ready(step(*args))
            spans.append((start, time.perf_counter()))
            return out

        run.executable = timed
        run.train([], threading.Event())
    inside_s = sum(stop - start for start, stop in spans[WARM_UP:])
    share = 1 - inside_s / (spans[-1][1] - spans[WARM_UP][0])
    print(f"A step takes {1000 * inside_s / (STEPS - WARM_UP):.0f} ms; {share:.1%} is outside it.")


if __name__ == "__main__":
    main()
