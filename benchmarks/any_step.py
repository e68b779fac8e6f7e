"""Sets `rematlab.jit` beside what an expert would do, on the scripts in examples/any_step.

`splits` compiles each script that has a rewrite for an absent H100, and `race` times it here.
`checkpoints` plans the other scripts without splits, at two budgets: the peak with a checkpoint on
every block, and the peak without recomputation less half of its temporaries.
"""

import argparse
import importlib.util
import os
import tempfile
import time
from collections.abc import Callable, Iterable
from types import ModuleType

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")

import flax.linen as nn
import jax
import numpy as np
from flax import nnx

import rematlab
from benchmarks.splits import EXAMPLES, RACE_SIZES, memory_row, race_row
from rematlab.analysis.compiler import compile_traced
from rematlab.analysis.function_step import Call
from rematlab.ir.flops import matmul_flops
from rematlab.ir.pruning import live
from rematlab.search.segments.candidates import PLAIN
from rematlab.spec.target import resolve_target

BY_HAND: dict[str, Callable[[ModuleType], None]] = {
    "resnet": lambda m: setattr(m, "Bottleneck", _same_name(nn.remat(m.Bottleneck), "Bottleneck")),
    "unet": lambda m: setattr(m, "Block", _same_name(nn.remat(m.Block), "Block")),
    "nnx_transformer": lambda m: setattr(m.Block, "__call__", nnx.remat(m.Block.__call__)),
    "scanned_fsdp": lambda m: setattr(
        m, "Block", _same_name(nn.remat(m.Block, prevent_cse=False), "Block")
    ),
    "recurrent": lambda m: setattr(m, "cell", jax.checkpoint(m.cell, prevent_cse=False)),
}


def _same_name(module: type, name: str) -> type:
    """Linen names parameters after the class."""
    module.__name__ = name
    return module


def load(name: str) -> ModuleType:
    """A fresh copy of an example."""
    spec = importlib.util.spec_from_file_location(name, EXAMPLES / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _step(name: str, target: str, by_hand: bool) -> Call:
    module = load(name)
    if by_hand:
        BY_HAND[name](module)
    if name == "scanned_fsdp" and target != "local":
        module.mesh = jax.sharding.Mesh(np.array(rematlab.target_devices(target, 4)), "devices")
    shapes = nnx.eval_shape if name == "nnx_transformer" else jax.eval_shape
    args = shapes(lambda: module.make_args(jax.random.key(0), module.BATCH))
    if name == "scanned_fsdp":
        state = jax.tree.map(lambda x: x.update(sharding=module.weight_sharding(x)), args[0])
        args = state, args[1].update(sharding=jax.NamedSharding(module.mesh, jax.P("devices")))
    options = {"donate_argnums": tuple(range(len(args) - 1))}
    return Call.of(rematlab.jit(module.train_step, **options), args, resolve_target(target))


def _flops(step: Call, plan: rematlab.Plan) -> float:
    return matmul_flops(live(step.under(plan).traced.jaxpr))


def _planned(step: Call, target: str, budget: int, plain_flops: float) -> str:
    start = time.perf_counter()
    try:
        options = {"budget": budget, "split": False, **step.jittable.options}
        jitted = rematlab.jit(step.jittable.function, **options)
        found = jitted.plan(*step.arguments[0], target=target)
    except rematlab.NothingFits as error:
        return f"nothing under {error.peak_bytes / 2**20:,.0f} | | "
    seconds, extra = time.perf_counter() - start, _flops(step, found.plan) / plain_flops - 1
    return f"{found.peak_bytes / 2**20:,.0f} | {extra:+.1%} | {found.compiles}, {seconds:.0f} s"


def _row(name: str, target: str) -> list[str]:
    step, by_hand = _step(name, target, False), _step(name, target, True)
    plain, hand = (compile_traced(one.under(PLAIN).traced) for one in (step, by_hand))
    flops = _flops(step, PLAIN)
    cells = [name, target, f"{plain.peak_bytes / 2**20:,.0f}", f"{hand.peak_bytes / 2**20:,.0f}"]
    cells.append(f"{_flops(by_hand, PLAIN) / flops - 1:+.1%}")
    budgets = (hand.peak_bytes, plain.peak_bytes - plain.temp_bytes // 2)
    return [*cells, *(_planned(step, target, budget, flops) for budget in budgets)]


def _print_table(header: str, rows: Iterable[list[str]]) -> None:
    print(f"\n| {header} |\n" + "|---" * (header.count("|") + 1) + "|")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def main() -> None:
    """Print Markdown tables."""
    parser = argparse.ArgumentParser("python -m benchmarks.any_step", description=__doc__)
    tables, examples = ["splits", "race", "checkpoints"], [*RACE_SIZES, *BY_HAND]
    parser.add_argument("--tables", nargs="+", choices=tables, default=tables)
    parser.add_argument("--examples", nargs="+", choices=examples, default=examples)
    parser.add_argument("--targets", nargs="+", default=["local", "h100"], help="of checkpoints")
    args = parser.parse_args()
    split = [name for name in args.examples if name in RACE_SIZES]
    others = [name for name in args.examples if name in BY_HAND]
    with tempfile.TemporaryDirectory() as empty:
        os.environ["REMATLAB_CACHE"] = empty
        if "splits" in args.tables and split:
            peaks = "plain, MiB | XLA's own | expert | ours"
            header = f"example | {peaks} | FLOPs, expert | ours | compiles | plan"
            _print_table(header, map(memory_row, split))
        if "race" in args.tables and split:
            header = "example | size | expert, s | ours, s | ours over the expert (95%) | plan"
            _print_table(header, map(race_row, split))
        if "checkpoints" in args.tables and others:
            ours = "MiB | FLOPs | compiles"
            header = "example | target | none, MiB | by hand, MiB | FLOPs"
            rows = (_row(name, target) for target in args.targets for name in others)
            _print_table(f"{header} | at that peak, {ours} | at half, {ours}", rows)


if __name__ == "__main__":
    main()
