"""Stores what a release writes, for the tests that hold every later commit to it.

Run it once, with the release on the path, on a folder that holds only own.py:

    PYTHONPATH=RELEASE/pkg python tests/release/make_fixtures.py tests/release/v2
"""

import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import yaml

LM = {"name": "small", "base": "byte_lm", "layers": 2, "width": 4, "mlp": 8, "heads": 2}
GRID = {"models": [LM], "policies": ["none", "plan.yaml"], "seq_len": 8, "rounds": 2}
GRID |= {"batch_size": 2, "devices": 2, "sharding": "fsdp", "context_parallel": 2}
OWN_GRID = {"models": ["own.py:model"], "policies": ["none", "segments.yaml"], "batch_size": 512}
OWN_GRID |= {"measure": False}
COMMON = {"data": "text.txt", "batch_size": 4, "seq_len": 8, "steps": 3, "optimizer": "adamw"}
COMMON |= {"learning_rate": 0.05, "eval_batches": 1}
PRETRAINED = {"model": "hf:example/tiny", "init": "hf:example/tiny", "seq_len": 24}
PAIRS = {"files": "pairs.jsonl", "prompt": "question", "answer": "reply"}
RUNS = {
    "lm": {"model": LM | {"dropout": 0.1}, "ema": 0.5},
    "half": {"model": LM, "dtype": "float16", "policy": "fused_update"},
    "lora": PRETRAINED | {"lora_rank": 2, "data": PAIRS, "held_out": 0.25},
    "whole": PRETRAINED | {"data": "pages.jsonl", "held_out": 0.25},
}
RESUMED_STEPS = 6
SAMPLE = ["--prompt", "keep", "--temperature", "0.7", "--max-tokens", "16"]
# A cache of the hub that holds the one pretrained model, so that no run records a path.
OWN_HUB = {"HF_HUB_CACHE": "hub", "HF_HUB_OFFLINE": "1"}
# What a user may delete, and what names the machine that made it.
DROPPED = (".snakemake", "cache", "logs", "*.log", "*lock", "config-*.json", "__pycache__")
DROPPED += ("hlo.txt",)


def rematlab(*args):
    command = [sys.executable, "-m", "rematlab", *args]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def pretrained_model():
    """A Llama with Llama 2's kind of tokenizer, which starts a text with a token and a space."""
    from safetensors.numpy import save_file
    from tokenizers import Tokenizer, decoders, models, normalizers, processors

    repository, revision = Path("hub/models--example--tiny"), "0" * 40
    (folder := repository / "snapshots" / revision).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(revision)
    tokens = ["<unk>", "<s>", "</s>", *"▁abcdefghijklmnopqrstuvwxyz?."]
    tokenizer = Tokenizer(models.BPE(dict(zip(tokens, range(32), strict=True)), []))
    tokenizer.add_special_tokens(tokens[:3])
    spaces = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(spaces)
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    matrices = [*(f"self_attn.{x}" for x in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]
    shapes = {f"layers.0.{name}_proj": (8, 8) for name in matrices}
    shapes |= {f"layers.0.{name}_layernorm": (8,) for name in ("input", "post_attention")}
    shapes |= {"embed_tokens": (32, 8), "norm": (8,)}
    draw = np.random.default_rng(0).normal
    tensors = {f"model.{k}.weight": draw(len(s) == 1, 0.4, s) for k, s in shapes.items()}
    save_file({k: x.astype("float32") for k, x in tensors.items()}, folder / "model.safetensors")
    config = {"model_type": "llama", "hidden_size": 8, "intermediate_size": 8, "vocab_size": 32}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "tie_word_embeddings": True}
    config |= {"bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 64}
    (folder / "config.json").write_text(json.dumps(config))


def write_records(path, records):
    Path(path).write_text("".join(json.dumps(one) + "\n" for one in records))


def inputs():
    words = random.Random(0).choices(["keep", "the", "tensor", "or", "recompute", "it"], k=200)
    Path("text.txt").write_text(" ".join(words))
    write_records("pages.jsonl", ({"text": " ".join(words[i : i + 5])} for i in range(64)))
    pairs = ({"question": f"{words[i]}?", "reply": f"{words[i + 1]}."} for i in range(32))
    write_records("pairs.jsonl", pairs)
    pretrained_model()
    for name, own in {"grid": GRID, "own_grid": OWN_GRID}.items():
        Path(f"{name}.yaml").write_text(yaml.safe_dump(own))
    for name, own in RUNS.items():
        Path(f"{name}.yaml").write_text(yaml.safe_dump(COMMON | own))


def plans():
    """One of each version."""
    import jax

    import rematlab as library

    sys.path.insert(0, ".")
    import own

    rule = {"start": -1, "save": ["everything"]}
    library.Plan(name="mine", save=["qkv"], layers=[rule]).write("plan.yaml")
    arguments = own.make_args(jax.random.key(0), OWN_GRID["batch_size"])
    plain_bytes = library.jit(own.step).plan(*arguments).peak_bytes
    found = library.jit(own.step, budget=plain_bytes * 6 // 10).plan(*arguments)
    found.plan.write("segments.yaml")
    layout = ["--devices", "2", "--sharding", "auto", "--batch-size", "2"]
    rematlab("plan", "mlp", *layout, "-o", "layout.yaml")


def resumed_losses(name):
    shutil.copytree(name, "resumed")
    longer = COMMON | RUNS[name] | {"steps": RESUMED_STEPS}
    Path("resumed.yaml").write_text(yaml.safe_dump(longer))
    rematlab("train", "resumed.yaml", "-o", "resumed")
    rows = pd.read_parquet("resumed/metrics.parquet")
    sample = rematlab("generate", "resumed", *SAMPLE)
    shutil.rmtree("resumed")
    Path("resumed.yaml").unlink()
    return rows[rows["metric"] == "train/loss"]["value"].tolist(), sample


def outputs():
    rematlab("run", "grid.yaml", "-o", "results")
    rematlab("run", "own_grid.yaml", "-o", "own_results")
    shutil.copy(min(Path("results/cells").glob("small-mine-*/cell.json")), "cell.json")
    losses, samples, resumed_samples = {}, {}, {}
    for name in RUNS:
        rematlab("train", f"{name}.yaml", "-o", name)
        losses[name], resumed_samples[name] = resumed_losses(name)
        samples[name] = rematlab("generate", name, *SAMPLE)
    one = ["mlp", "--batch-size", "1", "--json"]
    printed = {
        "inspect": rematlab("inspect", *one),
        "plan": rematlab("plan", *one),
        "compare": rematlab("compare", "results", "results", "--json"),
        "estimate": rematlab("estimate", *one, "--target", "h100"),
    }
    return {
        "losses": losses,
        "samples": samples,
        "resumed samples": resumed_samples,
        "json keys": {name: sorted(json.loads(text)) for name, text in printed.items()},
    }


def without_paths(folder):
    for path in folder.rglob("manifest.json"):
        path.write_text(path.read_text().replace(f"{folder}/", ""))


def main(destination):
    interface = [sys.executable, Path(__file__).absolute().with_name("interface.py")]
    with tempfile.TemporaryDirectory() as site, tempfile.TemporaryDirectory() as scratch:
        Path(site, "sitecustomize.py").write_text(
            "import socket\nsocket.gethostname = lambda: 'localhost'\n"
        )
        os.environ["PYTHONPATH"] += os.pathsep + site
        os.environ |= OWN_HUB | {"REMATLAB_CACHE": site}
        shutil.copy(destination / "own.py", scratch)
        os.chdir(scratch)
        inputs()
        plans()
        Path("expected.json").write_text(json.dumps(outputs(), indent=1) + "\n")
        Path("interface.json").write_bytes(subprocess.check_output(interface) + b"\n")
        without_paths(Path(scratch))
        dropped = shutil.ignore_patterns(*DROPPED)
        shutil.copytree(scratch, destination, ignore=dropped, dirs_exist_ok=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
