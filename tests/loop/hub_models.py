"""Tiny models in folders as the hub has them, with three kinds of tokenizer."""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

VOCAB, WIDTH = 96, 8
WORDS = ["keep", "the", "tensor", "or", "recompute", "it", "yes", "no", "say:", "één", "\n\n"]
# Padding, end and start, which have the ids 0, 1 and 2, and another end.
SPECIAL = {
    "gemma": ["<pad>", "<eos>", "<bos>", "<end_of_turn>", "<unk>", "<mask>"],
    "llama2": ["<unk>", "</s>", "<s>", "<turn>"],
    "gpt2": ["<pad>", "<|endoftext|>", "<unused>", "<turn>"],
}
END, START, TURN = 1, 2, 3


def save_tokenizer(folder, kind):
    """Gemma's puts a start token before a text, Llama 2's a space too, and GPT-2's nothing."""
    made, special = Tokenizer(models.BPE()), SPECIAL[kind]
    if kind == "gpt2":
        made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        made.decoder, made.post_processor = decoders.ByteLevel(), processors.ByteLevel()
    else:
        spaced = kind == "llama2"
        steps = [normalizers.Prepend("▁")] * spaced + [normalizers.Replace(" ", "▁")]
        made.normalizer, made.pre_tokenizer = (
            normalizers.Sequence(steps),
            pre_tokenizers.Metaspace(prepend_scheme="never"),
        )
        steps = [decoders.Replace("▁", " "), decoders.Fuse()]
        made.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * spaced)
        first = special[START]
        made.post_processor = processors.TemplateProcessing(f"{first} $A", None, [(first, START)])
    trainer = trainers.BpeTrainer(vocab_size=VOCAB, special_tokens=special, show_progress=False)
    made.train_from_iterator([*WORDS, *(f" {word}" for word in WORDS)], trainer)
    if kind != "gpt2":
        made.pre_tokenizer = None
    folder.mkdir(exist_ok=True)
    made.save(str(folder / "tokenizer.json"))
    return made


def save_json(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def save_llama(folder, more=dict, layers=1, **config):
    """`more(tensors)` gives further tensors, or other values."""
    names = [f"self_attn.{x}_proj" for x in "qkvo"] + [
        f"mlp.{x}_proj" for x in ("gate", "up", "down")
    ]
    layer = dict.fromkeys(names, (WIDTH, WIDTH))
    layer |= dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (WIDTH,))
    shapes = {f"layers.{n}.{name}": shape for n in range(layers) for name, shape in layer.items()}
    shapes |= {"embed_tokens": (VOCAB, WIDTH), "norm": (WIDTH,)}
    draw = np.random.default_rng(0)
    tensors = {
        f"model.{name}.weight": draw.normal(size=s).astype("f") for name, s in shapes.items()
    }
    folder.mkdir(exist_ok=True)
    save_file(tensors | more(tensors), folder / "model.safetensors")
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_attention_heads": 2}
    sizes |= {"model_type": "llama", "num_hidden_layers": 1, "vocab_size": VOCAB}
    save_json(folder, config=sizes | {"tie_word_embeddings": True, "eos_token_id": END} | config)
    return f"hf:{folder}"


def save_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)
