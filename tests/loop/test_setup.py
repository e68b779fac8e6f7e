import pytest

from rematlab import InputError
from rematlab.loop import setup
from rematlab.loop.unused import unused_keys
from rematlab.spec.config import Source
from rematlab.spec.training import load_training
from tests.helpers import ROOT

OWN = str(ROOT / "examples/models/in_jax.py")


def config_of(folder, **more):
    return load_training(
        Source("test", {"model": "byte_lm", "steps": 9, "data": "a"} | more, folder)
    )


def test_synthetic_data_refuses_eval_data(tmp_path):
    with pytest.raises(InputError, match="eval_data: a run on `data: synthetic`"):
        config_of(tmp_path, data="Synthetic", eval_data="a.txt")


@pytest.mark.parametrize(
    ("more", "keys"),
    [
        ({"decay": "cosine", "decay_steps": 5, "eval_every": 2, "save_at": 9}, []),
        ({"decay_steps": 5}, ["decay_steps"]),
        ({"data": "synthetic", "held_out": 0.1, "metrics": "m.py:f"}, ["held_out", "metrics"]),
        ({"held_out": 0, "eval_every": 2}, ["eval_every"]),
        ({"source_tokenizer": "bytes", "keep_at": [9, 10]}, ["source_tokenizer", "keep_at[1]"]),
        ({"eval_data": {"files": "b", "weight": 2}}, ["eval_data[0].weight"]),
    ],
)
def test_keys_without_effect_are_found(tmp_path, more, keys):
    assert list(unused_keys(config_of(tmp_path, **more), has_own_optimizer=False)) == keys


def test_a_run_says_what_an_own_model_overrides(tmp_path):
    said, config = [], config_of(tmp_path, model=OWN, learning_rate=0.1, dtype="bfloat16")
    setup.step_of(config, tmp_path, said.append)
    assert said == [
        "learning_rate: has no effect, since the workload has its own optimizer.",
        "dtype: has no effect, since the workload's function has no argument of that name.",
    ]


@pytest.mark.parametrize("names", [["a.py:top", "b.py:top"], ["a.py:loss"]])
def test_a_metric_cannot_replace_another(tmp_path, names):
    for name in ("a.py", "b.py"):
        (tmp_path / name).write_text("top = loss = max")
    with pytest.raises(InputError, match="is taken"):
        setup.own_metrics(config_of(tmp_path, metrics=names))
