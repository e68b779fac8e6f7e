import contextlib
import functools
import subprocess
import sys
from pathlib import Path

import numpy as np

from rematlab.results import schema
from rematlab.results.cell_row import settings_row
from rematlab.results.stats import interval
from rematlab.results.store import to_table
from rematlab.spec.config import Source, load_config
from rematlab.spec.layout import Layout

ROOT = Path(__file__).parents[1]
TINY = {"name": "tiny", "base": "vanilla", "layers": 3, "width": 16, "mlp": 32, "heads": 2}
TINY_LLAMA = TINY | {"base": "llama3_8b", "heads": 4, "kv_heads": 2, "vocab": 40, "dropout": 0.1}
TENSOR_2 = Layout(devices=4, sharding="fsdp_tp", tensor_parallel=2)


def grid(**values):
    return load_config([Source("test", values)]).cells


def cell(model="dummy", policy="full", **settings):
    (one,) = grid(models=model, policies=policy, **settings)
    return one


@functools.cache
def analysis(one):
    from rematlab.cells.analysis import analyse
    from rematlab.cells.workload_step import WorkloadStep

    return analyse(WorkloadStep(one))


def compiled_memory(one):
    from rematlab.cells.workload_step import WorkloadStep

    return WorkloadStep(one).traced.lower().compile().memory_analysis()


@contextlib.contextmanager
def under_mesh(mesh):
    import jax

    from rematlab.axes import on_mesh

    with jax.set_mesh(mesh), on_mesh(mesh.abstract_mesh):
        yield


def flat(tree):
    import jax

    return np.concatenate([np.asarray(x, np.float64).ravel() for x in jax.tree.leaves(tree)])


def distance(actual, expected):
    return np.linalg.norm(flat(actual) - flat(expected)) / np.linalg.norm(flat(expected))


def peak_of(compiled):
    stats = compiled.memory_analysis()
    given = stats.argument_size_in_bytes - stats.alias_size_in_bytes
    return given + stats.output_size_in_bytes + stats.temp_size_in_bytes


def python(*args, cwd=ROOT, check=True, **options):
    command = [sys.executable, *map(str, args)]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, **options)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def rematlab(*args, **options):
    return python("-m", "rematlab", *args, **options)


def timed(medians, start=0.0):
    """The timing columns for these process medians."""
    step_s, low, high = interval(medians)
    times = {"first_timed_at": start, "last_timed_at": start + 100}
    return {
        "step_s": step_s,
        "step_s_low": low,
        "step_s_high": high,
        "rounds": len(medians),
    } | times


def raced(ratio, error=0.02, baseline="none"):
    """The columns of a ratio to the baseline, with an interval of this half-width."""
    ends = {"relative_time_low": ratio / (1 + error), "relative_time_high": ratio * (1 + error)}
    return {"baseline": baseline, "relative_time": ratio} | ends


def made_up_row(one, peak_mib, medians, **more):
    """A summary row with invented numbers, for testing what reads rows."""
    size = int(peak_mib * 2**20)
    row = settings_row(one) | {
        "cell": f"{one.model.name}-{one.plan.name}",
        "status": "ok" if medians else "compiled",
        "comparable": True,
        "platform": "cpu",
        "device_kind": "cpu",
        "host": "host",
        "cpu": "cpu",
        "cores": 2,
        "versions": "jax 0",
        "flags": "",
        "params": one.model.layers * one.model.width**2,
        "model_flops": 3e9,
        "executed_flops": 3e9 if one.plan.name == "none" else 4e9,
        "param_bytes": size // 10,
        "optimizer_bytes": size // 5,
        "gradient_bytes": size // 10,
        "peak_bytes": size,
        "budget_bytes": 2**30,
        "measured_peak_bytes": int(1.03 * size) if medians else None,
    }
    return row | (timed(medians) if medians else {}) | more


def frame(rows):
    return to_table(rows, schema.SUMMARY).to_pandas()


def made_up_grid(**values):
    random = np.random.default_rng(0)
    rows = []
    for one in grid(**values):
        work = one.model.layers * one.model.width * one.batch_size * (one.seq_len or 1) / 1e6
        saving = 1 + len(one.plan.name) % 5 if one.plan.name != "none" else 0.5
        medians = work * (1 + saving / 10) / 10 * random.lognormal(0, 0.02, 3)
        rows.append(made_up_row(one, 20 + 100 * work / saving / one.devices, list(medians)))
    return rows
