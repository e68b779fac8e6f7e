"""How far is `estimated_peak_bytes` from the GPU compiler's peak? It needs the extra cuda."""

import argparse
import multiprocessing
import os
import resource
import statistics
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from rematlab.runtime import host

os.environ.update(host.jax_defaults(compile_only=True))
# Machine code is not needed, and optimizing it takes most of the time.
os.environ["XLA_FLAGS"] = (
    "--xla_gpu_disable_gpuasm_optimizations=true --xla_backend_optimization_level=0"
)

import jax

from benchmarks.drawn_cells import drawn_cell
from rematlab.analysis.compiler import compile_traced
from rematlab.cells.estimate.row import MEMORY_ERROR, estimated_row
from rematlab.cells.workload_step import WorkloadStep

# The rules of the estimate were chosen on the seeds below 2000. Never tune on these.
JUDGED_SEEDS = range(2000, 2060)
HOST_BYTES = 12 * 2**30


def error_of(seed: int) -> float:
    """The estimate over the compiler's figure, less one."""
    cell = drawn_cell(seed)
    compiled_bytes = compile_traced(WorkloadStep(cell).traced).peak_bytes
    estimated_bytes = estimated_row(cell)["estimated_peak_bytes"]
    jax.clear_caches()
    return estimated_bytes / compiled_bytes - 1


def errors_of(seeds: range) -> Iterator[float]:
    """Prints them too. A cell that takes too much of the host's memory to compile is left out."""
    context, waiting = multiprocessing.get_context("spawn"), list(seeds)
    limit = resource.RLIMIT_DATA, (HOST_BYTES, HOST_BYTES)
    while waiting:
        with ProcessPoolExecutor(1, context, resource.setrlimit, limit) as worker:
            try:
                while waiting:
                    error = worker.submit(error_of, waiting[0]).result()
                    print(f"{waiting.pop(0)}: {error:+.1%}", file=sys.stderr)
                    yield error
            except (BrokenProcessPool, MemoryError):
                print(f"{waiting.pop(0)}: the compiler ran out of the host's memory", flush=True)


def main(seeds: range) -> None:
    """Print each cell's error, and a summary."""
    errors = list(errors_of(seeds))
    within, close = (sum(abs(error) <= bound for error in errors) for bound in (MEMORY_ERROR, 0.1))
    print(
        f"{within} of {len(errors)} are within {MEMORY_ERROR:.0%}, and {close} within 10%. The "
        f"median error is {statistics.median(map(abs, errors)):.1%}, and the range "
        f"{min(errors):+.0%} to {max(errors):+.0%}."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.estimate_memory", description=__doc__)
    parser.add_argument("--first", type=int, default=JUDGED_SEEDS.start, help="the first seed")
    parser.add_argument("--count", type=int, default=len(JUDGED_SEEDS))
    options = parser.parse_args()
    main(range(options.first, options.first + options.count))
