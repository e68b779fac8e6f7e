"""How far is the model of time from this machine's step times, given this machine's rates?"""

import os
import statistics

from rematlab.runtime import host

os.environ.update(host.jax_defaults(compile_only=True))

import jax
import jax.numpy as jnp

from benchmarks.contenders import LARGE, Contender, cell_of, large_matmul, ours
from benchmarks.race import race
from rematlab.analysis.roofline import Rates, resource_times
from rematlab.cells.workload_step import WorkloadStep
from rematlab.ir.pruning import live
from rematlab.runtime.process import set_up


def _report(lines: list[tuple[str, float, float]]) -> None:
    print("\n| run | measured s | estimated s | error |\n|---|---|---|---|")
    errors = [estimated / real - 1 for _, real, estimated in lines]
    for (name, real, estimated), error in zip(lines, errors, strict=True):
        print(f"| {name} | {real:.3f} | {estimated:.3f} | {error:+.0%} |")
    typical = statistics.fmean(error**2 for error in errors) ** 0.5
    print(f"\nRoot mean square error {typical:.0%}, largest {max(map(abs, errors)):.0%}.")


def main() -> None:
    """The rates are those of a large matmul and a large sum."""
    x, add = jnp.ones(2**26), jax.jit(lambda x: x + 1)
    stream = Contender("stream", lambda: add(x).block_until_ready())
    cells = [
        cell_of(models=model, policies=policy, kernels=kernels, batch_size=4, seq_len=tokens)
        for model, tokens in (("vit_t", 512), ({"name": "vit_b", "layers": 4}, 256))
        for kernels in ("tuned", "reference")
        for policy in ("none", "full")
    ]
    steps = [ours(cell)._replace(name=str(index)) for index, cell in enumerate(cells)]
    times = race([*steps, large_matmul("float32"), stream], 5)
    seconds = {name: statistics.median(samples) for name, samples in times.items()}
    rates = Rates({4: 2 * LARGE**3 / seconds["limit"]}, 2 * x.nbytes / seconds["stream"], 1)
    lines = [
        (
            f"{cell.model.name}, {cell.kernels} {cell.plan.name}",
            seconds[str(index)],
            resource_times(live(WorkloadStep(cell).traced.jaxpr), rates).step_s,
        )
        for index, cell in enumerate(cells)
    ]
    _report(lines)


if __name__ == "__main__":
    set_up(None, "pooled")
    main()
