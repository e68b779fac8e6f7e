"""Writes a run's adapters in the format of Hugging Face's PEFT."""

import json
import os
from collections import defaultdict
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy

from rematlab.loop import checkpoints
from rematlab.loop.trained import TrainedModel
from rematlab.models.frozen import names_along
from rematlab.models.hf_weights import Names
from rematlab.results.ownership import Output
from rematlab.spec.errors import InputError
from rematlab.spec.hub import is_hub_model
from rematlab.spec.model import ModelSpec
from rematlab.workload import Tree

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
Factors = tuple[np.ndarray, np.ndarray]
"""A and B as PEFT has them: `[rank, inputs]` and `[outputs, rank]`."""


def _by_module(names: Names, adapters: Tree, rank: int) -> dict[str, Factors]:
    """A module that fuses several of our matrices gets their adapters as one of a higher rank."""
    arrays = dict(jax.tree.leaves_with_path(jax.device_get(adapters)))
    found: dict[str, list[Factors]] = defaultdict(list)
    for path in (path for path in arrays if names_along(path)[-1] == "lora_a"):
        b_path = (*path[:-1], jax.tree_util.DictKey("lora_b"))
        for layer, (a, b) in enumerate(zip(arrays[path], arrays[b_path], strict=True)):
            stored, b = names.stored(path, layer), b.reshape(rank, -1).T
            own, outputs = names.columns(path, stored) if stored.fused else (slice(None), len(b))
            whole = np.zeros((outputs, rank), np.float32)
            whole[own] = b
            found[names.module(path, layer)].append((a.reshape(-1, rank).T, whole))
    return {
        module: (np.concatenate([a for a, _ in parts]), np.concatenate([b for _, b in parts], 1))
        for module, parts in found.items()
    }


def export_adapter(
    run: str | os.PathLike[str], output: str | os.PathLike[str], *, ema: bool = False
) -> None:
    """Write a folder that `peft.PeftModel.from_pretrained` loads onto the run's `hf:` model.

    Args:
        run: The folder of a run with a `lora_rank`, or one of its checkpoints.
        output: The folder for adapter_config.json and adapter_model.safetensors.
        ema: Whether to use the averaged adapters.
    """
    trained = TrainedModel(checkpoints.find(Path(run)))
    spec, base = trained.cell.model, trained.base
    if not (base and isinstance(spec, ModelSpec) and spec.lora_rank):
        raise InputError(f"{run}: has no adapters. Train with a lora_rank")
    if not is_hub_model(base.source):
        raise InputError(
            f"{run}: its frozen weights are {base.source}, which PEFT cannot load. Train with "
            "`init: hf:NAME`"
        )
    step = trained.step()
    names = Names(base.source, step.state_shapes.params)
    modules = _by_module(names, trained.saved_params(step, ema), spec.lora_rank)
    ranks = {name: len(a) for name, (a, _) in modules.items() if len(a) != spec.lora_rank}
    repository, _, revision = base.source[3:].strip().partition("@")
    is_local = Path(base.source[3:]).is_absolute()
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if spec.task == "causal_lm" else None,
        "base_model_name_or_path": base.source[3:] if is_local else repository,
        "revision": None if is_local else revision or None,
        "r": spec.lora_rank,
        "lora_alpha": spec.lora_scale * spec.lora_rank,
        "rank_pattern": ranks,
        "alpha_pattern": {name: spec.lora_scale * rank for name, rank in ranks.items()},
        "target_modules": sorted(modules),
        "fan_in_fan_out": getattr(names.family.tensors["mlp_in"], "inputs_first", False),
        "inference_mode": True,
    }
    tensors = {
        f"base_model.model.{module}.lora_{letter}.weight": np.ascontiguousarray(array, np.float32)
        for module, factors in modules.items()
        for letter, array in zip("AB", factors, strict=True)
    }
    weights = safetensors.numpy.save(tensors, {"format": "pt"})
    Output(Path(output), "export").write({CONFIG: json.dumps(config, indent=2), WEIGHTS: weights})
