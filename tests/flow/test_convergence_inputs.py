import json
import os

import pytest

from rematlab.flow import training_inputs
from rematlab.flow.convergence import runs_of
from rematlab.spec.config import Source, load_config

FILES = {
    "corpus/a.txt": "text",
    "valid.txt": "text",
    "words/tokenizer.json": "{}",
    "words/config.json": "{}",
    "old/checkpoints/step-00000002/array": "0",
    "mine.py": "import helper",
    "helper.py": "",
}
TRAINING = {"model": "byte_lm", "steps": 1, "data": "corpus", "eval_data": "valid.txt"}
TRAINING |= {"tokenizer": "hf:words", "init": "old", "metrics": "mine.py:top"}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def runs(folder, **more):
    (folder / "train.yaml").write_text(json.dumps(TRAINING | more))
    values = {"models": "byte_lm", "policies": "full", "convergence": "train.yaml"}
    return list(runs_of(load_config([Source("test", values, folder)])))


@pytest.mark.parametrize("name", [*FILES, "corpus/new.txt", "old/checkpoints/step-00000003/array"])
def test_a_changed_input_is_a_new_run_and_a_touched_one_is_not(tmp_path, name):
    write(tmp_path, FILES)
    before = runs(tmp_path)
    for path in FILES:
        os.utime(tmp_path / path, (1, 1))
    assert runs(tmp_path) == before
    write(tmp_path, {name: "next"})
    assert runs(tmp_path) != before


def test_changed_local_weights_are_a_new_run(tmp_path):
    write(tmp_path, FILES | {"words/model.safetensors": "0"})
    before = runs(tmp_path, init="hf:words")
    write(tmp_path, {"words/model.safetensors": "1"})
    assert runs(tmp_path, init="hf:words") != before


def test_a_changed_copy_of_a_checkpoint_is_a_new_run(tmp_path):
    write(tmp_path, FILES | {"best/array": "0"})
    before = runs(tmp_path, init="best")
    write(tmp_path, {"best/array": "1"})
    assert runs(tmp_path, init="best") != before


def test_large_data_goes_by_size_and_time(tmp_path, monkeypatch):
    monkeypatch.setattr(training_inputs, "MAX_HASHED_BYTES", 3)
    write(tmp_path, FILES)
    before = runs(tmp_path)
    assert runs(tmp_path) == before
    os.utime(tmp_path / "corpus/a.txt", (1, 1))
    assert runs(tmp_path) != before


def test_missing_data_does_not_stop_the_rest_of_the_grid(tmp_path):
    assert len(runs(tmp_path, tokenizer="bytes")) == 1
