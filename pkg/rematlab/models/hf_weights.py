"""Reads Hugging Face safetensors into the parameters of the model that their config describes."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from rematlab.spec.errors import InputError, quote
from rematlab.spec.hub import model_file, read_json
from rematlab.workload import Tree

_LLAMA = {
    "tokens": "embed_tokens.weight",
    "unembedding": "lm_head.weight",
    "norm": "norm",
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    **{name: f"self_attn.{name[0]}_proj" for name in ("query", "key", "value", "out")},
    **{f"{name}_norm": f"self_attn.{name[0]}_norm" for name in ("query", "key")},
    **{"mlp_gate": "mlp.gate_proj", "mlp_in": "mlp.up_proj", "mlp_out": "mlp.down_proj"},
}
_GPT2 = {
    **{"tokens": "wte.weight", "positions": "wpe.weight", "unembedding": "lm_head.weight"},
    **{"norm": "ln_f", "attention_norm": "ln_1", "mlp_norm": "ln_2"},
    **dict.fromkeys(("query", "key", "value"), "attn.c_attn"),
    **{"out": "attn.c_proj", "mlp_in": "mlp.c_fc", "mlp_out": "mlp.c_proj"},
}
_ENCODER = {
    "out": "attention.output.dense",
    "mlp_in": "intermediate.dense",
    "mlp_out": "output.dense",
}
_BERT = _ENCODER | {
    "tokens": "embeddings.word_embeddings.weight",
    "positions": "embeddings.position_embeddings.weight",
    "token_types": "embeddings.token_type_embeddings.weight",
    "unembedding": "cls.predictions.decoder.weight",
    "norm": "embeddings.LayerNorm",
    "transform": "cls.predictions.transform.dense",
    "transform_norm": "cls.predictions.transform.LayerNorm",
    "logit_bias": "cls.predictions.bias",
    **{"attention_norm": "attention.output.LayerNorm", "mlp_norm": "output.LayerNorm"},
    **{name: f"attention.self.{name}" for name in ("query", "key", "value")},
}
_VIT = _ENCODER | {
    "patches": "embeddings.patch_embeddings.projection",
    "positions": "embeddings.position_embeddings",
    **{"class_token": "embeddings.cls_token", "norm": "layernorm", "classifier": "classifier"},
    **{"attention_norm": "layernorm_before", "mlp_norm": "layernorm_after"},
    **{name: f"attention.attention.{name}" for name in ("query", "key", "value")},
}
# For each model_type: what comes before a layer's number, and their name for each part of ours.
_NAMES = {
    "gpt2": ("h", _GPT2),
    "bert": ("encoder.layer", _BERT),
    "vit": ("encoder.layer", _VIT),
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), ("layers", _LLAMA)),
}


def _tensors(reference: str, folder: Path) -> dict[str, Callable[[], np.ndarray]]:
    """A reader for each tensor, by its name without the model's prefix."""
    from safetensors import SafetensorError, safe_open

    try:
        shards = read_json(model_file(reference, folder, "model.safetensors.index.json"))
        names = sorted(set(shards["weight_map"].values()))
    except InputError:
        names = ["model.safetensors"]
    tensors: dict[str, Any] = {}
    for path in (model_file(reference, folder, Path(name).name) for name in names):
        try:
            file: Any = safe_open(path, "numpy")
        except (OSError, SafetensorError) as error:
            raise InputError(f"{path}: cannot read it: {error}. Download it again") from None
        for key in file.keys():  # noqa: SIM118
            first, _, rest = key.partition(".")
            name = rest if first in ("model", "transformer", "bert", "vit") else key
            name = name.replace("LayerNorm.gamma", "LayerNorm.weight")
            name = name.replace("LayerNorm.beta", "LayerNorm.bias")
            tensors[name] = lambda file=file, key=key: file.get_tensor(key)
    return tensors


def load_weights(reference: str, shapes: Tree, folder: Path = Path()) -> Tree:
    """The weights of `hf:NAME`, as NumPy arrays in the shapes and dtypes of `shapes`."""
    config = read_json(model_file(reference, folder, "config.json"))
    kind = str(config.get("model_type") or "").strip().lower()
    if kind not in _NAMES:
        raise InputError(
            f"{reference}: model_type: is {quote(kind) if kind else 'missing'}. Weights can be "
            f"read for {', '.join(_NAMES)}"
        )
    (layer_prefix, names), tensors = _NAMES[kind], _tensors(reference, folder)

    def read(path: Any, shape: tuple[int, ...], prefix: str = "") -> np.ndarray:
        *parts, leaf = (entry.key for entry in path)
        part = parts[-1] if parts else leaf
        suffix = "" if not parts else ".bias" if leaf == "bias" else ".weight"
        name = f"{prefix}{names.get(part, part)}{suffix}"
        if name not in tensors:
            raise InputError(f"{reference}: has no tensor {name}. Use the model's own config")
        array = tensors[name]()
        if names[part] == "attn.c_attn":
            array = np.split(array, 3, -1)[("query", "key", "value").index(part)]
        elif leaf == "kernel" and kind != "gpt2":
            array = array.transpose(2, 3, 1, 0) if array.ndim == 4 else array.T
        if array.size != np.prod(shape):
            raise InputError(f"{reference}: {name} does not fit {shape}. Use the model's own sizes")
        return array.reshape(shape)

    def stacked(path: Any, like: Any) -> np.ndarray:
        layers = [read(path, like.shape[1:], f"{layer_prefix}.{i}.") for i in range(like.shape[0])]
        return np.stack(layers).astype(like.dtype)

    outer = jax.tree.map_with_path(lambda p, x: read(p, x.shape).astype(x.dtype), shapes["outer"])
    return {"outer": outer, "stacks": (jax.tree.map_with_path(stacked, shapes["stacks"][0]),)}
