"""Choose what to keep and what to recompute when training in JAX.

These names are the whole public API. They load on first use, so that reading a config or drawing a
figure never imports JAX.
"""

import importlib
from typing import Any

_MODULES = {
    "spec.errors": ("Diverged", "InputError", "NothingFits", "Unsupported"),
    "planner.planning": ("plan",),
    "_jit": ("jit",),
    "remat.cut.checkpoint": ("checkpoint",),
    "spec.plan": ("Plan",),
    "workload": ("Chain", "Context", "Frozen", "Positionwise", "Reversible", "Stack", "Workload"),
    "models.adapter": ("from_model",),
    "models.from_step": ("from_step",),
    "_inspect": ("inspect",),
    "analysis.absent": ("target_devices",),
    "models.build": ("make_workload",),
    "models.attention_maps": ("attention_maps",),
    "kernels.dropout": ("dropout",),
    "remat.stack": ("apply_stack",),
    "train.mesh": ("shard_batch",),
    "train.state": ("TrainState", "ema_update"),
    "train.step": ("make_step",),
    "train.adasum": ("adasum",),
    "loop.fit": ("fit",),
    "loop.generate": ("generate",),
    "loop.peft_export": ("export_adapter",),
    "report.convergence": ("plot_convergence",),
    "results.store": ("read_summary",),
    "report.fits": ("plot_fits",),
    "report.growth": ("plot_growth",),
    "report.memory": ("plot_memory_parts", "plot_predicted_memory"),
    "report.overhead": ("plot_overhead",),
    "report.pareto": ("plot_pareto",),
    "report.scaling": ("plot_scaling",),
    "report.timeline": ("plot_timeline",),
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("rematlab")
    if name not in _HOMES:
        raise AttributeError(f"module 'rematlab' has no attribute {name!r}")
    return getattr(importlib.import_module(f"rematlab.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
