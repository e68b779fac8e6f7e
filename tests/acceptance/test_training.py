import json
import random

import jax
import numpy as np
import pandas as pd
import pytest

import rematlab
from rematlab.loop.files import Reader
from rematlab.loop.generate import sample
from rematlab.loop.hf_tokenizer import tokenizer_named
from rematlab.models.decoding import Decoder
from rematlab.models.hf_weights import load_weights
from rematlab.spec.catalog import resolve_model
from rematlab.spec.data_files import files_of
from rematlab.spec.training import STDLIB, DataSet
from tests.helpers import ROOT
from tests.helpers import rematlab as command
from tests.loop.runs import config_of, kill_and_resume, saved_bytes, start

pytestmark = pytest.mark.acceptance


def bigram_entropy(text):
    data = np.frombuffer(text.encode(), np.uint8).astype(int)
    counts = np.bincount(256 * data[:-1] + data[1:], minlength=256**2).reshape(256, 256)
    return -np.log(counts[data[:-1], data[1:]] / counts.sum(1)[data[:-1]]).mean()


def test_the_example_learns_the_same_under_every_plan(tmp_path):
    command("run", ROOT / "examples/convergence.yaml", "-o", tmp_path, "--", "convergence")
    rows = pd.read_parquet(tmp_path / "convergence.parquet")
    curves = rows.pivot(index=["metric", "step"], columns="policy", values="value")
    documents = Reader(files_of(DataSet(files=STDLIB), tmp_path)).documents()
    entropy = bigram_entropy("".join(map("".join, documents)))
    held_out, gaps = curves.loc["held_out/loss"].iloc[-1], np.ptp(curves.loc["train/loss"], axis=1)
    print(f"\n{held_out}\nbigram entropy {entropy:.3f}; the curves are {gaps.mean():.3f} apart")
    assert len(held_out) == 4 and held_out.max() < 0.9 * entropy
    # Plans round differently, and training magnifies that.
    assert gaps[:50].max() < 1e-3 and gaps.mean() < 0.05
    assert (tmp_path / "figures/convergence.png").exists()


def test_ten_kills_change_no_bit(tmp_path):
    config = config_of(tmp_path, steps=300, save_every=7, ema=0.9)
    whole = start(tmp_path, config, "whole")
    in_saves = kill_and_resume(tmp_path, config, kills=10)
    print(f"\n{in_saves} of the kills were during a save")
    assert whole.wait() == 0 and in_saves >= 3
    assert saved_bytes(tmp_path / "killed") == saved_bytes(tmp_path / "whole")


@pytest.mark.parametrize("policy", ["reversible", "streamed"])
def test_a_reformer_learns_to_reverse(tmp_path, policy):
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghij", k=rng.randint(1, 7))) for _ in range(20_000)]
    lines = (json.dumps({"source": word, "target": word[::-1]}) for word in words)
    (tmp_path / "pairs.jsonl").write_text("\n".join(lines))
    model = {"name": "reformer", "layers": 2, "width": 64, "mlp": 128, "heads": 4, "dropout": 0}
    config = {"model": model | {"axial_shape": [2, 4]}, "data": str(tmp_path / "pairs.jsonl")}
    config |= {"policy": policy, "seq_len": 8, "batch_size": 32, "optimizer": "adamw", "steps": 800}
    config |= {"learning_rate": 2e-3, "warmup_steps": 50, "decay": "cosine"}
    accuracy = rematlab.fit(config, tmp_path / "run").metrics["held_out/accuracy"]
    print(f"\naccuracy {accuracy:.2%}")
    assert accuracy > 0.99
    assert rematlab.generate(tmp_path / "run", "badge", temperature=0) == "egdab"


def test_greedy_text_from_gpt2_is_that_of_transformers():
    transformers = pytest.importorskip("transformers", reason="needs the extra `torch`")
    name, prompt = "openai-community/gpt2", "The cheapest way to save memory is"
    shapes = jax.eval_shape(rematlab.make_workload(f"hf:{name}").init, jax.random.key(0))
    params = jax.device_put(load_weights(f"hf:{name}", shapes))
    tokenizer = tokenizer_named(f"hf:{name}", ROOT)
    decoder = Decoder(resolve_model(f"hf:{name}"), "float32", "float32")
    ours = prompt + tokenizer.decode(
        sample(decoder, params, tokenizer.encode([prompt])[0].tolist(), 30, tokenizer)
    )
    words = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    theirs = model.generate(
        **words(prompt, return_tensors="pt"), max_new_tokens=30, do_sample=False
    )
    print(f"\n{ours!r}")
    assert ours == words.decode(theirs[0])


def test_the_curves_follow_the_data(tmp_path):
    (tmp_path / "t.yaml").write_text(json.dumps(config_of(tmp_path, steps=1)))
    grid = {"models": "mlp", "policies": "full", "measure": False, "convergence": "t.yaml"}
    (tmp_path / "g.yaml").write_text(json.dumps(grid))
    losses = []
    for text in ("keep ", "recompute ", "keep "):
        (tmp_path / "my text.txt").write_text(text * 99)
        command("run", tmp_path / "g.yaml", "-o", tmp_path / "out", "--", "convergence")
        rows = pd.read_parquet(tmp_path / "out/convergence.parquet")
        losses.append(rows[rows.metric == "train/loss"].value.item())
    assert losses[0] == losses[2] != losses[1]
