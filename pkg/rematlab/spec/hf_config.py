"""Translates a Hugging Face config.json into the fields of a ModelSpec, or refuses it by key."""

import re
from collections.abc import Callable
from typing import Any

import pydantic

from rematlab.spec.errors import InputError, located, quote
from rematlab.spec.values import explain, whole_number

Fields = dict[str, Any]

_ACTIVATIONS = {
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), "gelu_tanh"),
    **dict.fromkeys(("silu", "swish"), "silu"),
    **{name: name for name in ("gelu", "relu")},
}
# Keys that would change the computation, with the values that do not.
_NEUTRAL = {
    "add_cross_attention": False,
    "is_encoder_decoder": False,
    "scale_attn_by_inverse_layer_idx": False,
    "scale_attn_weights": True,
    "reorder_and_upcast_attn": False,
    "position_embedding_type": "absolute",
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "use_mrope": False,
}
_NOT_MODELLED = re.compile(r"expert|moe_|softcap|alibi|quantization_config|pruned_heads|auto_map")


def _refuse(key: str, value: Any) -> InputError:
    return InputError(
        f"{key}: rematlab does not model {quote(value)}. Write this model as your own workload"
    )


class _Config:
    """A config.json. A default is the one that `transformers` uses for a missing key."""

    def __init__(self, data: Fields) -> None:
        self.data = data

    def get(self, key: str, default: Any = None) -> Any:
        return default if self.data.get(key) is None else self.data[key]

    def size(self, key: str, default: int | None = None) -> int:
        with located(key):
            if self.get(key, default) is None:
                raise InputError("missing. Add this key")
            return whole_number(1, 2**24)(self.get(key, default))

    def flag(self, key: str, default: bool) -> bool:
        try:
            return pydantic.TypeAdapter(bool).validate_python(self.get(key, default))
        except pydantic.ValidationError as error:
            raise InputError(f"{key}: {explain(error)}") from None

    def activation(self, key: str, default: str) -> str:
        name = str(self.get(key, default)).lower()
        if name not in _ACTIVATIONS:
            raise _refuse(key, name)
        return _ACTIVATIONS[name]

    def sizes(self) -> Fields:
        return {
            "layers": self.size("num_hidden_layers"),
            "width": self.size("hidden_size"),
            "mlp": self.size("intermediate_size"),
            "heads": self.size("num_attention_heads"),
        }


def _gpt2(config: _Config) -> Fields:
    return {
        "task": "causal_lm",
        "layers": config.size("n_layer"),
        "width": config.size("n_embd"),
        "mlp": config.size("n_inner", 4 * config.size("n_embd")),
        "heads": config.size("n_head"),
        "vocab": config.size("vocab_size"),
        "tied": config.flag("tie_word_embeddings", True),
        "positions": "learned",
        "max_positions": config.size("n_positions", 1024),
        "norm_eps": config.get("layer_norm_epsilon", 1e-5),
        "activation": config.activation("activation_function", "gelu_new"),
        "dropout": config.get("resid_pdrop", 0.1),
        "attention_dropout": config.get("attn_pdrop", 0.1),
        "embedding_dropout": config.get("embd_pdrop", 0.1),
    }


def _rope(config: _Config) -> Fields:
    # In transformers, rope_scaling replaces the whole of rope_parameters.
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    if not isinstance(config.get(key, {}), dict):
        raise _refuse(key, config.get(key))
    rope = _Config(config.get(key, {}))
    kind = rope.get("rope_type", rope.get("type", "default"))
    nested = any(isinstance(value, dict) for value in rope.data.values())
    if kind not in ("default", "linear", "llama3") or nested:
        raise _refuse(key, rope.data if nested else kind)
    if rope.get("partial_rotary_factor", 1) != 1:
        raise _refuse("partial_rotary_factor", rope.get("partial_rotary_factor"))
    scaling = None if kind == "default" else {"factor": rope.get("factor")}
    if scaling and kind == "llama3":
        original = "original_max_position_embeddings"
        holder = config if config.get(original) else rope
        scaling["original_positions"] = holder.size(original, config.get("max_position_embeddings"))
        scaling |= {name: rope.get(name) for name in ("low_freq_factor", "high_freq_factor")}
    theta = rope.get("rope_theta", config.get("rope_theta", 10_000))
    return {"positions": "rope", "rope_theta": theta, "rope_scaling": scaling}


def _window(config: _Config, kind: str) -> Any:
    """The sliding window of all layers, or None if they have none."""
    slides = kind == "mistral" or (kind != "llama" and config.flag("use_sliding_window", False))
    window = config.data.get("sliding_window", 4096) if slides else None
    kinds = config.get("layer_types")
    if not isinstance(kinds, list):
        if kind == "mistral" or window is None:
            return window
        first = whole_number(0, 2**24)(config.get("max_window_layers", 28))
        layers = range(min(config.size("num_hidden_layers"), 2**12))
        kinds = ["sliding_attention" if i >= first else "full_attention" for i in layers]
    if set(map(str, kinds)) not in ({"full_attention"}, {"sliding_attention"}):
        raise _refuse("layer_types", sorted(set(map(str, kinds))))
    return window if "sliding_attention" in kinds else None


def _llama(config: _Config, kind: str) -> Fields:
    bias = kind in ("llama", "qwen3") and config.flag("attention_bias", False)
    usual_kv_heads = {"mistral": 8, "qwen2": 32, "qwen3": 32}.get(kind)
    return {
        **config.sizes(),
        **_rope(config),
        "task": "causal_lm",
        "kv_heads": config.data.get("num_key_value_heads", usual_kv_heads),
        "head_dim": config.get("head_dim", 128 if kind == "qwen3" else None),
        "window": _window(config, kind),
        "vocab": config.size("vocab_size"),
        "tied": config.flag("tie_word_embeddings", False),
        "norm": "rms",
        "norm_eps": config.get("rms_norm_eps", 1e-6),
        "qk_norm": kind == "qwen3",
        "qkv_bias": bias or kind == "qwen2",
        "out_bias": bias,
        "mlp_bias": kind == "llama" and config.flag("mlp_bias", False),
        "activation": config.activation("hidden_act", "silu"),
        "gated": True,
        "dropout": 0,
        "attention_dropout": config.get("attention_dropout", 0),
    }


def _encoder(config: _Config, dropout: float) -> Fields:
    return config.sizes() | {
        "mask": "none",
        "positions": "learned",
        "norm_eps": config.get("layer_norm_eps", 1e-12),
        "activation": config.activation("hidden_act", "gelu"),
        "dropout": config.get("hidden_dropout_prob", dropout),
        "embedding_dropout": config.get("hidden_dropout_prob", dropout),
        "attention_dropout": config.get("attention_probs_dropout_prob", dropout),
    }


def _bert(config: _Config) -> Fields:
    if config.flag("is_decoder", False):
        raise _refuse("is_decoder", True)
    return _encoder(config, 0.1) | {
        "task": "masked_lm",
        "post_norm": True,
        "vocab": config.size("vocab_size"),
        "tied": config.flag("tie_word_embeddings", True),
        "max_positions": config.size("max_position_embeddings", 512),
        "token_types": config.size("type_vocab_size", 2),
    }


def _vit(config: _Config) -> Fields:
    image, patch = config.size("image_size", 224), config.size("patch_size", 16)
    labels = config.get("id2label")
    return _encoder(config, 0) | {
        "task": "classification",
        "qkv_bias": config.flag("qkv_bias", True),
        "image_size": image,
        "patch_size": patch,
        "max_positions": (image // patch) ** 2 + 1,
        "channels": config.size("num_channels", 3),
        "classes": len(labels) if isinstance(labels, dict) else config.size("num_labels", 2),
    }


# For each model_type: its translation, and the classes whose head is the one that we build.
_TYPES: dict[str, tuple[Callable[[_Config], Fields], tuple[str, ...]]] = {
    "gpt2": (_gpt2, ("GPT2LMHeadModel",)),
    "llama": (lambda c: _llama(c, "llama"), ("LlamaForCausalLM", "LLaMAForCausalLM")),
    "mistral": (lambda c: _llama(c, "mistral"), ("MistralForCausalLM",)),
    "qwen2": (lambda c: _llama(c, "qwen2"), ("Qwen2ForCausalLM",)),
    "qwen3": (lambda c: _llama(c, "qwen3"), ("Qwen3ForCausalLM",)),
    "bert": (_bert, ("BertForMaskedLM",)),
    "vit": (_vit, ("ViTForImageClassification",)),
}


def translate(data: Fields) -> Fields:
    """A ModelSpec's fields, all but the name."""
    config = _Config(data)
    for key, value in data.items():
        changed = (
            key in _NEUTRAL
            and str(config.get(key, _NEUTRAL[key])).lower().removesuffix(".0")
            != str(_NEUTRAL[key]).lower()
        )
        if changed or (value and _NOT_MODELLED.search(key)):
            raise _refuse(key, value)
    kind = str(config.get("model_type", "")).strip().lower()
    if not kind:
        raise InputError(f"model_type: missing. Add this key, as one of {', '.join(_TYPES)}")
    if kind not in _TYPES:
        raise InputError(f"{_refuse('model_type', kind)}. Known: {', '.join(_TYPES)}")
    fields, classes = _TYPES[kind]
    named = config.get("architectures", [])
    for name in named if isinstance(named, list) else [named]:
        if name not in classes:
            raise InputError(
                f"architectures: rematlab builds {classes[0]}, whose head is not that of "
                f"{quote(name)}. If that will do, remove this key from a copy of the file"
            )
    if kind not in ("bert", "vit") and not config.flag("is_causal", True):
        raise _refuse("is_causal", False)
    common = {"family": "transformer", "mask": "causal", "residual": "plain"}
    return common | {"activation_dropout": 0} | fields(config)
