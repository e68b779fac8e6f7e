"""The map of policies, the sentences on it, and remarks that are made once."""

import pytest

from rematlab.results.overview import overview
from tests.helpers import cell, frame, made_up_row


def scenario(model, devices, best, lead=2.0, **settings):
    """The policies a and b, of which `best` is so many times as fast; None if neither fits."""
    return [
        made_up_row(
            cell(model, {"name": name}, devices=devices, target="h100", **settings),
            10,
            [],
            estimated_step_s=1 if name == best else lead,
            executed_flops=3e9 if name == best else 4e9,
            **({} if best else {"status": "oom", "reason": "too large"}),
        )
        for name in "ab"
    ]


def of(*scenarios):
    return overview(frame([row for rows in scenarios for row in rows]))


def policies(found):
    rows = found.policy_map.rows.items()
    return {model: {count: one.policy for count, one in own.items()} for model, own in rows}


def test_the_map_and_its_sentences_say_where_the_best_policy_changes():
    best = {"vit_t": "aaaa", "vit_s": [None, "b", "b", "a"]}
    found = of(*(scenario(m, 2**n, best[m][n]) for m in best for n in (3, 0, 1, 2)))
    assert found.policy_map.columns == ["1 device", "2 devices", "4 devices", "8 devices"]
    assert policies(found)["vit_s"]["1 device"] == "nothing fits"
    assert found.findings[:2] == [
        "For vit_s, the best policy changes with the device count: b on 2 to 4 devices and a on "
        "8 devices.",
        "On 4 devices, the best policy changes with the model: a for vit_t; b for vit_s.",
    ]


def test_a_tie_is_no_change():
    found = of(scenario("vit_t", 1, "a"), scenario("vit_t", 2, "b", lead=1.01))
    assert policies(found) == {"vit_t": {"1 device": "a", "2 devices": "b"}}
    assert (
        found.findings[0] == "The policy a is the best, or ties with the best, in every scenario."
    )


def test_another_axis_makes_rows_and_a_setting_that_follows_the_count_does_not():
    layouts = {1: "dp", 2: "fsdp"}
    found = of(
        *(
            scenario("vit_t", count, "a", seq_len=length, sharding=sharding)
            for count, sharding in layouts.items()
            for length in (8, 16)
        )
    )
    both = {"1 device": "a", "2 devices": "a"}
    assert policies(found) == {"vit_t, seq_len 8": both, "vit_t, seq_len 16": both}


def test_a_verdict_is_given_once_only_if_every_scenario_has_it():
    ties = [scenario("vit_t", count, "a", lead=1.01) for count in (1, 2)]
    found = of(*ties)
    assert found.shared_verdict.startswith("In every scenario, the policy a ties")
    assert [answer.verdict for answer in found.answers] == ["", ""]
    found = of(*ties, scenario("vit_t", 4, "a"))
    assert not found.shared_verdict
    assert ["ties" in answer.verdict for answer in found.answers] == [True, True, False]


@pytest.mark.parametrize(
    ("signs", "said"),
    [
        ({"round_spread": 0.4}, "rounds differ by up to 40%"),
        ({"other_load": 0.5}, "other processes used up to 50%"),
        ({"round_spread": 0.05, "other_load": 0.05}, None),
    ],
)
def test_a_noisy_host_is_noted_once(signs, said):
    notes = of([made_up_row(cell(devices=n), 10, [2, 2.01], **signs) for n in (1, 2)]).notes
    assert [said in note for note in notes] == ([True] if said else [])
