"""What a user's function gets from a config."""

import json

import pytest

from rematlab import InputError
from rematlab.loop.setup import identity
from rematlab.models.build import workload_of
from rematlab.spec.config import Source
from rematlab.spec.training import load_training


def config_of(folder, parameters, keys):
    (folder / "my.py").write_text(f"def workload({parameters}):\n    raise LookupError(locals())\n")
    (folder / "t.yaml").write_text(f"Model: {{Name: a, Base: my.py, {keys}}}\nsteps: 1\ndata: a")
    return load_training(Source.file(folder / "t.yaml"))


@pytest.mark.parametrize(
    ("parameters", "keys", "expected"),
    [
        ("numHeads", "numHeads: 4", {"numHeads": 4}),
        ("numHeads", "numheads: 4", {"numHeads": 4}),
        ("rank", "Rank: 4", {"rank": 4}),
        ("d, D", "d: 1, D: 2", {"D": 2, "d": 1}),
        ("**more", "numHeads: 4", {"more": {"numHeads": 4}}),
        ("numHeads, n", "<<: {numHeads: 4, n: 1}, n: 2", {"numHeads": 4, "n": 2}),
        ("parts", "parts: [{zB: 1, aB: GELU}]", {"parts": [{"zB": 1, "aB": "GELU"}]}),
        ("names", """names: '["Q", "K"]'""", {"names": ["Q", "K"]}),
        ("a, b, c", "a: True, b: 1E-3, c: None", {"a": True, "b": 0.001, "c": None}),
        ("bias=True, tag='x'", "bias: no, tag: no", {"bias": False, "tag": "no"}),
        ("rate=0.1, n=1", "rate: .5, n: 10_000", {"rate": 0.5, "n": 10_000}),
        ("tag: str, v: str", """tag: 12, v: '"1.10"'""", {"tag": "12", "v": "1.10"}),
    ],
)
def test_arguments_arrive_as_written(tmp_path, parameters, keys, expected):
    with pytest.raises(LookupError) as called:
        workload_of(config_of(tmp_path, parameters, keys).cell)
    got = called.value.args[0]
    assert {key: repr(got[key]) for key in got} == {key: repr(expected[key]) for key in expected}


@pytest.mark.parametrize(
    ("parameters", "keys", "message"),
    [
        ("rank", "rank: 1, Rank: 2", "gives rank a second value"),
        ("v: str", "v: 1.10", "v: takes text, and got 1.1"),
        ("**more", "Seq_Len: 4", "seq_len is a setting of the grid"),
    ],
)
def test_an_argument_that_would_change_is_refused(tmp_path, parameters, keys, message):
    with pytest.raises(InputError, match=message):
        workload_of(config_of(tmp_path, parameters, keys).cell)


def test_a_checkpoint_knows_an_argument_by_the_parameter_s_name(tmp_path):
    config = config_of(tmp_path, "rank, alpha", "Rank: 4, alpha: 1")
    assert identity(config, None)["model.args"] == json.dumps({"alpha": 1, "rank": 4})
