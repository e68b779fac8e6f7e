"""Hugging Face configs and revisions. The expected values are those of transformers 5."""

import json

import huggingface_hub
import jax
import numpy as np
import pytest
import tokenizers
from safetensors.numpy import save_file

from rematlab import InputError
from rematlab.loop.hf_tokenizer import tokenizer_named
from rematlab.models.hf_weights import load_weights
from rematlab.spec.catalog import resolve_model
from rematlab.spec.config import Source
from rematlab.spec.hf_config import translate
from rematlab.spec.training import load_training

SIZES = {"hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 2, "vocab_size": 5}
LLAMA = SIZES | {"model_type": "llama", "num_attention_heads": 8, "sliding_window": 7}
FULL, SLIDING = "full_attention", "sliding_attention"


@pytest.mark.parametrize(
    ("kind", "more", "window"),
    [
        ("mistral", {}, 7),
        ("mistral", {"layer_types": [SLIDING] * 2}, 7),
        ("mistral", {"layer_types": [FULL] * 2}, None),
        ("llama", {"layer_types": [SLIDING] * 2}, None),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 0}, 7),
        (
            "qwen2",
            {"use_sliding_window": True, "sliding_window": None, "max_window_layers": 1},
            None,
        ),
        ("qwen3", {"max_window_layers": 0}, None),
    ],
)
def test_the_window(kind, more, window):
    assert translate(LLAMA | {"model_type": kind} | more)["window"] == window


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"model_type": "mistral", "layer_types": [FULL, "chunked"]}, "layer_types: .* not model"),
        ({"model_type": None}, "model_type: missing. Add this key"),
        ({"is_causal": False}, "is_causal: .* not model"),
        ({"rope_parameters": {"rope_theta": 5}, "rope_scaling": {"type": "yarn"}}, "yarn"),
    ],
)
def test_a_config_is_refused_by_key(more, message):
    with pytest.raises(InputError, match=message):
        translate(LLAMA | more)


def test_rope_scaling_replaces_rope_parameters():
    config = LLAMA | {"rope_parameters": {"rope_type": "default", "rope_theta": 500}}
    assert translate(config | {"rope_scaling": None})["rope_theta"] == 500
    both = translate(config | {"rope_scaling": {"rope_type": "linear", "factor": 2}})
    assert (both["rope_scaling"], both["rope_theta"]) == ({"factor": 2}, 10_000)


def save_model(folder, number):
    """A config, a tokenizer and one tensor, each of which tells the number."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(LLAMA | {"num_hidden_layers": number}))
    words = tokenizers.models.WordLevel({"a": 0, "</s>": number}, "a")
    tokenizers.Tokenizer(words).save(str(folder / "tokenizer.json"))
    save_file({"model.embed_tokens.weight": np.full(1, number)}, folder / "model.safetensors")


@pytest.mark.parametrize(("pin", "number"), [("", 1), ("@v2", 2), ("@" + "2" * 40, 2), ("@a/b", 3)])
def test_a_revision_pins_config_tokenizer_and_weights(tmp_path, monkeypatch, pin, number):
    repository = tmp_path / "models--some--model"
    (repository / "refs").mkdir(parents=True)
    for ref, version in (("main", 1), ("v2", 2)):
        (repository / "refs" / ref).write_text(str(version) * 40)
        save_model(repository / "snapshots" / (str(version) * 40), version)
    save_model(tmp_path / "remote", 3)

    def download(name, filename, revision=None):
        if (name, revision) != ("some/model", "a/b") or "index" in filename:
            raise OSError("not found")
        return tmp_path / "remote" / filename

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    name = f"hf:some/model{pin}"
    model = resolve_model(name)
    shapes = {"outer": {"tokens": jax.ShapeDtypeStruct((1,), np.float32)}, "stacks": ({},)}
    assert (model.name, model.layers) == (f"model{pin}", number)
    assert tokenizer_named(name, tmp_path).end == number
    assert load_weights(name, shapes)["outer"]["tokens"] == number


def test_a_model_given_by_name_alone_brings_its_tokenizer(tmp_path):
    save_model(tmp_path / "m", 1)
    values = {"model": {"name": "hf:m", "layers": 3}, "data": "a.txt", "steps": 1}
    assert load_training(Source("test", values, tmp_path)).training.tokenizer == "hf:m"


def test_a_damaged_config_does_not_change_the_end_token_unseen(tmp_path):
    save_model(tmp_path / "m", 1)
    (tmp_path / "m/config.json").write_text('{"eos_token_id": 0')
    with pytest.raises(InputError, match=r"config\.json: not valid JSON"):
        tokenizer_named("hf:m", tmp_path)
