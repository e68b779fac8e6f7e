"""BERT and ViT."""

from rematlab.spec.families.family import Config, Family, Fields, refusal


def _encoder(config: Config, dropout: float) -> Fields:
    return config.sizes() | {
        "mask": "none",
        "positions": "learned",
        "norm_eps": config.get("layer_norm_eps", 1e-12),
        "activation": config.activation("hidden_act", "gelu"),
        "dropout": config.get("hidden_dropout_prob", dropout),
        "embedding_dropout": config.get("hidden_dropout_prob", dropout),
        "attention_dropout": config.get("attention_probs_dropout_prob", dropout),
    }


def _bert(config: Config) -> Fields:
    if config.flag("is_decoder", False):
        raise refusal("is_decoder", True)
    return _encoder(config, 0.1) | {
        "task": "masked_lm",
        "post_norm": True,
        "vocab": config.size("vocab_size"),
        "tied": config.flag("tie_word_embeddings", True),
        "max_positions": config.size("max_position_embeddings", 512),
        "token_types": config.size("type_vocab_size", 2),
    }


def _vit(config: Config) -> Fields:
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


_QKV = ("query", "key", "value")
_BOTH = {
    "attention/out": "attention.output.dense",
    "mlp_in": "intermediate.dense",
    "mlp_out": "output.dense",
}
_BERT = _BOTH | {
    "tokens": "embeddings.word_embeddings.weight",
    "positions": "embeddings.position_embeddings.weight",
    "token_types": "embeddings.token_type_embeddings.weight",
    "unembedding": "cls.predictions.decoder.weight",
    "norm": "embeddings.LayerNorm",
    "transform": "cls.predictions.transform.dense",
    "transform_norm": "cls.predictions.transform.LayerNorm",
    "logit_bias": "cls.predictions.bias",
    **{"attention_norm": "attention.output.LayerNorm", "mlp_norm": "output.LayerNorm"},
    **{f"attention/{name}": f"attention.self.{name}" for name in _QKV},
}
_VIT = _BOTH | {
    "patches": "embeddings.patch_embeddings.projection",
    "positions": "embeddings.position_embeddings",
    **{"class_token": "embeddings.cls_token", "norm": "layernorm", "classifier": "classifier"},
    **{"attention_norm": "layernorm_before", "mlp_norm": "layernorm_after"},
    **{f"attention/{name}": f"attention.attention.{name}" for name in _QKV},
}
_VIT_MODULES = {
    **{f"attention/{name}": f"layers.{{}}.attention.{name[0]}_proj" for name in (*_QKV, "out")},
    **{"mlp_in": "layers.{}.mlp.fc1", "mlp_out": "layers.{}.mlp.fc2"},
}
BERT = Family(
    ("BertForMaskedLM",),
    _bert,
    _BERT,
    layers="encoder.layer",
    model="bert",
    copies={"cls.predictions.decoder.bias": "cls.predictions.bias"},
)
VIT = Family(
    ("ViTForImageClassification",),
    _vit,
    _VIT,
    layers="encoder.layer",
    model="vit",
    modules=_VIT_MODULES,
)
