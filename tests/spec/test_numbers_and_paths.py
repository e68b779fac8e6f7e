import pytest

from rematlab import InputError
from rematlab.spec.config import Source, load_config
from rematlab.spec.units import parse_bytes
from rematlab.spec.yaml_text import parse_yaml


@pytest.mark.parametrize(
    "text",
    [
        "[1,024, 2,048]",
        "[1,024]",
        "[512, 1,536]",
        "[16,384]",
        "[1,000,000]",
        "[1,5GiB]",
        "{base: my.py, width: 1,024}",
    ],
)
def test_a_comma_that_may_be_inside_a_number_is_refused(text):
    with pytest.raises(InputError, match=r"line 2: \d+,\w+ is ambiguous"):
        parse_yaml(f"steps: 1\nseq_len: {text}")


@pytest.mark.parametrize("text", ["64,128,256", "1,2, 4", "1, 024", "512,1024", "64,128,\n 256"])
def test_a_plain_list_needs_no_spaces(text):
    assert parse_yaml(f"a: [{text}]")["a"] == [item.strip() for item in text.split(",")]


@pytest.mark.parametrize(
    ("text", "size"),
    [("80G", 80 << 30), ("80 Gi", 80 << 30), ("512m", 512 << 20), (".5T", 1 << 39), ("2k", 2048)],
)
def test_a_letter_alone_is_a_binary_unit(text, size):
    assert parse_bytes(text) == size


@pytest.mark.parametrize(
    "values",
    [{"models": "~nouser/x.py"}, {"models": "hf:~nouser/x.json"}, {"policies": "~nouser/x.yaml"}],
)
def test_the_home_of_an_unknown_user_is_a_missing_path(values):
    with pytest.raises(InputError, match=r"~nouser/x\.\w+: cannot read it"):
        load_config([Source("test", values)])


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    options = load_config([Source("test", {"convergence": "~/t.yaml"})]).options
    assert options.convergence == str(tmp_path / "t.yaml")
