"""What a program written against a release may use is still there."""

import json
from pathlib import Path

import pytest

from tests.release.interface import describe

POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


@pytest.fixture(scope="module")
def today():
    return describe()


@pytest.fixture(params=["v1", "v2"])
def released(request):
    return json.loads((Path(__file__).parent / request.param / "interface.json").read_text())


def _is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_no_name_flag_key_or_column_is_gone(released, today):
    gone = {
        kind: missing
        for kind, names in released["names"].items()
        if (
            missing := {name for name in names if not _is_private(name)} - set(today["names"][kind])
        )
    }
    assert not gone


def breaks(released, now):
    """The ways in which a call that fitted the released parameters could fail or change."""
    defaults = {name: default for name, _, default in now}
    places = [[name for name, kind, _ in both if kind in POSITIONAL] for both in (released, now)]
    if places[1][: len(places[0])] != places[0]:
        yield "positional arguments moved"
    for name, _, default in released:
        if name not in defaults or default not in ("required", defaults[name]):
            yield f"{name} is gone, or has another default"
    for name, kind, default in now:
        if default == "required" and "VAR" not in kind and name not in [p[0] for p in released]:
            yield f"{name} is new and required"


def test_every_call_still_fits(released, today):
    broken = {
        name: found
        for name, parameters in released["signatures"].items()
        if (found := list(breaks(parameters, today["signatures"][name])))
    }
    assert not broken


def test_a_changed_signature_is_noticed():
    a, b = ["a", "POSITIONAL_OR_KEYWORD", "required"], ["b", "POSITIONAL_OR_KEYWORD", "1"]
    assert not list(breaks([a], [a, b]))
    for now in ([b, a], [a], [a, [*b[:2], "2"]], [a, b, ["c", "KEYWORD_ONLY", "required"]]):
        assert list(breaks([a, b], now))
