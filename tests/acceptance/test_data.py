"""Training data through the real command, at full size, and with real tokenizers."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tokenizers

from rematlab.loop import pieces
from rematlab.loop.hf_tokenizer import tokenizer_named
from rematlab.spec.hub import model_file
from tests.loop.formats import prose, write
from tests.loop.runs import SMALL_LM, start
from tests.loop.test_pieces import awkward

pytestmark = pytest.mark.acceptance
GPT2 = "hf:openai-community/gpt2"


def source_code():
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    return "".join(path.read_text(encoding="utf-8") for path in paths)


def test_every_format_gives_the_same_first_loss(tmp_path):
    texts, losses = [prose(60, seed) for seed in range(20)], {}
    for kind in ("jsonl", "json", "csv", "parquet", "jsonl.gz"):
        write(tmp_path / f"a.{kind}", id=range(21), body=[*texts, None])
        data = {"files": f"a.{kind}", "field": "body"}
        config = {"model": SMALL_LM, "data": data, "steps": 1, "seq_len": 32}
        assert start(tmp_path, config, kind).wait() == 0
        assert "skipped 1 record" in (tmp_path / f"{kind}.log").read_text()
        rows = pd.read_parquet(tmp_path / kind / "metrics.parquet")
        losses[kind] = rows[rows.metric == "train/loss"].value.item()
    print(f"\n{losses}")
    assert len(set(losses.values())) == 1


@pytest.mark.parametrize("kind", ["txt", "jsonl"])
@pytest.mark.parametrize("tokenizer", ["bytes", GPT2])
def test_200_mb_of_text_train_in_under_1_5_gib(tmp_path, tokenizer, kind):
    text, path = source_code(), tmp_path / f"a.{kind}"
    texts = [text[at : at + 2000] for at in range(0, len(text), 2000)]
    once = text if kind == "txt" else "".join(json.dumps({"text": one}) + "\n" for one in texts)
    with path.open("w", encoding="utf-8") as file:
        for _ in range(-(-200_000_000 // len(text))):
            file.write(once)
    config = {"model": SMALL_LM | {"vocab": 50257}, "data": path.name, "tokenizer": tokenizer}
    (tmp_path / "t.yaml").write_text(json.dumps(config | {"steps": 1, "seq_len": 8}))
    command = [sys.executable, "-m", "rematlab", "train", "t.yaml", "-o", "run"]
    _, status, usage = os.wait4(subprocess.Popen(command, cwd=tmp_path).pid, 0)
    path.unlink()
    print(f"\n{tokenizer}, {kind}: {usage.ru_maxrss / 2**20:.2f} GiB, {usage.ru_utime:.0f} s")
    assert status == 0 and usage.ru_maxrss < 1.5 * 2**20


@pytest.mark.parametrize(
    "name",
    [
        GPT2,
        "hf:HuggingFaceTB/SmolLM2-135M-Instruct",
        "hf:google-t5/t5-small",
        "hf:google-bert/bert-base-uncased",
    ],
)
def test_real_tokenizers_give_the_same_tokens_in_pieces(monkeypatch, name):
    monkeypatch.setattr(pieces, "PIECE", 2003)
    text = source_code()[:500_000] + "".join(map(awkward, range(30)))
    library = tokenizers.Tokenizer.from_file(str(model_file(name, Path(), "tokenizer.json")))
    (parts,) = map(list, tokenizer_named(name, Path()).stream([text]))
    assert len(parts) > 200
    assert np.concatenate(parts).tolist() == library.encode(text, add_special_tokens=False).ids
