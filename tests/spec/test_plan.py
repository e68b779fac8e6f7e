import pytest
from hypothesis import given
from hypothesis import strategies as st

from rematlab import InputError, Plan
from rematlab.spec.catalog import POLICIES
from tests.helpers import cell


@pytest.mark.parametrize("name", POLICIES)
def test_a_built_in_policy_survives_its_file(tmp_path, name):
    Plan.named(name).write(tmp_path / "plan.yaml")
    assert Plan.read(tmp_path / "plan.yaml") == Plan.named(name)


@given(st.text(st.characters(categories=["L", "N", "P", "S"]), min_size=1, max_size=20))
def test_any_printable_name_survives(name):
    assert Plan.from_yaml(Plan(name=name).to_yaml()).name == name


def test_version_1_files_keep_their_meaning():
    text = (
        "version: 1\nname: a\nsave: [qkv]\nlayers: [{start: -2, save: everything}]\nmicrobatches: 2"
    )
    plan = Plan.from_yaml(text)
    assert [choice.save for choice in plan.choices(3)] == [
        ("qkv",),
        ("everything",),
        ("everything",),
    ]
    assert plan.microbatches == 2


def test_a_newer_version_is_refused():
    with pytest.raises(InputError, match="newer rematlab"):
        Plan.from_yaml("version: 6")


def test_the_last_matching_rule_wins():
    plan = Plan(layers=[{"every": 2, "save": "a"}, {"start": 2, "stop": 4, "save": "b"}])
    assert ["".join(choice.save) for choice in plan.choices(6)] == ["a", "", "b", "b", "a", ""]


def test_a_plan_under_a_built_in_name_starts_from_that_policy():
    assert cell(policy={"name": "none", "microbatches": 2}).plan.save == ("everything",)
